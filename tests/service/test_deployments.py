"""Registering and sweeping, against a server that runs nothing."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
from prefect.artifacts import Artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.states import Crashed, Running, Scheduled
from starlette.testclient import TestClient

from fusebench.errors import InputError
from fusebench.service.deploying.catalog import read_catalog, read_deployment
from fusebench.service.deploying.deployments import register
from fusebench.service.hosting import recovery, serving
from fusebench.service.hosting.liveness import dead_processes, marked_alive
from fusebench.service.hosting.server import beside
from fusebench.service.tracking import announce_reports

FILE = """
config: sana-video
set: {name: %s}
schedules: [{name: 夜间, interval_s: 3600, timezone: Asia/Shanghai}]
"""


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def deploy(client, folder, name):
    (folder / "file.yaml").write_text(FILE % name, encoding="utf-8")
    register(client, [read_deployment(folder / "file.yaml")], "local")
    return client.read_deployment_by_name(f"benchmark/{name}")


@pytest.mark.long
def test_registering_again_keeps_what_was_done_to_schedules_in_the_ui(client, tmp_path):
    first = deploy(client, tmp_path, "again")
    client.update_deployment_schedule(first.id, first.schedules[0].id, active=False)
    client.create_deployment_schedules(first.id, [(CronSchedule(cron="5 4 * * *"), True)])
    schedules = {item.active: item.schedule for item in deploy(client, tmp_path, "again").schedules}
    assert schedules == {False: first.schedules[0].schedule, True: CronSchedule(cron="5 4 * * *")}


@pytest.mark.parametrize("edit", ["none", "switch", "timing", "delete", "default"])
def test_an_edit_in_the_ui_that_the_file_undoes_is_warned_of(client, tmp_path, caplog, edit):
    first = deploy(client, tmp_path, f"edited-{edit}")
    ids, defaults = (first.id, first.schedules[0].id), first.parameters | {"measure.budget_s": 7}
    {
        "none": lambda: None,
        "switch": lambda: client.update_deployment_schedule(*ids, active=False),
        "timing": lambda: client.update_deployment_schedule(*ids, schedule=CronSchedule(cron="5 4 * * *")),
        "delete": lambda: client.delete_deployment_schedule(*ids),
        "default": lambda: client.update_deployment(first.id, DeploymentUpdate(parameters=defaults)),
    }[edit]()
    deploy(client, tmp_path, f"edited-{edit}")
    assert (f"benchmark/edited-{edit}: the server's" in caplog.text) == (edit not in ("none", "switch"))


@pytest.mark.parametrize(("pool", "left"), [("local", [0, 0]), ("cuda", [0, 1])])
def test_the_schedules_of_a_deleted_file_stop(client, tmp_path, pool, left):
    """On a fleet, a file that still exists may be somebody else's."""
    files = [tmp_path / f"{name}-{pool}.yaml" for name in ("deleted", "elsewhere")]
    for file in files:
        file.write_text(FILE % file.stem, encoding="utf-8")
    register(client, [read_deployment(file) for file in files], pool)
    files[0].unlink()
    register(client, [], pool)
    stored = [client.read_deployment_by_name(f"benchmark/{file.stem}") for file in files]
    assert [sum(schedule.active for schedule in one.schedules) for one in stored] == left


def test_a_plain_serve_refuses_a_server_that_holds_a_fleets_deployments(client, tmp_path):
    (tmp_path / "file.yaml").write_text(FILE % "nightly", encoding="utf-8")
    register(client, catalog := [read_deployment(tmp_path / "file.yaml")], "npu")
    with pytest.raises(InputError, match=r"belongs to a fleet \(.*fusebench-npu"):
        serving.host("local", catalog, serving.ListenAddress("127.0.0.1", 0, None, None), print)
    assert client.read_deployment_by_name("benchmark/nightly").work_pool_name == "fusebench-npu"
    assert client.read_variable_by_name("fusebench_reports") is None


def test_the_links_of_earlier_runs_follow_the_server_to_another_port(client):
    text = "[HTML report](%s/reports/20260101-000000-a/report.html) [other](http://localhost:1/reports/x)"
    artifact = ArtifactCreate(type="markdown", key="moved-verdict", data=text % "http://localhost:1")
    client.create_artifact(artifact)
    try:
        for url in ("http://localhost:1", "http://localhost:2"):
            announce_reports(client, url, beside_api=True)
    finally:
        client.delete_variable_by_name("fusebench_reports")
    assert Artifact.get("moved-verdict").data == text % "http://localhost:2"


