from datetime import datetime, timezone

import pytest

from fusebench.autofuse.operators import SIDES
from fusebench.config.history import HistorySettings, Retention
from fusebench.history.indexing import catch_up
from fusebench.history.retention import prune
from fusebench.history.store import open_store
from tests.history.past_runs import write_regression, write_run


def with_files(folder):
    for name in ("profiles/baseline/trace.json", "profiles/kernels.parquet", "samples/a.json", "report.html"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("12345")
    return folder


def pruned(keep_newest):
    with open_store(HistorySettings()) as store:
        catch_up(store, HistorySettings())
        return prune(store, Retention(traces_days=30, keep_newest=keep_newest))


def test_old_traces_go_and_results_the_newest_runs_and_a_regression_s_evidence_stay():
    folders = [with_files(folder) for folder in write_regression()]
    recent = with_files(write_run(0, name="other", started_at=datetime.now(timezone.utc).isoformat()))
    done = pruned(keep_newest=1)
    assert (done.runs, done.freed_bytes) == (6, 30)
    assert [day for day, folder in enumerate(folders) if (folder / "profiles/baseline").exists()] == [5, 6, 8]
    left = sorted(path.name for path in folders[0].rglob("*.*"))
    assert left == ["a.json", "config.json", "kernels.parquet", "report.html", "result.json"]
    assert pruned(keep_newest=0).runs == 1
    assert (recent / "profiles/baseline/trace.json").exists()


def test_links_are_not_followed_and_a_run_under_way_is_left_alone(tmp_path):
    (tmp_path / "trace.json").write_text("mine")
    (write_run(0) / "profiles").symlink_to(tmp_path)
    (with_files(write_run(1)) / "profiles" / "linked").symlink_to(tmp_path)
    running = with_files(write_run(2, status="running"))
    assert pruned(keep_newest=0).runs == 1
    assert (tmp_path / "trace.json").exists() and (running / "profiles/baseline/trace.json").exists()


@pytest.mark.parametrize(
    ("flow", "traces", "results"),
    [
        ("profile", ["profile/trace.json", "profile/PROF_1/op_summary.csv"], ["output/a.json", "logs/a.log"]),
        ("autofuse", [f"{side}/1/PROF_1/msprof.db" for side in SIDES], ["capture/a.bin", "replay/job.json"]),
        ("autofuse", [], [f"{SIDES[0]}/gelu/0.npy", f"{SIDES[1]}/gelu/optimized.hlo.txt"]),
        ("kernel", ["profiles/OPPROF_1/visualize_data.bin"], ["profiles/OPPROF_1/OpBasicInfo.csv"]),
    ],
)
def test_each_flow_loses_its_traces_and_nothing_else(flow, traces, results):
    folder = write_run(0, flow=flow)
    for name in traces + results:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("12345")
    assert pruned(keep_newest=0).freed_bytes == 5 * len(traces)
    assert [name for name in traces + results if (folder / name).exists()] == results
