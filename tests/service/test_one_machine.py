"""One real `fusebench serve`, with the password that it makes up, used as people use it."""

import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import openpyxl
import pytest
from playwright.sync_api import expect, sync_playwright
from prefect.settings.models.server.ui import ServerUISettings

from fusebench.config.loading import load_config
from fusebench.config.presets import presets
from fusebench.files import plain
from fusebench.jobs import JOBS
from tests.autofuse.ge_standins import ge_machine
from tests.bisect.nights import nights_with_a_regression
from tests.conftest import require
from tests.service.live import Api, files_holding, held_at, is_gone, machine, serving, until, write_tiny

pytestmark = pytest.mark.slow

SECRET = "typed-Into-the-form-7"
DEPLOYMENT_FILE = """
config: ../tiny.yaml
set: {name: timed}
schedules:
  - name: often
    interval_s: 5
    timezone: Asia/Shanghai
    active: false
    set:
      workload: {params: {size: 4}}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    tiny = write_tiny(folder)
    (folder / "deployments").mkdir()
    (folder / "deployments" / "timed.yaml").write_text(DEPLOYMENT_FILE)
    env = machine(folder / "home")
    with serving(env, "tiny.yaml", "--port", 0, cwd=folder) as serve:
        url, auth = serve.url, (serve.home / "password").read_text().strip()
        yield SimpleNamespace(
            serve=serve, api=Api(url, auth), auth=auth, tiny=plain(load_config(tiny)), folder=folder
        )


def prefect(site, *arguments):
    env = {
        **os.environ,
        **site.serve.env,
        "PREFECT_API_URL": f"{site.api.url}/api",
        "PREFECT_API_AUTH_STRING": site.auth,
    }
    command = [sys.executable, "-m", "prefect", "--no-prompt", *map(str, arguments)]
    done = subprocess.run(command, env=env, cwd=site.folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def stored_config(site, flow_run):
    run_id = site.serve.result_of(flow_run)["run_id"]
    return json.loads((site.serve.home / "runs" / run_id / "config.json").read_text())


def task_states(site, flow_run):
    of_run = {"flow_runs": {"id": {"any_": [flow_run["id"]]}}}
    return [task["state_type"] for task in site.api.call("POST", "/task_runs/filter", of_run)]


def with_params(config, **params):
    return config | {"workload": config["workload"] | {"params": config["workload"]["params"] | params}}


def switch_schedule(site, active, parameters=None):
    """Without `parameters`, as Prefect 3.8 does it, which erases the schedule's own."""
    deployment = site.api.deployment("benchmark/timed")
    path = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
    site.api.call("PATCH", path, {"active": active, "parameters": parameters or {}})


def test_every_flow_and_preset_is_deployed(site):
    names = {deployment["name"] for deployment in site.api.call("POST", "/deployments/filter", {})}
    assert names >= {*JOBS, *presets(), "tiny", "timed"}
    assert "demo" in sorted(names)[:10]
    assert site.api.url.startswith("http://127.0.0.1:")


def test_a_stranger_starts_no_run_and_the_owners_commands_need_no_password(site, cli, tmp_path):
    path = f"/api/deployments/{site.api.deployment('job/local')['id']}/create_flow_run"
    body = {"parameters": {"config": "sana-video"}}
    assert httpx.post(site.api.url + path, json=body, trust_env=False).status_code == 401
    # It gets as far as finding that the server has another `serve`.
    own = cli("serve", "--port", 0, env=site.serve.env, server=f"{site.api.url}/api", cwd=tmp_path)
    assert (own.returncode, "belongs to another `fusebench serve`" in own.stderr) == (2, True), own.stderr


def test_a_copied_run_has_no_verdict_and_a_duplicated_deployment_can_run(site):
    original = site.api.deployment("benchmark/tiny")
    sent_by_the_ui = ("flow_id", "parameters", "parameter_openapi_schema", "work_pool_name")
    copy = site.api.call(
        "POST", "/deployments/", {key: original[key] for key in sent_by_the_ui} | {"name": "b"}
    )
    assert copy["entrypoint"] == original["entrypoint"]
    never_due = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    body = {"tags": ["faster", "team-a"], "state": never_due}
    assert site.api.call("POST", f"/deployments/{copy['id']}/create_flow_run", body)["tags"] == ["team-a"]


