"""Whole runs through the real command line."""

import itertools
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import openpyxl
import psutil
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter

from fusebench.benchmark import timing
from fusebench.cli.run import run_and_finish
from fusebench.config.loading import load_config
from fusebench.errors import FusebenchError

pytestmark = pytest.mark.slow

MODEL = """
import importlib.util, os, subprocess, time

def build(device, ms=10, answer=1.0, then=None, after=0):
    calls = 0
    assert not any(map(importlib.util.find_spec, ["fusebench", "pydantic", "prefect", "numpy"]))
    assert os.environ["DO_NOT_TRACK"] == "1" and os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"

    def step():
        nonlocal calls
        calls += 1
        if then and calls > after:
            print("about to", then)
            if then == "raise":
                raise MemoryError("no room")
            if then == "abort":
                os.abort()
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open(os.path.join(os.path.dirname(__file__), "pids"), "w") as file:
                file.write(f"{os.getpid()} {child.pid}")
            time.sleep(600)
        time.sleep(float(os.environ.get("MS", ms)) / 1000)
        return {"value": [float(answer), 2.0]}

    return step
"""
QUICK = {"budget_s": 2.5, "max_processes": 4, "min_effect_pct": 15}
HOSTILE = "=1+1 <script>alert(1)</script> 模型"


def write_config(folder, variants, **extra):
    """Its workers run under an interpreter that has no package at all."""
    venv.create(folder / "bare", symlinks=True)
    (folder / "model.py").write_text(MODEL)
    workload = {"kind": "python", "factory": "model.py:build"}
    config = {"workload": workload, "variants": variants, "python": "bare/bin/python", "measure": QUICK}
    (folder / "job.yaml").write_text(json.dumps(config | extra))
    return folder / "job.yaml"


def by_variant(run_dir):
    return {one["variant"]: one for one in json.loads((run_dir / "result.json").read_text())["comparisons"]}


def gone(pids, within_s=30):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + within_s
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not any(map(alive, pids))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, cli, prefect_server):
    folder = tmp_path_factory.mktemp("mixed")
    variants = [
        {"name": "raises", "params": {"then": "raise"}},
        {"name": "aborts", "params": {"then": "abort", "after": 4}},
        {"name": "hangs", "params": {"then": "hang", "after": 4}},
        {"name": "quick", "params": {"ms": 1}},
        {"name": HOSTILE, "env": {"MS": 50}},
        {"name": "control"},
        {"name": "quick-but-wrong", "params": {"ms": 1, "answer": 1.1}},
        {"name": "on-purpose", "params": {"ms": 1, "answer": 1.1}, "accuracy": "skip"},
        {"name": "nan", "params": {"ms": 1, "answer": "nan"}, "accuracy": "skip"},
    ]
    config = write_config(folder, variants, limits={"step_s": 4})
    done = cli("run", config, "--json", "--out", folder / "out", server=prefect_server)
    assert done.stdout, done.stderr
    return done, Path(json.loads(done.stdout)["run_dir"])


def test_json_holds_the_contract_and_a_failed_variant_outranks_a_wrong_one(mixed):
    done, _ = mixed
    keys = ["variant", "verdict", "reason", "accuracy", "accuracy_reason", "evaluation"]
    keys += ["improvement_pct", "ci_low_pct", "ci_high_pct"]
    keys += ["deciding_metric", "metrics", "shapes", "requests", "operators", "warnings"]
    assert [list(one) for one in json.loads(done.stdout)["comparisons"]] == [keys] * 9
    assert done.returncode == 1
    assert "process 1" in done.stderr


def test_speed_verdicts_follow_the_planted_times(mixed):
    found = by_variant(mixed[1])
    assert (found["quick"]["verdict"], found["quick"]["accuracy"]) == ("faster", "passed")
    assert found["quick"]["ci_low_pct"] < found["quick"]["improvement_pct"] < found["quick"]["ci_high_pct"]
    assert found[HOSTILE]["verdict"] == "slower"
    assert found["control"]["verdict"] in ("equivalent", "inconclusive")