def test_a_copy_of_an_example_schedule_starts_switched_on(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = (entry for entry in read_catalog() if entry.name == "tf-autofuse-ge")
    example = replace(example, config=example.config | {"name": "copied"})
    copy = replace(example, timers=[replace(example.timers[0], starts_active=True)])
    for entry, active in ((example, False), (copy, True)):
        register(client, [entry], "local")
        assert [item.active for item in client.read_deployment_by_name("autofuse/copied").schedules] == [
            active
        ]


def test_two_schedules_from_the_ui_do_not_skip_each_other(client, tmp_path):
    deployment, now = deploy(client, tmp_path, "two"), datetime.now(timezone.utc)
    client.delete_deployment_schedule(deployment.id, deployment.schedules[0].id)
    client.create_deployment_schedules(
        deployment.id, [(CronSchedule(cron=f"{at} 4 * * *"), True) for at in (1, 2)]
    )
    window = {"start_time": (now - timedelta(days=1)).isoformat(), "min_runs": 2, "max_runs": 2}
    client.request("POST", "/deployments/{id}/schedule", path_params={"id": deployment.id}, json=window)
    recovery.Sweeper(client).sweep()
    overdue = [
        run
        for run in client.read_flow_runs()
        if run.deployment_id == deployment.id and run.expected_start_time < now
    ]
    assert [run.state.is_cancelled() for run in overdue] == [False, False]


def test_only_a_dead_process_is_reported_and_only_once():
    with marked_alive({"name": "ends well"}), marked_alive({"name": "dies"}, leave_marker=True):
        assert list(dead_processes()) == []
    assert [facts["name"] for facts in dead_processes()] == ["dies"]
    assert list(dead_processes()) == []


def test_a_dead_workers_run_is_crashed_and_reported_once(client, tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(recovery, "notify_crashed", lambda **alert: told.append(alert["name"]))
    deployment = deploy(client, tmp_path, "orphan")
    its, another = (
        client.create_flow_run_from_deployment(
            deployment.id, state=Running(), labels={"prefect.worker.name": name}
        )
        for name in ("dead", "alive")
    )
    # A second sweeper that read the run before the first had marked it.
    late = recovery.Sweeper(client)
    monkeypatch.setattr(late, "_unended", lambda: [its])
    for sweeper in (recovery.Sweeper(client), late):
        with marked_alive({"worker": "dead", "pool": "fusebench-local"}, leave_marker=True):
            pass
        sweeper.sweep()
    assert [client.read_flow_run(run.id).state_name for run in (its, another)] == ["Crashed", "Running"]
    assert told == ["orphan"]


def test_a_crash_that_prefects_worker_records_first_is_still_reported(client, tmp_path):
    running = client.create_flow_run_from_deployment(deploy(client, tmp_path, "raced").id, state=Running())
    client.set_flow_run_state(running.id, Crashed())
    assert recovery.Sweeper(client)._crash(running, "It was killed.")


def test_of_a_schedules_overdue_runs_only_the_newest_is_kept(client, tmp_path):
    deployment, now = deploy(client, tmp_path, "backlog"), datetime.now(timezone.utc)
    window = {"start_time": (now - timedelta(hours=3)).isoformat(), "min_runs": 4, "max_runs": 4}
    by_hand = client.create_flow_run_from_deployment(
        deployment.id, state=Scheduled(scheduled_time=now - timedelta(days=1))
    )
    client.request("POST", "/deployments/{id}/schedule", path_params={"id": deployment.id}, json=window)
    recovery.Sweeper(client).sweep()
    found = sorted(
        (run for run in client.read_flow_runs() if run.deployment_id == deployment.id),
        key=lambda run: run.expected_start_time,
    )
    assert found[0].id == by_hand.id
    assert [run.state.is_cancelled() for run in found] == [False, True, True, False, False]


def test_reports_beside_another_server_follow_that_servers_answer(prefect_server):
    address = "http://localhost/reports/20260101-000000-a/report.html"
    assert TestClient(beside(prefect_server, has_auth=False)).put(address, content=b"page").status_code == 204
    assert TestClient(beside(f"{prefect_server}/refuses", has_auth=True)).get(address).status_code == 401