def test_a_secret_typed_into_job_variables_or_an_edit_is_refused(site):
    path = f"{site.api.url}/api/deployments/{site.api.deployment('benchmark/tiny')['id']}"
    typed = {"parameters": {"workload.env": {"DB_PASSWORD": "x7!k"}}}
    answers = [
        site.api.http.post(f"{path}/create_flow_run", json={"job_variables": {"env": {"MY_TOKEN": SECRET}}}),
        site.api.http.patch(path, json=typed),
        site.api.http.post(f"{path}/schedules", json=[typed | {"schedule": {"interval": 9999}}]),
    ]
    assert [answer.status_code for answer in answers] == [409] * 3


def test_a_value_out_of_range_is_refused_before_a_run_exists(site):
    path = f"/api/deployments/{site.api.deployment('benchmark/tiny')['id']}/create_flow_run"
    refusal = site.api.http.post(site.api.url + path, json={"parameters": {"measure.budget_s": -1}})
    assert refusal.status_code == 409
    assert "measure.budget_s" in refusal.text


def test_a_required_key_may_come_through_set_but_must_come(site, tmp_path):
    path = f"/api/deployments/{site.api.deployment('compare/compare')['id']}/create_flow_run"
    never_due = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    answers = [
        site.api.http.post(site.api.url + path, json={"parameters": parameters, "state": never_due})
        for parameters in ({}, {"baseline": "a", "variant": ""}, {"baseline": "a", "set": ["variant=b"]})
    ]
    assert [answer.json().get("detail") for answer in answers] == [
        "baseline, variant: give a value.",
        "variant: give a value.",
        None,
    ]


@pytest.mark.parametrize(
    "parameters",
    [
        {"workload.env": {"MY_TOKEN": SECRET}},
        {"workload.params.token": SECRET},
        {"set": [f"variants.0.env.API_KEY={SECRET}"]},
    ],
)
def test_a_typed_secret_is_refused_before_it_is_stored(site, parameters):
    path = f"/api/deployments/{site.api.deployment('benchmark/tiny')['id']}/create_flow_run"
    refusal = site.api.http.post(site.api.url + path, json={"parameters": parameters})
    assert (refusal.status_code, "this secret would be stored" in refusal.text) == (409, True)
    assert files_holding(SECRET, site.serve.home) == []


def test_a_run_submitted_while_the_database_is_locked_is_created_once(site):
    path = f"/api/deployments/{site.api.deployment('benchmark/tiny')['id']}/create_flow_run"
    never_due = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    body = {"name": "behind-a-lock", "state": never_due}
    database = sqlite3.connect(f"file:{site.serve.home}/prefect/prefect.db?mode=rw", timeout=120, uri=True)
    with ThreadPoolExecutor() as pool, closing(database):
        database.execute("BEGIN IMMEDIATE")
        # One request and no second try, as from a browser.
        answer = pool.submit(site.api.http.post, site.api.url + path, json=body)
        wait([answer], timeout=2)
    assert answer.result().is_success, answer.result().text
    (created,) = site.api.runs(name={"any_": ["behind-a-lock"]})
    assert created["id"] == answer.result().json()["id"]


