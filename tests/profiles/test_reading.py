"""The real captures, held against the figures that their own profiler wrote."""

import gzip
import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from fusebench.errors import InputError
from fusebench.profiles.analysis import analyze
from fusebench.profiles.readers.mstx import PMU_TIMES, kernels_by_range
from tests.profiles.captures import (
    LEVEL1,
    OUTPUT,
    event,
    kernel_rows,
    kineto,
    npu_capture,
    ops_of,
    read_rows,
    write_csv,
)

RANKS = [f"torch_npu/text-level{level}-2rank/rank{rank}_ascend_pt" for level in range(3) for rank in range(2)]
QWEN = "torch_npu/qwen3-4rank-cann83/rank_2_ascend_pt"
ADDCMUL = "msprof/addcmul-runs-2024"
DATABASE = "torch_npu/db-level1-2rank/rank0_ascend_pt"


@pytest.mark.parametrize(
    "case", [*RANKS[2:], QWEN, f"{ADDCMUL}/*GNBIA", f"{ADDCMUL}/*GMLC", "torch_npu/vllm*"]
)
def test_counts_and_totals_equal_the_captures_own_statistics(corpus, case):
    (folder,) = corpus.glob(case)
    counts, totals = Counter(), Counter()
    for row in read_rows(next(folder.rglob("op_statistic*.csv"))):
        counts[row["OP Type"]] += int(row["Count"])
        totals[row["OP Type"]] += float(row["Total Time(us)"])
    analysis = analyze(folder)
    # The vendor's statistics count expert-parallel exchanges and HCCL's own kernels as computing.
    talking = {row.name: (row.count, row.total_us) for row in analysis.devices[0].collectives or ()}
    for name in counts.keys() & {"MoeDistributeDispatchV2", "MoeDistributeCombineV2", "batch_getAicpuKernel"}:
        assert talking[name] == (counts.pop(name), pytest.approx(totals.pop(name), abs=0.1))
    assert ops_of(analysis) == {name: (counts[name], pytest.approx(totals[name], abs=0.1)) for name in counts}
    assert analysis.devices[0].kernel_total_us == pytest.approx(totals.total(), abs=0.1)


@pytest.mark.parametrize(
    ("case", "name"),
    [(case, "kernel_details.csv") for case in [*RANKS, QWEN]]
    + [(case, "trace_view.json") for case in RANKS[::2]],
)
def test_a_breakdown_worked_out_from_one_file_agrees_with_the_step_trace(corpus, case, name):
    (own,) = read_rows(corpus / case / OUTPUT / "step_trace_time.csv")
    time = analyze(corpus / case / OUTPUT / name).devices[0].all_steps
    figures = (time.computing_us, time.exposed_us, time.overlapped_us, time.free_us)
    titles = ("Computing", "Communication(Not Overlapped)", "Overlapped", "Free")
    assert figures == pytest.approx([float(own[title]) for title in titles], abs=0.1)


def test_host_and_device_times_from_the_trace_equal_operator_details(corpus):
    traced = {row.name: row for row in analyze(corpus / LEVEL1).devices[0].operators}
    listed = analyze(corpus / LEVEL1 / OUTPUT / "operator_details.csv").devices[0].operators
    assert len(listed) == len(traced) == 133
    # The file counts a call within another of its own name twice.
    assert traced["HcclAllreduce"].device_total_us == pytest.approx(105991.878, abs=0.1)
    reentrant = {"HcclAllreduce"}
    for row in listed:
        figures = ["count", "self_us", "device_self_us"]
        figures += [] if row.name in reentrant else ["total_us", "device_total_us"]
        assert [getattr(traced[row.name], key) for key in figures] == pytest.approx(
            [getattr(row, key) for key in figures], abs=0.1
        ), row.name


def test_runtime_calls_from_the_trace_equal_api_statistic(corpus):
    traced = {row.name: (row.count, row.total_us) for row in analyze(corpus / LEVEL1).devices[0].api}
    rows = read_rows(corpus / LEVEL1 / OUTPUT / "api_statistic.csv")
    assert traced == {
        row["API Name"]: (int(row["Count"]), pytest.approx(float(row["Time(us)"]), abs=0.1)) for row in rows
    }