def test_a_faster_wrong_variant_is_wrong_unless_the_change_is_on_purpose(mixed):
    found = by_variant(mixed[1])
    assert (found["quick-but-wrong"]["verdict"], found["quick-but-wrong"]["accuracy"]) == ("wrong", "failed")
    assert (found["on-purpose"]["verdict"], found["on-purpose"]["accuracy"]) == ("faster", "not_checked")
    assert found["nan"]["verdict"] == "wrong"
    short = found["quick-but-wrong"]
    assert (short["measurement"]["processes"], short["ci_low_pct"]) == (1, None)
    assert short["improvement_pct"] > 0


@pytest.mark.parametrize(
    ("name", "cause"), [("raises", "no room"), ("aborts", "signal 6"), ("hangs", "timed out")]
)
def test_a_variant_that_crashes_or_hangs_is_failed_with_its_log(mixed, name, cause):
    found = by_variant(mixed[1])[name]
    assert (found["verdict"], found["improvement_pct"], found["ci_low_pct"]) == ("failed", None, None)
    assert cause in found["reason"]
    assert name != "aborts" or re.search(
        r"at model.py:\d+ in step; its last line: about to abort", found["reason"]
    )
    assert "about to" in (mixed[1] / found["log"]).read_text()


def test_prefect_shows_a_lane_a_variant_with_red_stages_and_a_failed_run(mixed):
    flow_run_id = json.loads((mixed[1] / "result.json").read_text())["flow_run_id"]
    ours = FlowRunFilter(id={"any_": [flow_run_id]})
    deadline = time.monotonic() + 60
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(flow_run_id).state.is_failed()
        # Task runs reach the server as events, a little later.
        while not any(
            one.name == "report" and one.state.is_final()
            for one in client.read_task_runs(flow_run_filter=ours)
        ):
            assert time.monotonic() < deadline
            time.sleep(0.5)
        tasks = {one.id: one for one in client.read_task_runs(flow_run_filter=ours)}
        errors = client.read_logs(
            LogFilter(flow_run_id={"any_": [flow_run_id]}, level={"ge_": logging.ERROR})
        )
    named = {one.name: one for one in tasks.values()}

    def before(name):
        return {tasks[source.id].name for sources in named[name].task_inputs.values() for source in sources}

    assert {name for name, one in named.items() if not one.state.is_completed()} == {
        "inspect raises",
        *(f"{by_variant(mixed[1])[name]['failed_stage']} {name}" for name in ("aborts", "hangs")),
    }
    assert named["inspect raises"].state.is_failed()
    assert any("no room" in one.message and "'inspect'" in one.message for one in errors)
    lane = [
        f"{stage} quick"
        for stage in ("prepare", "inspect", "check accuracy of", "measure", "explain", "conclude")
    ]
    assert all(earlier in before(later) for earlier, later in itertools.pairwise(lane))
    assert "inspect baseline" in before("measure quick")
    shared = {"find the device", "prepare baseline", "inspect baseline"}
    assert set().union(*map(before, lane)) <= {*lane, *shared}


def test_a_hung_worker_and_its_child_are_gone(mixed):
    assert gone(list(map(int, (mixed[1].parents[1] / "pids").read_text().split())))


def test_each_rounds_samples_are_kept_and_only_sana_gets_the_tutorials_metrics(mixed):
    rounds = json.loads((mixed[1] / "samples" / "quick.json").read_text())["rounds"]
    assert len(rounds) >= 3 and min(rounds[0]["baseline_s"]) >= 0.01
    assert not (mixed[1] / "metrics").exists()


def test_reports_are_rebuilt_from_the_folder_and_keep_names_as_text(mixed, cli, tmp_path):
    moved = shutil.copytree(mixed[1], tmp_path / "moved", ignore=shutil.ignore_patterns("report.*"))
    assert "quick: faster" in cli("report", moved).stdout
    sheet = openpyxl.load_workbook(moved / "report.xlsx")["Verdicts"]
    assert (sheet["A6"].value, sheet["A6"].data_type, sheet["B6"].value) == (HOSTILE, "s", "slower")
    assert sheet["C2"].value == "n/a"
    page = (moved / "report.html").read_text()
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; 模型" in page


