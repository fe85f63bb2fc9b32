"""`analyze` and `compare` as commands and as flows, with the files that they write."""

import json
import shutil
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

import fusebench
from fusebench import jobs, runs
from fusebench.config.compare import CompareConfig
from fusebench.config.validation import validate
from fusebench.direct import compare_profiles
from fusebench.profiles import results, summary
from fusebench.reports import profile_tables
from tests.profiles.captures import LEVEL1, LEVEL2, npu_capture

pytestmark = pytest.mark.filterwarnings("ignore:.*extension is not supported")
ODD_NAME = "=1+1</script><b>算子\x01"


def sheets_of(run_dir):
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(run_dir / "report.xlsx")}


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_analyze_prints_the_contract_writes_every_file_and_leaves_its_input(cli, corpus, tmp_path):
    folder = shutil.copytree(corpus / "torch_npu/db-level1-2rank", tmp_path / "剖析 #1?")
    before = snapshot(folder)
    done = cli("analyze", folder, "--json", "--out", tmp_path / "out", env={"PYTHONPROFILEIMPORTTIME": "1"})
    printed = json.loads(done.stdout)
    assert [
        (device["rank"], device["device_id"], device["kernel_count"]) for device in printed["devices"]
    ] == [
        (0, 0, 187),
        (1, 1, 187),
    ]
    assert list(printed["devices"][0]["ops"][0]) == ["op_type", "count", "total_us"]
    assert not {"prefect", "torch"} & set(done.stderr.split())
    assert snapshot(folder) == before
    run_dir = Path(printed["run_dir"])
    calls = pyarrow.parquet.read_table(run_dir / "calls/rank_0_device_0/device_calls.parquet").to_pylist()
    assert sum(call["duration_us"] for call in calls if call["kind"] == "kernel") == pytest.approx(8903.431)
    assert {call["blocks"] for call in calls if call["kind"] == "collective"} == {None}
    events = json.loads((run_dir / "calls/rank_0_device_0/perfetto.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["pid"] == 1 for event in events) == 187
    page = (run_dir / "report.html").read_text()
    for title in (
        "Where each step went",
        "Operator heat map",
        "Pipe utilisation",
        "Memory trend",
        "Timeline",
    ):
        assert f"<h3>{title}" in page


def test_compare_prints_the_contract_and_its_reports_can_be_rebuilt(cli, corpus, tmp_path):
    pair = corpus / LEVEL1, corpus / LEVEL2
    done = cli("compare", *pair, "--json", "--out", tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not {"prefect", "torch"} & set(done.stderr.split())
    printed = json.loads(done.stdout)
    run_dir = Path(printed["run_dir"])
    assert [printed[key] for key in ("ranks", "baseline_steps", "variant_steps", "complete")] == [
        [0],
        1,
        1,
        True,
    ]
    assert sum(op["delta_us"] for op in printed["ops"]) == pytest.approx(8868.215 - 8873.737)
    config = json.loads((run_dir / "config.json").read_text())
    assert validate(CompareConfig, config).model_dump() == config
    sheets = sheets_of(run_dir)
    assert (next(iter(sheets)), len(sheets["Largest calls"])) == ("Overall", 1 + 2 * 191)
    (run_dir / "report.xlsx").unlink()
    jobs.write_reports(run_dir)
    assert sheets_of(run_dir) == sheets


@pytest.mark.parametrize("bad_side", [0, 1])
def test_bad_input_on_either_side_exits_2_with_one_message_and_no_folder(cli, corpus, tmp_path, bad_side):
    pair = [corpus / LEVEL1] * 2
    pair[bad_side] = corpus / "npu_smi"
    done = cli("compare", *pair, "--out", tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert "npu_smi: no profile here or below" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_kernel_profile_is_handed_over(cli, corpus):
    done = cli("analyze", corpus / "msprof_op/cube-2024", "--json")
    assert (
        json.loads((Path(json.loads(done.stdout)["run_dir"]) / "result.json").read_text())["flow"] == "kernel"
    )


def test_both_run_as_flows_and_odd_names_stay_text(prefect_server, tmp_path, monkeypatch):
    for module in (summary, profile_tables):
        monkeypatch.setattr(module, "LARGEST_CALLS", 3)
    before = npu_capture(tmp_path / "a", [(ODD_NAME, 9), *[("Add", 1)] * 4], [("Add", 100)])
    after = npu_capture(tmp_path / "b", [("Add", 2)])
    analysed = fusebench.run({"flow": "analyze", "name": "a", "profile": before, "steps": [1]})
    assert analysed["devices"][0]["kernel_total_us"] == 13
    compared = fusebench.run(
        {"flow": "compare", "name": "c", "baseline": before, "variant": after, "baseline_steps": [1]}
    )
    assert {op["op_type"]: op["delta_us"] for op in compared["ops"]} == {ODD_NAME: -9, "Add": -2}
    for run_dir in (Path(analysed["run_dir"]), Path(compared["run_dir"])):
        sheets, page = sheets_of(run_dir), (run_dir / "report.html").read_text()
        assert sheets["Operators by type"][1][0] == ODD_NAME.replace("\x01", "\\x01")
        assert len(sheets["Largest calls (cut)"]) == 4
        assert "算子" in page
        assert "<b>算子" not in page


def test_a_run_that_failed_part_way_has_an_outcome_and_a_newer_format_is_refused(tmp_path):
    run_dir = runs.start_run("compare", "c", {}, tmp_path)
    runs.finish_run(run_dir, "failed", "no memory")
    jobs.write_reports(run_dir)
    assert jobs.outcome_of(run_dir).summary["error"] == "no memory"
    (run_dir / results.COMPARISON).write_text('{"format_version": 2}')
    with pytest.raises(fusebench.InputError, match="newer fusebench"):
        jobs.outcome_of(run_dir)


def test_profiles_are_compared_in_a_folder_whose_name_is_not_utf8(tmp_path, caplog):
    # xdist cannot send a captured log that holds this name.
    caplog.set_level("ERROR", "fusebench")
    folder = npu_capture(tmp_path / "\udcb5s", [("Add", 2)])
    assert jobs.outcome_of(compare_profiles(folder, folder, {}, None)).summary["ops"][0]["delta_us"] == 0
