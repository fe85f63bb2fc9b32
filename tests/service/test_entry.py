"""A deployed run, made as a worker's process makes it. These fail if Prefect changes what we lean on."""

import re
import time
from pathlib import Path

import pytest
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.flow_engine import run_flow
from prefect.states import Cancelling, Crashed, Scheduled

from fusebench import runs
from fusebench.config.jobs import Job
from fusebench.config.loading import load_config
from fusebench.service import recording
from fusebench.service.deploying import entry
from fusebench.service.deploying.catalog import Deployment
from fusebench.service.deploying.deployments import register
from fusebench.service.deploying.form import portable
from fusebench.service.deploying.parameters import config_of_run
from fusebench.service.faults import stage
from fusebench.service.tracking import folder_of
from fusebench.tasks.lifecycle import recorded_run
from tests.service.live import until, write_tiny


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def told(monkeypatch):
    alerts = []
    for module in (entry, recording):
        monkeypatch.setattr(module, "notify_crashed", lambda *_, kind="crashed", **__: alerts.append(kind))
    return alerts


def entry_point():
    return entry.as_configured_flow(lambda *, config=None, set=None, **fields: entry.run_configured())


@pytest.fixture
def submit(client, tmp_path):
    register(client, [Deployment(portable(load_config(write_tiny(tmp_path, "entered"))))], "local")
    deployment = client.read_deployment_by_name("benchmark/entered")
    return lambda parameters, **options: client.create_flow_run_from_deployment(
        deployment.id, parameters=parameters, **options
    )


@pytest.fixture
def execute(client, monkeypatch):
    def run(real, flow_run):
        with monkeypatch.context() as patch:
            patch.setenv("PREFECT__FLOW_RUN_ID", str(flow_run.id))
            patch.setattr(Job, "flow", staticmethod(real))
            run_flow(entry_point(), flow_run=flow_run, return_type="state")
        return client.read_flow_run(flow_run.id)

    return run


def test_a_deployed_run_has_the_retries_time_limit_and_hooks_of_its_flow(submit, execute, told):
    folders, hooks = [], []

    @flow(retries=1, timeout_seconds=8, on_failure=[lambda flow, flow_run, state: hooks.append(state.name)])
    def real(config, out):
        assert config.workload.params["size"] == 3
        with recorded_run("benchmark", config, out) as run_dir:
            folders.append(run_dir)
            if len(folders) == 1:
                raise RuntimeError("the first try")
            # In short steps, since pytest holds the alarm signal that would break a long one.
            for _ in range(2000):
                time.sleep(0.1)

    ended = execute(real, submit({"workload.params.size": 3}))
    assert (ended.state_name, ended.run_count, hooks, told) == ("TimedOut", 2, ["TimedOut"], [])
    assert [runs.load_result(run_dir).error for run_dir in folders] == [
        "the first try",
        "It reached its time limit.",
    ]


def test_a_worker_calls_the_last_hooks_of_the_runs_own_flow(submit, told, monkeypatch):
    hooks = []

    @flow(on_crashed=[lambda *_: hooks.append("crash")], on_cancellation=[lambda *_: hooks.append("cancel")])
    def real(config, out): ...

    monkeypatch.setattr(Job, "flow", staticmethod(real))
    loaded, flow_run = entry_point(), submit({})
    loaded.on_cancellation_hooks[0](loaded, flow_run, Cancelling())
    loaded.on_crashed_hooks[0](loaded, flow_run, Crashed())
    assert (hooks, told) == (["cancel", "crash"], ["crashed"])


def test_a_config_error_is_a_failure_and_names_no_flag(submit, execute, told):
    ended = execute(flow(lambda config, out: None), submit({"set": ["measure.budgets=1"]}))
    assert (ended.state_name, told) == ("Failed", ["failed"])
    assert "measure.budgets: unknown key" in ended.state.message
    assert "--set" not in ended.state.message