def test_a_baseline_with_nan_fails_every_variant(tmp_path, cli, prefect_server):
    config = write_config(tmp_path, [{"name": "one"}, {"name": "two"}])
    done = cli("run", config, "--json", "--set", "workload.params.answer=nan", server=prefect_server)
    found = json.loads(done.stdout)["comparisons"]
    assert done.returncode == 1
    assert [(one["verdict"], "NaN" in one["reason"]) for one in found] == [("failed", True)] * 2


def test_sides_can_be_loaded_in_turn_and_fail_on_gates_a_verdict(tmp_path, cli, prefect_server):
    config = write_config(
        tmp_path, [{"name": "slow", "params": {"ms": 50}}], measure=QUICK | {"layout": "in_turn"}
    )
    done = cli("run", config, "--fail-on", "slower", server=prefect_server)
    assert done.returncode == 3
    assert "slow: slower" in done.stdout


def test_a_bad_config_is_refused_before_any_work(cli, home):
    done = cli("run", "sana-video", "--set", "measure.buget_s=5")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "Error: --set measure.buget_s: unknown key. Did you mean 'budget_s'?\n"
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("how", "status"),
    [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")],
)
def test_an_ended_parent_leaves_no_process_and_keeps_finished_results(tmp_path, how, status, request):
    variants = [{"name": "quick", "params": {"ms": 1}}, {"name": "hangs", "params": {"then": "hang"}}]
    command = [
        sys.executable,
        "-m",
        "fusebench",
        "run",
        write_config(tmp_path, variants),
        "--out",
        tmp_path / "out",
    ]
    # Signals that can be caught are tried with the embedded server, which has to outlive them.
    embedded = {"PREFECT_HOME": str(tmp_path.parent / "embedded-home")}
    env = {"PREFECT_API_URL": request.getfixturevalue("prefect_server")} if status == "running" else embedded
    with (tmp_path / "stderr").open("w") as log:
        parent = subprocess.Popen(
            command,
            env=os.environ | env,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        while not (tmp_path / "pids").exists():
            assert parent.poll() is None, (tmp_path / "stderr").read_text()
            time.sleep(0.1)
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        os.killpg(parent.pid, how)
        assert parent.wait(60) == (130 if how == signal.SIGINT else -how)
    finally:
        parent.kill()
    assert len(family) >= 3
    assert gone(family)
    (run_dir,) = (tmp_path / "out").iterdir()
    assert by_variant(run_dir)["quick"]["verdict"] == "faster"
    assert json.loads((run_dir / "result.json").read_text())["status"] == status
    assert "Traceback" not in (tmp_path / "stderr").read_text()
    if how == signal.SIGKILL:
        again = ["rerun", run_dir, "--resume", "--json", "--set", "variants.hangs.params.then=null"]
        done = request.getfixturevalue("cli")(*again, env=env)
        resumed = by_variant(Path(json.loads(done.stdout)["run_dir"]))
        assert resumed["quick"]["measurement"] == by_variant(run_dir)["quick"]["measurement"]
        assert "quick: process" not in done.stderr
        assert resumed["hangs"]["accuracy"] == "passed"


def test_a_job_that_cannot_finish_still_prints_its_json(tmp_path, monkeypatch, capsys, prefect_server):
    def lose_device(*arguments, **options):
        raise FusebenchError("The device is gone.")

    monkeypatch.setattr(timing, "measure_pair", lose_device)
    monkeypatch.setenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    variants = [{"name": "raises", "params": {"then": "raise"}}, {"name": "control"}]
    with pytest.raises(FusebenchError, match="gone"):
        run_and_finish(load_config(write_config(tmp_path, variants)), None, as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert [one["variant"] for one in printed["comparisons"]] == list(by_variant(Path(printed["run_dir"])))
    assert printed["comparisons"][0]["verdict"] == "failed"
