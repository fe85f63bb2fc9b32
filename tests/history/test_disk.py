import os
import time

from fusebench import jobs, runs
from fusebench.history.disk import keep_within_bounds
from fusebench.history.indexing import catch_up
from fusebench.history.store import HistorySettings, open_store
from tests.history.past_runs import write_regression, write_run


def fill(path, size, age_days=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
    os.utime(path, (time.time() - age_days * 86400,) * 2)
    return path


def test_by_default_the_oldest_pages_and_traces_go_and_every_result_stays():
    folders = [write_run(day) for day in range(3)]
    for day, folder in enumerate(folders):
        # Sparse files, which take no room.
        fill(folder / runs.HTML, 400_000_000, age_days=3 - day)
        fill(folder / "profiles/baseline/trace.json", 8_000_000_000)
        fill(folder / "profiles/kernels.parquet", 10)
        fill(folder / "samples/a.json", 10)
    keep_within_bounds(folders[-1])
    for name in (runs.HTML, "profiles/baseline"):
        assert [(folder / name).exists() for folder in folders] == [False, True, True]
    left = sorted(path.name for path in folders[0].rglob("*.*"))
    assert left == ["a.json", "config.json", "kernels.parquet", "result.json"]


def test_a_regression_s_evidence_a_live_run_and_the_current_run_keep_their_traces(home):
    (home / "history.yaml").write_text("traces_gb: 0.000000001")
    folders = write_regression()
    traces = [fill(folder / "profiles/trace.json", 10) for folder in folders]
    with open_store() as store:
        catch_up(store, HistorySettings())
    runs.claim(folders[1])
    keep_within_bounds(folders[0])
    runs.release(folders[1])
    assert [day for day, trace in enumerate(traces) if trace.exists()] == [0, 1, 5, 6]


def test_a_deleted_page_is_drawn_again_whole(home):
    (home / "history.yaml").write_text("pages_gb: 0.000000001")
    folders = [runs.start_run("benchmark", name, {}) for name in "ab"]
    for folder in folders:
        runs.finish_run(folder)
        jobs.write_reports(folder)
    assert [(folder / runs.HTML).exists() for folder in folders] == [False, True]
    jobs.write_reports(folders[0])
    assert [(folder / runs.HTML).exists() for folder in folders] == [True, False]
    assert "<script src" not in (folders[0] / runs.HTML).read_text()


def test_downloads_past_the_bound_go_unless_they_were_read_this_week(home):
    (home / "history.yaml").write_text("cache_gb: 0.00000025")
    ages = {"commits/a": 30, "hub/b": 20, "commits/c": 1}
    files = [fill(home / "cache" / name / "data", 100, age) for name, age in ages.items()]
    keep_within_bounds(write_run(0))
    assert [file.parent.exists() for file in files] == [False, True, True]
    (home / "history.yaml").write_text("cache_gb: 0.00000001")
    keep_within_bounds(write_run(1))
    assert [path.name for path in home.glob("cache/*/*")] == ["c"]