@pytest.mark.parametrize("through", ["set", "config"])
def test_a_blank_forms_required_keys_may_come_another_way(client, tmp_path, through):
    register(client, [Deployment({"flow": "analyze", "name": "blank"})], "local")
    (tmp_path / "job.yaml").write_text(f"{{flow: analyze, profile: {tmp_path}}}")
    given = {"set": [f"profile={tmp_path}"], "config": str(tmp_path / "job.yaml")}[through]
    deployment = client.read_deployment_by_name("analyze/blank")
    flow_run = client.create_flow_run_from_deployment(deployment.id, parameters={through: given})
    assert config_of_run(flow_run).profile == str(tmp_path)


def judging(verdict):
    @flow
    def real(config, out):
        with recorded_run("benchmark", config, out) as run_dir:
            runs.update_result(
                run_dir, comparisons=[{"variant": "a", "verdict": verdict, "reason": "the cause"}]
            )
        return str(run_dir)

    return real


def test_a_copy_of_a_run_keeps_its_owners_tags_and_only_its_own_verdicts(submit, execute):
    ended = execute(judging("wrong"), submit({}, tags=["faster", "team-a"]))
    assert (ended.state_name, sorted(ended.tags)) == ("Completed", ["team-a", "wrong"])


def test_a_copy_that_cannot_start_has_no_verdict(submit, execute, told):
    ended = execute(judging("wrong"), submit({"set": ["measure.budgets=1"]}, tags=["faster"]))
    assert (ended.state_name, ended.tags) == ("Failed", [])


def test_a_retry_shows_only_its_own_verdict_under_a_key_of_its_own_and_a_failure_names_its_variant(
    client, submit, execute
):
    first = execute(judging("failed"), submit({"name": "模型甲"}))
    assert "1 of 1 failed. a: the cause" in first.state.message
    client.set_flow_run_state(first.id, Scheduled(), force=True)
    execute(judging("wrong"), client.read_flow_run(first.id))
    (verdict,) = (item for item in client.read_artifacts() if item.flow_run_id == first.id and item.key)
    assert verdict.description == "wrong"
    assert re.fullmatch("[0-9a-f]{8}-verdict", verdict.key)


def test_no_error_of_a_task_or_a_flow_takes_a_secret_into_prefect(client, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "s3cret-In-an-error-42")

    @stage()
    def fails(error):
        try:
            raise KeyError(secret)
        except KeyError as cause:
            raise error from cause

    @flow
    def real(config, out):
        with recorded_run("benchmark", config, out):
            with pytest.raises(ValueError, match=r"bad \*\*\*"):
                fails(ValueError(f"bad {secret}"))
            fails(FileNotFoundError(2, "missing", secret), return_state=True)
            raise RuntimeError(secret) from KeyError(secret)

    state = real(load_config(write_tiny(tmp_path)), None, return_state=True)
    of_run = {"any_": [state.state_details.flow_run_id]}

    def stored():
        tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id=of_run))
        logs = [log.message for log in client.read_logs(LogFilter(flow_run_id=of_run))]
        failed = [task.state.message for task in tasks if task.state and task.state.is_failed()]
        ended = any("Finished in state Failed('Flow run" in log for log in logs)
        return len(failed) == 2 and ended and [state.message, *failed, *logs]

    text = "\n".join(until(stored, "the tasks and the log"))
    assert "KeyError: '***'" in text
    assert secret not in text


def test_the_parameters_that_prefect_stores_hold_no_typed_secret(client, tmp_path):
    config = load_config(write_tiny(tmp_path), ["workload.env.HF_TOKEN=typed-secret-9"])
    run_dir: Path = folder_of(judging("faster"), config, None)
    stored = client.read_flow_run(runs.load_result(run_dir).flow_run_id).parameters
    assert stored["config"]["workload"]["env"] == {"HF_TOKEN": "${HF_TOKEN}"}


def test_every_task_masks_its_errors():
    sources = Path(__file__).parents[2].glob("[tf]*s/*.py")
    assert [
        path.name for path in sources if re.search(r"from prefect import.*\btask\b", path.read_text())
    ] == []
