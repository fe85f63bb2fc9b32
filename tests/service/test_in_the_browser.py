"""A head's forms in Chromium, and a recipe that a worker with a home of its own has made."""

import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright
from prefect.settings.models.server.ui import ServerUISettings

from fusebench.service.deploying.form import BLANKS, DEPLOYED, submitted_config
from tests.conftest import require
from tests.service.live import Api, machine, serving
from tests.tune.alone import run_without_fusebench

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not ServerUISettings.model_fields["v2_enabled"].default, reason="this Prefect serves its older UI"
    ),
]

WAITING = Path(__file__).parents[1] / "tune" / "waiting.py"
SAVING = {"function": f"{WAITING}:save", "params": {"what": "half", "seconds": 0.01}}
CONFIG = {
    "flow": "tune",
    "device": "cpu",
    "workload": {"kind": "python", "factory": f"{WAITING}:build"},
    "variants": [{"name": "half", "optimizations": [SAVING]}],
    "measure": {"budget_s": 6, "max_processes": 12, "min_effect_pct": 10},
    "profile": {"enabled": False},
    "tune": {"only": []},
}
NEVER_DUE = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}


@pytest.fixture(scope="module")
def site(tmp_path_factory, cli):
    require(shutil.which("chromium"), "Chromium is not installed")
    folder = tmp_path_factory.mktemp("browser")
    (folder / "waiting.yaml").write_text(json.dumps(CONFIG))
    with serving(machine(folder / "head"), "--head", "--port", 0) as head, sync_playwright() as playwright:
        login = {"PREFECT_API_URL": f"{head.url}/api"}
        login["PREFECT_API_AUTH_STRING"] = auth = (head.home / "password").read_text().strip()
        deployed = cli("deploy", "waiting.yaml", env=machine(head.home, **login), cwd=folder)
        assert deployed.returncode == 0, deployed.stderr
        flags = ["--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.set_default_timeout(120_000)
        page.goto(head.said(r"To log in, open (\S+)")[1], wait_until="commit")
        page.wait_for_url("**/dashboard*")
        ui = page.url.partition("/dashboard")[0]
        yield SimpleNamespace(head=head, api=Api(head.url, auth), page=page, ui=ui, login=login)


def submit(site, deployment):
    """Open a deployment's form, press Submit without touching a field, and return the server's answer."""
    # Within the page, as a link does it: loading the whole UI again takes seconds.
    address = f"{site.ui}/deployments/deployment/{deployment['id']}/run"
    site.page.evaluate("(address) => history.pushState({}, '', address)", f"{site.ui}/variables")
    site.page.get_by_role("button", name="Submit").wait_for(state="detached")
    site.page.evaluate("(address) => history.pushState({}, '', address)", address)
    with site.page.expect_response(f"**/{deployment['id']}/create_flow_run") as answer:
        site.page.get_by_role("button", name="Submit").click()
    if answer.value.ok:
        site.page.wait_for_url(lambda url: url != address)
    return answer.value


def test_every_form_gives_what_it_shows_or_names_the_fields_to_fill(site, request):
    def put_off(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"state": NEVER_DUE}))

    site.page.route("**/create_flow_run", put_off)
    request.addfinalizer(site.page.unroute_all)
    refused = set()
    for deployment in site.api.call("POST", "/deployments/filter", {}):
        schema, answer = deployment["parameter_openapi_schema"], submit(site, deployment)
        if blanks := schema.get(BLANKS):
            assert answer.json()["detail"] == f"{', '.join(blanks)}: give a value."
            refused.add(deployment["name"])
            continue
        assert answer.ok, (deployment["name"], answer.text())
        if DEPLOYED in schema and deployment["name"] != "autofuse":
            sent = {key: value for key, value in answer.json()["parameters"].items() if key != "set"}
            configs = [submitted_config(schema[DEPLOYED], values, check_files=False) for values in (sent, {})]
            assert configs[0] == configs[1], deployment["name"]
    assert refused == {"analyze", "bisect", "compare", "cpu", "npu"}


def test_a_remote_workers_recipe_is_downloaded_and_imported(site, tmp_path):
    with serving(machine(tmp_path / "worker", **site.login), "--pool", "cpu") as worker:
        flow_run = site.api.ended(submit(site, site.api.deployment("tune/waiting")).json())
    assert flow_run["state_type"] == "COMPLETED", flow_run["state"]["message"]
    assert worker.result_of(flow_run)["recipe"] and not site.head.results()
    shutil.rmtree(worker.home)

    page, artifacts = site.page, {item["type"]: item for item in site.api.of_run("artifacts", flow_run)}
    page.goto(f"{site.ui}/artifacts/artifact/{artifacts['markdown']['id']}")
    with page.expect_download() as from_the_run:
        page.get_by_role("link", name="Download recipe.zip").click()
    page.goto(page.get_by_role("link", name="HTML report").get_attribute("href"))
    expect(page.locator("h1")).to_contain_text("waiting")
    with page.expect_download() as from_the_report:
        page.get_by_role("link", name="Download the recipe").first.click()
    assert from_the_run.value.path().read_bytes() == from_the_report.value.path().read_bytes()

    with zipfile.ZipFile(from_the_run.value.path()) as archive:
        archive.extractall(tmp_path / "download")
    script = "import recipe, waiting; print(recipe.apply(waiting.build('cpu'))().tolist(), waiting.SAVED_S)"
    done = run_without_fusebench(script, tmp_path / "download", WAITING.parent)
    assert done.stdout == "[1.0, 4.0, 9.0] {'half': 0.01}\n"