def test_a_database_export_gives_what_a_text_export_does(corpus):
    (device,), (text,) = (analyze(corpus / case).devices for case in (DATABASE, LEVEL1))
    assert (device.kernel_count, device.kernel_total_us) == (187, pytest.approx(8903.431))
    assert device.all_steps.computing_us == pytest.approx(8903.431)
    for table in ("ops", "by_shape", "operators", "modules", "collectives"):
        assert Counter((row.name, row.count) for row in getattr(device, table)) == Counter(
            (row.name, row.count) for row in getattr(text, table)
        )
    assert Counter(call.operator for call in device.largest_calls) == Counter(
        call.operator for call in text.largest_calls
    )
    path = next((corpus / DATABASE).rglob("ascend*.db"))
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
        (peak,) = db.execute("SELECT MAX(totalAllocated) FROM MEMORY_RECORD").fetchone()
    assert device.memory.peak_allocated_mb == peak / 2**20
    sizes = [{row.link: row.size_mb for row in side.traffic if row.link} for side in (device, text)]
    assert sizes[0] == pytest.approx(sizes[1])
    assert device.pipes_by_type[0].ratios == pytest.approx(text.pipes_by_type[0].ratios, abs=0.02)


def test_every_capture_in_the_corpus_loads(corpus):
    cases = [
        *corpus.glob("torch_npu/*"),
        *corpus.glob("kineto/*"),
        *corpus.glob("msprof/[do]*"),
        *corpus.glob(f"{ADDCMUL}/*"),
    ]
    incomplete = {case.name for case in cases if analyze(case).gaps}
    assert len(cases) >= 16
    assert incomplete == {
        "analysis-db-no-step",
        "qwen3-4rank-cann83",
        "trimmed-2023-2rank",
        "vllm-moe-op-statistic",
        "PROF_000001_20240418053240914_IEADEEADKRPDKLMC",
    }


def test_level0_is_keyed_by_name_and_a_rank_is_not_its_device(corpus):
    assert analyze(corpus / RANKS[0]).devices[0].op_key == "name"
    analysis = analyze((corpus / QWEN).parent)
    assert [(device.rank, device.device_id, device.kernel_count) for device in analysis.devices] == [
        (2, 4, 2564),
        (3, 5, None),
    ]
    assert "No capture of rank 0 to 1." in analysis.gaps


def test_the_old_timeline_agrees_with_its_overlap_analysis(corpus):
    folder = corpus / "msprof/old-timeline-2023"
    events = json.loads(next(folder.rglob("msprof_0_2_1.json")).read_text())
    first, second = analyze(folder, steps=[1]).devices
    assert (first.device_id, second.device_id) == (0, 1)
    own = [
        sum(event["dur"] for event in events if event["name"] == name)
        for name in ("Computing", "Communication(Not Overlapped)")
    ]
    assert [first.all_steps.computing_us, first.all_steps.exposed_us] == pytest.approx(own, abs=0.1)


def test_a_cuda_trace_counts_kernels_apart_from_copies(corpus):
    (path,) = corpus.glob("kineto/alexnet/*")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    spent = Counter()
    for entry in events:
        spent[entry.get("cat")] += entry.get("dur", 0)
    (device,) = analyze(path).devices
    assert (device.kind, device.kernel_count, device.kernel_total_us) == ("cuda", 79, spent["kernel"])
    assert sum(row.total_us for row in device.copies) == spent["gpu_memcpy"] + spent["gpu_memset"]
    on_device = spent["kernel"] + spent["gpu_memcpy"] + spent["gpu_memset"]
    assert sum(row.device_self_us for row in device.operators) == on_device


def test_a_plain_cpu_trace_lists_operators_by_self_time(tmp_path):
    events = [
        event("aten::linear", 0, 10),
        event("aten::addmm", 2, 7),
        event("aten::relu", 12, 4),
        event("aten::mul", 3, 2, tid=2),
    ]
    analysis = analyze(kineto(tmp_path / "any name.json", events).parent)
    assert (analysis.devices[0].kind, analysis.devices[0].kernel_count, analysis.gaps) == ("host", None, [])
    assert list(ops_of(analysis).items()) == [
        ("aten::addmm", (1, 7)),
        ("aten::relu", (1, 4)),
        ("aten::linear", (1, 3)),
        ("aten::mul", (1, 2)),
    ]


def test_a_step_can_be_picked(tmp_path):
    npu_capture(tmp_path, [("Add", 1)], [("Add", 2), ("Mul", 4)], [("Add", 8)])
    assert ops_of(analyze(tmp_path, steps=[2])) == {"Mul": (1, 4), "Add": (1, 2)}
    with pytest.raises(InputError, match=r"no step 9\. Its steps are 1, 2, 3"):
        analyze(tmp_path, steps=[9])


def test_several_captures_are_listed_until_one_is_chosen(corpus):
    with pytest.raises(InputError, match=r"(?s)3 capture.*--capture.*2  PROF_\w+GNBIA"):
        analyze(corpus / ADDCMUL)
    assert ops_of(analyze(corpus / ADDCMUL, capture="2")) == {"Addcmul": (1, 18.542)}
    assert ops_of(analyze(corpus / ADDCMUL, capture="20240418064419")) == {"Addcmul": (1, 34.23)}