@pytest.mark.skipif(
    not ServerUISettings.model_fields["v2_enabled"].default,
    reason="this Prefect serves its older UI, whose fields have no labels to find them by",
)
def test_a_run_from_the_form_changes_one_value_and_its_reports_open(site):
    require(shutil.which("chromium"), "Chromium is not installed")
    with sync_playwright() as playwright:
        flags = ["--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        context = browser.new_context()
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.goto(site.serve.said(r"To log in, open (\S+)")[1], wait_until="commit")
        page.wait_for_url("**/dashboard*")
        ui = page.url.partition("/dashboard")[0]

        page.goto(f"{ui}/deployments/deployment/{site.api.deployment('benchmark/tiny')['id']}/run")
        size = page.get_by_label("Size (workload.params.size)")
        expect(size).to_have_value("8", timeout=120_000)
        size.fill("")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_text("workload.params.size: give a value")).to_be_visible(timeout=120_000)
        size.fill("16")
        expect(page.get_by_text("is a required property")).to_be_hidden(timeout=120_000)
        with page.expect_response("**/create_flow_run") as created:
            page.get_by_role("button", name="Submit").click()
        assert created.value.ok, created.value.text()
        flow_run = site.api.ended(created.value.json())
        assert flow_run["state_type"] == "COMPLETED"
        assert stored_config(site, flow_run) == with_params(site.tiny, size=16)
        assert flow_run["name"].startswith("tiny: ")

        verdict = site.serve.result_of(flow_run)["comparisons"][0]["verdict"]
        artifacts = {item["type"]: item for item in site.api.of_run("artifacts", flow_run)}
        assert artifacts["progress"]["data"] == 100
        page.goto(f"{ui}/artifacts/artifact/{artifacts['markdown']['id']}")
        expect(page.get_by_role("cell", name=verdict)).to_be_visible(timeout=120_000)
        with page.expect_download() as download:
            page.get_by_role("link", name="Excel workbook").click()
        book = openpyxl.load_workbook(io.BytesIO(Path(download.value.path()).read_bytes()))
        assert verdict in {cell.value for row in book.worksheets[0] for cell in row}
        page.goto(page.get_by_role("link", name="HTML report").get_attribute("href"))
        expect(page.locator("h1")).to_contain_text("tiny")
        expect(page.locator(".js-plotly-plot").first).to_be_visible(timeout=120_000)
        assert context.request.put(page.url, data="overwritten").status == 401

    links = site.api.links(flow_run)
    assert [httpx.get(link, trust_env=False).status_code for link in links] == [401, 401]
    messages = [log["message"] for log in site.api.of_run("logs", flow_run)]
    assert sum(message.startswith("Run folder") for message in messages) == 1
    assert site.serve.output.count(f"Run folder: {site.serve.home}/runs/{links[0].split('/')[-2]}") == 1


def test_cancel_stops_every_process_of_a_run_started_by_prefects_command(site, tmp_path):
    prefect(site, "deployment", "run", "benchmark/tiny", "-p", f"workload.params.gate={tmp_path}")
    processes = held_at(tmp_path)
    (flow_run,) = site.api.runs(state={"type": {"any_": ["RUNNING"]}})
    assert stored_config(site, flow_run) == with_params(site.tiny, gate=str(tmp_path))
    until(
        lambda: any("Run folder" in log["message"] for log in site.api.of_run("logs", flow_run)), "live logs"
    )
    until(lambda: "RUNNING" in task_states(site, flow_run), "the task to be shown")

    site.api.call("POST", f"/flow_runs/{flow_run['id']}/set_state", {"state": {"type": "CANCELLING"}})
    assert site.api.ended(flow_run)["state_type"] == "CANCELLED"
    until(lambda: all(map(is_gone, processes)), "the workload to end")
    until(lambda: site.serve.result_of(flow_run)["status"] == "interrupted", "the folder to say so")
    until(lambda: "CANCELLED" in task_states(site, flow_run), "the task to say so")
    assert "Starting" not in [item["description"] for item in site.api.of_run("artifacts", flow_run)]
    assert not [log for log in site.api.of_run("logs", flow_run) if "Crash" in log["message"]]


def test_a_deleted_run_ends_with_its_processes(site, tmp_path):
    flow_run = site.api.start("benchmark/tiny", {"workload.params.gate": str(tmp_path)})
    processes = held_at(tmp_path)
    site.api.call("DELETE", f"/flow_runs/{flow_run['id']}")
    until(lambda: all(map(is_gone, processes)), "the workload to end")
    until(lambda: site.serve.result_of(flow_run)["status"] == "interrupted", "the folder to say so")


def test_a_paused_run_goes_on_when_resumed_and_a_failed_variant_makes_it_fail(site, tmp_path):
    variants = [
        {"name": "sound"},
        {"name": "held", "params": {"gate": str(tmp_path)}},
        {"name": "broken", "params": {"broken": True}},
    ]
    flow_run = site.api.start("benchmark/tiny", {"variants": variants})
    held_at(tmp_path)
    # As the UI's Pause button does it.
    paused = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}}
    site.api.call("POST", f"/flow_runs/{flow_run['id']}/set_state", {"state": paused, "force": True})
    time.sleep(3)  # Prefect tells the run's process by an event, and nothing shows that it has arrived.
    (tmp_path / "open").touch()
    until(lambda: site.serve.result_of(flow_run)["status"] == "interrupted", "the run to pause")
    before = site.serve.result_of(flow_run)

    site.api.call("POST", f"/flow_runs/{flow_run['id']}/resume", {})
    assert site.api.ended(flow_run)["state_type"] == "FAILED"
    _, after = (found for found in site.serve.results() if found.get("flow_run_id") == flow_run["id"])
    assert [one["verdict"] == "failed" for one in after["comparisons"]] == [False, False, True]
    figures = [result["comparisons"][0]["variant_latency_s"] for result in (before, after)]
    assert figures[0] == figures[1] is not None
    broken, artifacts = after["comparisons"][2], site.api.of_run("artifacts", flow_run)
    newest = max((item for item in artifacts if item["type"] == "markdown"), key=lambda item: item["created"])
    link = re.search(rf"stage \*\*{broken['failed_stage']}\*\*. \[Its log\]\((.*)\)", newest["data"])[1]
    assert "this model is broken" in site.api.http.get(link).text


