"""A head and two workers, each with a home and a device of its own, on PostgreSQL."""

import json
from contextlib import ExitStack

import pytest

from tests.service.live import Api, held_at, is_gone, machine, serving, until, write_tiny
from tests.service.postgres import postgres

pytestmark = pytest.mark.slow

SUITE = """
flow: suite
models: [tiny.yaml]
sizes:
  - {{name: held, params: {{gate: {gate}}}}}
  - {{name: small, params: {{size: 4}}}}
  - {{name: large, params: {{size: 32}}}}
"""


@pytest.mark.timeout(1200)
@pytest.mark.long
def test_two_workers_share_a_suite_that_finishes_although_one_is_killed(tmp_path, cli):
    write_tiny(tmp_path)
    (tmp_path / "sweep.yaml").write_text(SUITE.format(gate=tmp_path))
    with postgres() as database, ExitStack() as stack:
        shared = {"FUSEBENCH_HISTORY_URL": database}
        env = machine(tmp_path / "head", PREFECT_SERVER_DATABASE_CONNECTION_URL=database, **shared)
        head = stack.enter_context(serving(env, "--head", "--port", 0))
        shared["PREFECT_API_URL"] = f"{head.url}/api"
        on_head = machine(head.home, **shared)
        shared["PREFECT_API_AUTH_STRING"] = (head.home / "password").read_text().strip()
        api = Api(head.url, shared["PREFECT_API_AUTH_STRING"])
        workers = [
            stack.enter_context(serving(machine(tmp_path / name, **shared), "--pool", "cpu")) for name in "ab"
        ]
        deployed = cli("deploy", "sweep.yaml", "--json", env=on_head, cwd=tmp_path)
        assert deployed.returncode == 0, deployed.stderr
        listed = {entry["name"]: entry for entry in json.loads(deployed.stdout)["deployments"]}
        assert listed["suite/sweep"]["pool"] == "fusebench-suites"
        assert listed["benchmark/sana-video"]["pool"] == "fusebench-cpu"
        assert listed["benchmark/sana-video-upstream"] == {
            "name": "benchmark/sana-video-upstream",
            "pool": "fusebench-npu",
            "schedules": [{"name": "nightly", "active": False}],
        }

        suite = api.start("suite/sweep", {})
        workload = held_at(tmp_path)
        victim, survivor = sorted(workers, key=lambda worker: worker.process not in workload[0].parents())
        until(lambda: any(found["status"] == "finished" for found in survivor.results()), "a finished cell")
        doomed = victim.process.children(recursive=True)
        assert set(workload) <= set(doomed)
        victim.process.kill()
        until(lambda: all(map(is_gone, doomed)), "the killed worker's processes to end")

        (tmp_path / "open").touch()
        assert api.ended(suite)["state_type"] == "COMPLETED"
        first = head.result_of(suite)
        assert [cell["status"] for cell in first["cells"]] == ["finished"] * 3
        (lost,) = api.runs(parent_flow_run_id={"any_": [suite["id"]]}, state={"type": {"any_": ["CRASHED"]}})
        assert "stopped sending heartbeats" in lost["state"]["message"]
        assert sum(len(worker.results()) for worker in workers) == 4

        # A search shares its trials with the worker that is left.
        variants = [{"name": name, "env": {name: "1"}} for name in ("A", "B")]
        sets = [f"variants={json.dumps(variants)}", "tune={pool: cpu, only: [], confirm: false}"]
        searched = cli(
            "tune", "tiny.yaml", "--json", *(f"--set={one}" for one in sets), env=on_head, cwd=tmp_path
        )
        assert searched.returncode == 0, searched.stderr
        assert [one["improvement_pct"] is not None for one in json.loads(searched.stdout)["trials"][:2]] == [
            True
        ] * 2
        assert "one fewer" not in searched.stderr
        assert "tune" in {found["flow"] for found in survivor.results()}

        # The head serves reports that were made elsewhere, even with no worker left.
        survivor.stop()
        for cell in first["cells"][1:]:
            html, xlsx = (api.http.get(link) for link in api.links({"id": cell["flow_run_id"]}))
            assert cell["name"] in html.text
            assert xlsx.content.startswith(b"PK")

        history = json.loads(cli("history", "--json", env=on_head).stdout)["runs"]
        assert {run["name"] for run in history} >= {"sweep", *(cell["name"] for cell in first["cells"])}
        assert not list(tmp_path.glob("*/history.db")) + list(tmp_path.glob("*/prefect/prefect.db"))
        files = [path for path in tmp_path.rglob("*") if path.is_file() and "ui" not in path.parts]
        assert [path for path in files if b"database-password" in path.read_bytes()] == []