def test_repeated_captures_of_many_ranks_are_chosen_together(tmp_path):
    for rank in (0, 1):
        for time in (1, 2):
            npu_capture(tmp_path / f"host_{rank}_{time}_ascend_pt", [("Add", 10 * time + rank)], rank=rank)
    assert [device.kernel_total_us for device in analyze(tmp_path, capture="2").devices] == [20, 21]
    assert [device.rank for device in analyze(tmp_path, capture="1", ranks=[1]).devices] == [1]


def test_slices_are_joined_and_a_second_export_is_not_added(tmp_path):
    titles = {"Name": "Op Name", "Type": "OP Type", "Duration(us)": "Task Duration(us)"}
    rows = [
        {new: row[old] for old, new in titles.items()}
        for row in kernel_rows([("Add", 1), ("Add", 2), ("Add", 4)])
    ]
    folder = tmp_path / "PROF_1" / "mindstudio_profiler_output"
    write_csv(folder / "op_summary_20240101000000.csv", rows)
    for number, row in enumerate(rows):
        write_csv(
            folder / f"op_summary_slice_{number}_2024020200000{number}.csv",
            [row | {"Device_id": number // 2}],
        )
    analysis = analyze(tmp_path)
    assert [(device.device_id, device.kernel_total_us) for device in analysis.devices] == [(0, 3), (1, 4)]
    assert "earlier export op_summary_20240101000000.csv" in analysis.notes[0]
    next(folder.glob("*slice_1*")).unlink()
    assert "Slice 1 is missing" in analyze(tmp_path).gaps[0]


def test_raw_data_alone_is_incomplete_and_never_zero(tmp_path):
    (tmp_path / "rank1" / "FRAMEWORK").mkdir(parents=True)
    (tmp_path / "rank1" / "profiler_info_1.json").write_text("{}")
    with pytest.raises(InputError, match=r"rank1: incomplete.*analyse"):
        analyze(tmp_path)
    npu_capture(tmp_path / "rank0", [("Add", 1)], rank=0)
    analysis = analyze(tmp_path)
    assert [device.rank for device in analysis.devices] == [0]
    assert "rank1: incomplete" in analysis.gaps[0]


def test_a_wrong_folder_says_what_was_looked_for(tmp_path):
    (tmp_path / "notes.json").write_text("[1]")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(InputError, match=r"no profile here.*kernel_details\.csv"):
        analyze(tmp_path)


def test_a_table_cut_between_rows_is_caught_by_the_other_files(corpus, tmp_path):
    shutil.copytree(corpus / LEVEL1, tmp_path / "p", copy_function=shutil.copyfile)
    table = tmp_path / "p" / OUTPUT / "kernel_details.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:50]))
    analysis = analyze(tmp_path)
    assert not analysis.devices[0].ops_whole
    assert "op_statistic counts 187" in analysis.gaps[0]
    table.unlink()
    analysis = analyze(tmp_path)
    assert (analysis.devices[0].kernel_count, len(analysis.gaps)) == (187, 1)


def test_a_damaged_database_is_named(corpus, tmp_path):
    path = tmp_path / "msprof_1.db"
    path.write_bytes((corpus / "msprof/db-hand-edited/msprof_0.db").read_bytes()[:9000])
    with pytest.raises(InputError, match=r"msprof_1\.db: cannot be read"):
        analyze(tmp_path)


def test_mstx_ranges_get_their_kernels_with_or_without_counters(corpus, tmp_path):
    path = shutil.copyfile(next((corpus / DATABASE).rglob("ascend*.db")), tmp_path / "msprof_1.db")
    with closing(sqlite3.connect(path)) as db, db:
        start, end = db.execute("SELECT MIN(startNs) - 1e8, MAX(endNs) + 1e3 FROM TASK").fetchone()
        db.execute("INSERT INTO STRING_IDS VALUES (900001, 'autofuse_a'), (900002, 'other')")
        db.execute("CREATE TABLE MSTX_EVENTS (startNs, endNs, eventType, message, globalTid)")
        rows = [(start, end, 900001), (start + 1e3, end, 900002), (end + 1e4, end + 2e4, 900001)]
        db.executemany("INSERT INTO MSTX_EVENTS VALUES (?, ?, 2, ?, 1)", rows)
    whole, empty = kernels_by_range(path, "autofuse")
    assert (whole.message, len(whole.kernels), empty.kernels) == ("autofuse_a", 187, [])
    assert sum(kernel.pmu_us == dict.fromkeys(PMU_TIMES) for kernel in whole.kernels) == 2
    assert 0 < whole.kernels[0].pmu_us["aiv_vec_time"] < whole.kernels[0].duration_us
    assert {row.name: row.kernel_us for row in analyze(path).devices[0].ranges}["other"] == pytest.approx(
        8903.431
    )


def test_a_kernel_table_beside_a_database_takes_its_launches_from_it(corpus, tmp_path):
    folder = tmp_path / "PROF_1" / "mindstudio_profiler_output"
    folder.mkdir(parents=True)
    path = shutil.copyfile(next((corpus / DATABASE).rglob("ascend*.db")), folder / "msprof_1.db")
    with closing(sqlite3.connect(path)) as db:
        (start,) = db.execute(
            "SELECT MIN(startNs) FROM TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId)"
        ).fetchone()
    row = {
        "Op Name": "first",
        "Task Start Time(us)": f"{start // 1000}.{start % 1000:03d}",
        "Task Duration(us)": 5,
    }
    write_csv(folder / "op_summary_1.csv", [row])
    (call,) = analyze(tmp_path).devices[0].largest_calls
    assert (call.name, call.operator) == ("first", "aten::_convolution")


@pytest.mark.parametrize(("origin", "unit"), [(10**12, 1), (10**15, 1000), (17 * 10**17, 1000)])
def test_old_summary_tables_give_device_steps_and_times_in_either_unit(tmp_path, origin, unit):
    folder = tmp_path / "PROF_1" / "device_3" / "summary"
    for step in (1, 2):
        rows = [
            {
                "Op Name": f"add{at}",
                "OP Type": "Add",
                "Task Type": "AI_CORE",
                "Task Start Time": origin + unit * (100 * step + 25 * at),
                "Task Duration(us)": 10 * step,
            }
            for at in range(3)
        ]
        write_csv(folder / f"op_summary_3_1_{step}.csv", rows)
    for path in (tmp_path, folder.parent, folder):
        (device,) = analyze(path).devices
        assert (device.device_id, device.kernel_count, device.kernel_total_us) == (3, 6, 90)
        times = [(time.step, time.computing_us, time.free_us) for time in device.step_times]
        assert times == [(1, 30, 30), (2, 60, 10)]
    assert ops_of(analyze(tmp_path, steps=[2])) == {"Add": (3, 60)}


def test_statistics_cut_between_rows_are_not_whole_and_their_sum_is_no_operator(corpus, tmp_path):
    rows, path = read_rows(corpus / LEVEL1 / OUTPUT / "op_statistic.csv"), tmp_path / "op_statistic.csv"
    cut = analyze(write_csv(path, rows[:7]))
    assert not cut.devices[0].ops_whole
    assert "add up to only 75.3%" in cut.gaps[0]
    summed = analyze(
        write_csv(path, [*rows, dict.fromkeys(rows[0], "") | {"Count": 187, "Total Time(us)": 8874}])
    )
    assert (summed.devices[0].kernel_count, summed.gaps) == (187, [])


def test_a_kernel_table_that_is_empty_or_too_long_is_held_against_the_statistics(tmp_path):
    npu_capture(tmp_path, [("Add", 2)] * 3)
    write_csv(tmp_path / OUTPUT / "op_statistic.csv", [{"OP Type": "Add", "Count": 2, "Total Time(us)": 4}])
    assert "op_statistic counts only 2" in analyze(tmp_path).notes[0]
    table = tmp_path / OUTPUT / "kernel_details.csv"
    table.write_text(table.read_text().partition("\n")[0])
    analysis = analyze(tmp_path)
    assert (ops_of(analysis), analysis.gaps) == ({"Add": (2, 4)}, ["kernel_details.csv has no rows."])


def test_a_second_kernel_table_is_neither_added_nor_passed_over(tmp_path):
    npu_capture(tmp_path / "run", [("Add", 1)])
    write_csv(tmp_path / "run" / OUTPUT / "kernel_details_2.csv", kernel_rows([("Add", 2)]))
    analysis = analyze(tmp_path / "run")
    assert ops_of(analysis) == {"Add": (1, 1)}
    assert "kernel_details_2.csv" in analysis.notes[0]
    for name, duration in (("kernel_details.csv", 1), ("kernel_details (1).csv", 2)):
        write_csv(tmp_path / "loose" / name, kernel_rows([("Add", duration)]))
    with pytest.raises(InputError, match="holds 2 capture"):
        analyze(tmp_path / "loose")
    assert ops_of(analyze(tmp_path / "loose", capture="(1)")) == {"Add": (1, 2)}