def test_a_deployment_as_the_first_release_stored_it_runs(site):
    stored = json.loads((Path(__file__).parents[1] / "release/stored/0.1.0/deployment.json").read_text())
    flow_id = site.api.deployment("benchmark/tiny")["flow_id"]
    site.api.call("POST", "/deployments/", stored | {"flow_id": flow_id})
    started = site.api.start(
        "benchmark/released", {"workload.params.size": 5}, {"PYTHONPATH": str(site.folder)}
    )
    flow_run = site.api.ended(started)
    assert flow_run["state_type"] == "COMPLETED", flow_run["state"]["message"]
    assert stored_config(site, flow_run)["workload"]["params"] == {"size": 5}
    assert site.serve.result_of(flow_run)["comparisons"][0]["verdict"] in flow_run["tags"]
    assert len(site.api.links(flow_run)) == 2


@pytest.mark.long
def test_after_a_run_and_the_server_are_killed_it_is_crashed_and_the_schedule_fires(site, tmp_path, cli):
    # With no wait, it reaches the gate only if the cancelled run left the device free.
    killed = site.api.start(
        "benchmark/tiny", {"workload.params.gate": str(tmp_path), "device_options.wait_s": 0}
    )
    processes = held_at(tmp_path)
    until(lambda: "RUNNING" in task_states(site, killed), "the task to be shown")
    children = {" ".join(child.cmdline()): child for child in site.serve.process.children(recursive=True)}
    for part in ("fusebench.service.hosting.server", "prefect.engine"):
        next(child for command, child in children.items() if part in command).kill()

    until(lambda: site.serve.result_of(killed)["status"] == "crashed", "the folder to say crashed")
    assert site.api.ended(killed)["state_type"] == "CRASHED"
    assert all(map(is_gone, processes))
    links = until(lambda: site.api.links(killed), "links to its reports")
    assert [site.api.http.get(link).status_code for link in links] == [200, 200]
    assert "CRASHED" in task_states(site, killed)
    assert not list(site.serve.home.glob("runs/*/work"))

    assert site.api.deployment("benchmark/timed")["schedules"][0]["parameters"] == {"workload.params.size": 4}
    switch_schedule(site, True)
    timed = until(
        lambda: [found for found in site.serve.results() if found["name"] == "timed"], "the schedule"
    )
    switch_schedule(site, False)
    flow_run = site.api.ended({"id": until(lambda: _flow_run_id(site, timed[0]), "its id"), "name": "timed"})
    assert (flow_run["auto_scheduled"], flow_run["state_type"]) == (True, "COMPLETED")
    assert site.serve.result_of(flow_run)["comparisons"][0]["verdict"] in flow_run["tags"]
    assert stored_config(site, flow_run) == with_params(site.tiny, size=4) | {"name": "timed"}

    crashes = {"filter": {"event": {"name": ["fusebench.crashed"]}}}
    assert len(until(lambda: site.api.call("POST", "/events/filter", crashes)["events"], "the alert")) == 1
    history = json.loads(cli("history", "--json", env=site.serve.env).stdout)
    assert {"crashed", "finished"} <= {run["status"] for run in history["runs"]}


def _flow_run_id(site, result):
    return next(found for found in site.serve.results() if found["run_id"] == result["run_id"]).get(
        "flow_run_id"
    )


