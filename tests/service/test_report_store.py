from contextlib import nullcontext

import pytest
from starlette.testclient import TestClient

from fusebench import runs
from fusebench.service.hosting import report_store
from fusebench.service.hosting.access import auth_header, for_this_machine_only
from fusebench.service.hosting.password import is_let_in

RUN = "20260101-000000-模型-abc123"
AUTH = "user:password"


@pytest.fixture
def client():
    async def allowed(request):
        return is_let_in(request, AUTH)

    return TestClient(report_store.build_app(allowed), "http://localhost:4200", headers=auth_header(AUTH))


def test_an_uploaded_report_is_served_apart_from_the_uis_storage(client):
    address = report_store.link("", RUN, "report.html")
    assert client.put(address, content=b"<h1>Verdict</h1>").status_code == 204
    page = client.get(address)
    assert page.text == "<h1>Verdict</h1>"
    assert page.headers["content-security-policy"].startswith("sandbox")
    assert "allow-same-origin" not in page.headers["content-security-policy"]


def test_the_oldest_uploads_go_when_the_store_is_full(client, home):
    (home / "history.yaml").write_text("uploads_gb: 0.0000025")
    (home / "runs" / "20250101-000000-own").mkdir(parents=True)
    for day in (1, 2, 3):
        client.put(f"/reports/2026010{day}-000000-a/report.html", content=b"x" * 1000)
    assert sorted(path.name[:8] for path in home.glob("r*/*")) == ["20250101", "20260102", "20260103"]


def test_a_run_that_was_made_among_the_uploads_is_never_pruned(client, home):
    (home / "history.yaml").write_text("uploads_gb: 0.0000001")
    (samples := home / "reports" / "20250101-000000-own" / "samples").mkdir(parents=True)
    for run in (samples.parent.name, "20260101-000000-a", "20260102-000000-a"):
        assert client.put(f"/reports/{run}/report.html", content=b"x" * 1000).status_code == 204
    assert sorted(path.name[:8] for path in home.glob("reports/*")) == ["20250101", "20260102"]
    assert samples.is_dir()


@pytest.mark.parametrize("method", ["GET", "PUT"])
@pytest.mark.parametrize("header", ["", auth_header("user:other")["Authorization"]])
def test_reading_and_writing_need_the_servers_password(client, method, header):
    answer = client.request(method, f"/reports/{RUN}/report.html", headers={"Authorization": header})
    assert (answer.status_code, answer.headers["www-authenticate"][:5]) == (401, "Basic")


@pytest.mark.parametrize(
    "path", [f"{RUN}/..%2F..%2Fprivate.json", "%2E%2E/private.json", f"{RUN}/link.json", f"{RUN}/%00"]
)
def test_no_path_leaves_a_runs_folder(client, home, path):
    (home / "private.json").write_text("private")
    for root in ("runs", "reports"):
        (home / root / RUN).mkdir(parents=True)
        (home / root / RUN / "link.json").symlink_to(home / "private.json")
    assert client.get(f"/reports/{path}").status_code == 404
    assert client.put(f"/reports/{path}", content=b"changed").status_code == 400
    assert (home / "private.json").read_text() == "private"


def test_an_upload_past_the_limit_leaves_nothing(client, home, monkeypatch):
    monkeypatch.setattr(report_store, "MAX_UPLOAD_BYTES", 10)
    assert client.put(f"/reports/{RUN}/report.html", content=b"x" * 11).status_code == 413
    assert [path.name for path in (home / "reports" / RUN).iterdir()] == [".uploaded"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 404),
        ({"Origin": "http://localhost:4200"}, 404),
        ({"Origin": "http://other.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.invalid:4200"}, 403),
    ],
)
def test_with_no_password_only_this_machines_own_pages_are_answered(client, headers, status):
    guarded = TestClient(
        for_this_machine_only(client.app), "http://localhost:4200", headers=auth_header(AUTH)
    )
    assert guarded.get(f"/reports/{RUN}/report.html", headers=headers).status_code == status


def test_a_page_that_was_deleted_to_save_room_is_drawn_when_it_is_asked_for(client):
    runs.finish_run(run_dir := runs.start_run("benchmark", "pruned", {}))
    assert "<h1>pruned</h1>" in client.get(report_store.link("", run_dir.name, runs.HTML)).text


def test_a_recipe_from_another_machine_can_be_downloaded(client, tmp_path, monkeypatch):
    (run_dir := tmp_path / RUN).mkdir()
    (run_dir / "recipe.zip").write_bytes(b"PK the recipe")
    monkeypatch.setattr(report_store.httpx, "Client", lambda **_: nullcontext(client))
    report_store.upload(run_dir, "", {})
    assert report_store.views(run_dir) == [run_dir / "recipe.zip"]
    assert client.get(report_store.link("", RUN, "recipe.zip")).content == b"PK the recipe"
