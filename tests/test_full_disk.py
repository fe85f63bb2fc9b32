import errno
import gc
import tempfile
from pathlib import Path

import httpx
import pytest
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings

from fusebench import direct, runs
from fusebench.config.analyze import AnalyzeConfig
from fusebench.errors import FusebenchError
from fusebench.render.document import Column, Table
from fusebench.render.xlsx import add_sheet, workbook
from fusebench.service.connection import server_faults


def test_a_run_that_cannot_start_names_the_file_and_leaves_no_folder(tmp_path, monkeypatch):
    def write_text(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_text)
    with pytest.raises(OSError, match=r"No space left on device: '.*/out/.*/config\.json'"):
        runs.start_run("analyze", "trace", {}, tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_full_disk_during_a_flow_is_one_of_our_errors():
    with pytest.raises(FusebenchError, match=r"No space left on device: 'result\.json'"), server_faults():
        raise OSError(errno.ENOSPC, "No space left on device", "result.json")


@pytest.mark.parametrize(
    ("url", "message"),
    [("", r"embedded server answered 500 .* MB are free"), ("http://127.0.0.1:1/api", "1/api answered 500")],
)
def test_a_server_that_cannot_store_a_run_gives_one_message(url, message, tmp_path):
    request = httpx.Request("POST", "http://127.0.0.1:1/api/flow_runs/")
    fault = PrefectHTTPStatusError("", request=request, response=httpx.Response(500, request=request))
    with (
        temporary_settings({PREFECT_API_URL: url, PREFECT_HOME: tmp_path}),
        pytest.raises(FusebenchError, match=message),
        server_faults(),
    ):
        raise fault


@pytest.mark.parametrize("notes", [[], ["a note"] * 200])
def test_a_run_is_not_left_running_on_a_full_disk(tmp_path, monkeypatch, notes):
    def write_text(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def work(folder):
        nonlocal run_dir, size
        run_dir = folder
        runs.update_result(run_dir, notes=notes)
        size = (run_dir / runs.RESULT).stat().st_size
        monkeypatch.setattr(Path, "write_text", write_text)
        runs.update_result(run_dir, device="cpu")

    run_dir = size = None
    with pytest.raises(OSError, match="No space"):
        direct.run(AnalyzeConfig(name="a", profile=str(tmp_path)), tmp_path, work)
    result = runs.load_result(run_dir)
    assert (result.status, result.notes, (run_dir / runs.RESULT).stat().st_size) == ("failed", notes, size)
    assert ("No space" if notes else "disk is full") in result.error


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_workbook_on_a_full_disk_gives_one_error_and_no_file(tmp_path):
    table = Table("a", [Column("b")], [["c"]])
    with pytest.raises(OSError, match=tempfile.gettempdir()), workbook(tmp_path / "a.xlsx") as book:
        add_sheet(book, table)
        raise OSError(errno.ENOSPC, "No space left on device")
    del book
    gc.collect()
    assert list(tmp_path.iterdir()) == []