def test_parameters_that_reach_a_scheduled_run_win_over_those_of_its_file(site):
    def completed():
        runs = site.api.runs(state={"type": {"any_": ["COMPLETED"]}})
        return [run for run in runs if run["parameters"].get("workload.params.size") == 6]

    switch_schedule(site, True, {"workload.params.size": 6})
    flow_run = until(completed, "the schedule")[0]
    switch_schedule(site, False)
    assert flow_run["auto_scheduled"]
    assert stored_config(site, flow_run) == with_params(site.tiny, size=6) | {"name": "timed"}


@pytest.mark.long
def test_a_scheduled_run_s_alert_leads_to_the_culprit_by_itself(site, tmp_path, monkeypatch):
    def told(kind):
        query = {
            "filter": {"event": {"name": [f"fusebench.{kind}"]}, "resource": {"id": ["fusebench.job.job"]}}
        }
        return [event["payload"] for event in site.api.call("POST", "/events/filter", query)["events"]]

    monkeypatch.setenv("FUSEBENCH_HOME", str(site.serve.home))
    culprit = nights_with_a_regression(tmp_path)
    path = f"/deployments/{site.api.deployment('job/local')['id']}/schedules"
    nightly = {"schedule": {"interval": 5}, "parameters": {"config": str(tmp_path / "job.yaml")}}
    (schedule,) = site.api.call("POST", path, [nightly])
    until(
        lambda: any(one["name"] == "job" and one.get("flow_run_id") for one in site.serve.results()), "a run"
    )
    site.api.call("DELETE", f"{path}/{schedule['id']}")

    (alert,) = until(lambda: told("regression"), "the alert", 600)
    (answer,) = until(lambda: told("bisected"), "its bisection", 900)
    result = answer["shift"]["bisect"]["result"]
    assert alert["shift"]["bisect"]["command"] in alert["text"]
    assert (answer["shift"]["shift_id"], result["culprits"]) == (alert["shift"]["shift_id"], [culprit])
    (bisection,) = (one for one in site.serve.results() if one["flow"] == "bisect")
    assert site.api.ended({"id": bisection["flow_run_id"], "name": "it"})["state_type"] == "COMPLETED"
    assert culprit in site.api.http.get(result["report_url"]).text


@pytest.mark.long
def test_the_autofuse_deployment_reaches_its_workbook_and_the_history(site, tmp_path, corpus, cli):
    env, overrides = ge_machine(tmp_path, corpus)
    parameters = {"whole_model": False, "capture.accuracy": False, "set": overrides}
    flow_run = site.api.ended(site.api.start("autofuse/tf-autofuse-ge", parameters, env))
    assert flow_run["state_type"] == "COMPLETED", flow_run["state"]["message"]

    link = next(link for link in site.api.links(flow_run) if link.endswith(".xlsx"))
    book = openpyxl.load_workbook(io.BytesIO(site.api.http.get(link).content))
    operator = "autofuse_pointwise_0_Abs_Add"
    assert operator in {value for sheet in book for row in sheet.values for value in row}
    history = json.loads(cli("history", "--json", env=site.serve.env).stdout)["runs"]
    (indexed,) = (run for run in history if run["name"] == "tf-autofuse-ge")
    assert {row["variant"]: row["verdict"] for row in indexed["comparisons"]}[operator] == "slower"


def test_the_shipped_prefect_yaml_deploys(site):
    for kind in ("cpu", "npu"):
        site.api.call("POST", "/work_pools/", {"name": f"fusebench-{kind}", "type": "process"})
    shipped = Path(__file__).parents[2] / "deployments" / "prefect.yaml"
    prefect(site, "deploy", "--all", "--prefect-file", shutil.copy(shipped, site.folder))
    nightly = site.api.deployment("job/tf-autofuse-ge")
    assert nightly["parameters"] == {"config": "tf-autofuse-ge"}
    assert nightly["schedules"][0]["schedule"]["timezone"] == "Asia/Shanghai"


def test_stopping_leaves_no_process_and_the_password_is_stored_nowhere_else(site):
    processes = site.serve.process.children(recursive=True)
    site.serve.stop()
    assert site.serve.process.returncode == 0
    until(lambda: all(map(is_gone, processes)), "every process to end")
    assert "running" not in {result["status"] for result in site.serve.results()}
    files = [path for path in site.serve.home.rglob("*") if path.is_file() and "ui" not in path.parts]
    holding = {path.name for path in files if site.auth.split(":")[1].encode() in path.read_bytes()}
    assert holding == {"password", "login.html"}
