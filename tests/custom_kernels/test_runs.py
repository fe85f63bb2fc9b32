"""Reports of the corpus, checked against its CSV files as the standard library reads them."""

import csv
import json
import re
import shutil
import statistics

import openpyxl
import pytest

from fusebench import jobs
from fusebench.custom_kernels.discovery import is_kernel_profile
from fusebench.custom_kernels.reading import read_launches
from fusebench.direct import analyze_kernel, compare_kernels
from fusebench.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*extension is not supported")

DEVICE_CASES = {
    "cube-2024": ["memory"],
    "mix-cann852-excerpt": ["latency"],
    "multi-kernel-2026": ["latency", "latency"],
    "vector-stall-columns-excerpt": ["memory"],
}


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def numbers(rows, column):
    return [float(row[column]) for row in rows if row[column] not in ("NA", "N/A")]


def sheet(run_dir, title):
    header, *rows = openpyxl.load_workbook(run_dir / "report.xlsx")[title].values
    return [dict(zip(header, row, strict=True)) for row in rows]


def charts(run_dir):
    html = (run_dir / "report.html").read_text().partition("</main>")[0]
    found = re.findall(
        r'class="chart" role="img" aria-label="([^"]*)"[^>]*><script[^>]*>(.*?)</script>', html
    )
    return {title: json.loads(figure)["data"] for title, figure in found}


def summary(run_dir):
    return jobs.outcome_of(run_dir).summary


def test_the_cases_below_are_all_that_the_corpus_has(corpus):
    assert sorted(path.name for path in (corpus / "msprof_op").iterdir()) == list(DEVICE_CASES)
    assert [path.name for path in (corpus / "msprof_op_sim").iterdir()] == ["vector-cann852-excerpt"]


def test_only_kernel_profiles_are_claimed(corpus):
    claimed = {case.parent.name for case in corpus.glob("*/*") if is_kernel_profile(case)}
    assert claimed == {"msprof_op", "msprof_op_sim"}


@pytest.mark.parametrize("case", DEVICE_CASES)
def test_every_figure_of_a_device_profile_equals_its_csv(corpus, case):
    run_dir = analyze_kernel(corpus / "msprof_op" / case, None)
    kernels = {kernel["name"]: kernel for kernel in summary(run_dir)["kernels"]}
    assert [kernel["bound"]["kind"] for kernel in kernels.values()] == DEVICE_CASES[case]
    stored = sheet(run_dir, "Blocks")
    for basic in (corpus / "msprof_op" / case).rglob("OpBasicInfo*.csv"):
        [info] = rows_of(basic)
        kernel = kernels.pop(info["Op Name"])
        assert kernel["duration_us"] == float(info["Task Duration(us)"])
        assert (kernel["kind"], kernel["block_dim"]) == (info["Op Type"], int(info["Block Dim"]))
        tables = {
            path.stem.split("_")[0]: rows_of(path) for path in basic.parent.glob("*.csv") if path != basic
        }
        check_pipes(kernel, tables["PipeUtilization"])
        check_figures(kernel, tables)
        cells = {
            (int(row["block_id"]), row["sub_block_id"], file, re.sub("^ai[cv]_", "", column.lower())): float(
                cell
            )
            for file, rows in tables.items()
            for row in rows
            for column, cell in row.items()
            if "block_id" not in column and cell not in ("", "NA", "N/A")
        }
        own = [row for row in stored if row["Kernel"] == kernel["name"]]
        assert {(r["Block"], r["Sub-block"], r["File"], r["Counter"]): r["Value"] for r in own} == cells
    assert not kernels


def check_pipes(kernel, rows):
    prefixes = {"cube": "aic", "vector": "aiv"}
    timed = [
        name for name in rows[0] if re.fullmatch(r"ai[cv]_[a-z0-9]+_time\(us\)", name) and numbers(rows, name)
    ]
    assert len(kernel["pipes"]) == len(timed)
    for pipe in kernel["pipes"]:
        prefix = prefixes[pipe["core_kind"]]
        busy, whole = numbers(rows, f"{prefix}_{pipe['pipe']}_time(us)"), numbers(rows, f"{prefix}_time(us)")
        assert (pipe["mean_us"], pipe["max_us"]) == pytest.approx((statistics.mean(busy), max(busy)))
        assert pipe["of_core_pct"] == pytest.approx(100 * sum(busy) / sum(whole))
        assert pipe["of_task_pct"] == pytest.approx(100 * statistics.mean(busy) / kernel["duration_us"])
    for balance in kernel["balance"]:
        times = numbers(rows, f"{prefixes[balance['core_kind']]}_time(us)")
        assert (balance["cores"], balance["min_us"], balance["max_us"]) == (
            len(times),
            min(times),
            max(times),
        )
        uneven = 100 * (1 - statistics.mean(times) / max(times))
        assert balance["imbalance_pct"] == (pytest.approx(uneven) if times[1:] else None)
    busiest = max(max(numbers(rows, name)) for name in timed)
    slowest = max(numbers(rows, "aic_time(us)") + numbers(rows, "aiv_time(us)"))
    assert kernel["bound"]["busy_pct"] == pytest.approx(100 * busiest / slowest)


def check_figures(kernel, tables):
    assert kernel["figures"]
    for figure in kernel["figures"]:
        names = (figure["name"], {"cube": "aic_", "vector": "aiv_"}[figure["core_kind"]] + figure["name"])
        values = next(
            numbers(rows, name) for rows in tables.values() for name in rows[0] if name.lower() in names
        )
        scale = 100 if figure["unit"] == "%" and "(%)" not in figure["name"] else 1
        expected = [scale * value for value in (statistics.mean(values), min(values), max(values))]
        assert [figure["mean"], figure["min"], figure["max"]] == pytest.approx(expected)
        assert figure["total"] in (None, sum(values))


def test_a_full_profile_has_every_topic_a_heat_map_and_a_roofline(corpus):
    [folder] = corpus.glob("msprof_op/multi-kernel-2026/*/*_0")
    run_dir = analyze_kernel(folder, None)
    [kernel] = summary(run_dir)["kernels"]
    assert {"Arithmetic", "Bandwidth", "L2 cache", "Conflicts"} <= {
        figure["topic"] for figure in kernel["figures"]
    }
    [line] = kernel["rooflines"]
    assert (line["operations"], line["bytes"]) == (1056, (0.375 + 0.125) * 1024)
    assert line["achieved_gops"] == pytest.approx(1056 / 4.36e3)
    assert line["compute_roof_gops"] == pytest.approx(1056 / 0.120556e3, rel=1e-4)
    # Its loads, at 0.094126 GiB/s, take 0.042785% of their path's peak, and are three quarters of the bytes.
    assert line["memory_roof_gb_s"] == pytest.approx(0.094126 * 2**30 / 1e9 / 0.00042785 / 0.75, rel=1e-4)
    [heat] = charts(run_dir)["Memory bandwidth at each level, by block"]
    assert (heat["y"][0], heat["z"][0]) == ("main_mem_read_bw", [1.411895])
    assert charts(run_dir)["Roofline"][0]["x"] == [1056 / 512]


def test_the_simulator_s_hot_spots_and_timeline_equal_its_files(corpus):
    [folder] = corpus.glob("msprof_op_sim/*/*/simulator")
    run_dir = analyze_kernel(folder.parents[1], None)
    for title, pattern, keys in (
        ("Instructions", "*/*instr_exe.csv", ("Instruction", "instr", "Calls")),
        ("Source lines", "*/*code_exe.csv", ("Source line", "code", "Instructions")),
    ):
        rows = sorted(rows_of(next(folder.glob(pattern))), key=lambda row: -int(row["cycles"]))
        expected = [
            (r[keys[1]], int(r["call_count"]), int(r["cycles"]), float(r["running_time(us)"])) for r in rows
        ]
        assert [
            (r[keys[0]], r[keys[2]], r["Cycles"], r["Time (us)"]) for r in sheet(run_dir, title)
        ] == expected
    assert sheet(run_dir, "Instructions")[0]["Address"] == hex(282137732)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    drawn = [
        pair
        for lane in charts(run_dir)["Pipeline timeline"]
        for pair in zip(lane["base"], lane["x"], strict=True)
    ]
    assert sorted(drawn) == sorted((event["ts"], event["dur"]) for event in events)
    [kernel] = summary(run_dir)["kernels"]
    assert kernel["duration_us"] is None and "6 of at least 267" in kernel["warnings"][0]


def write_simulation(folder, adds=2):
    events = []
    for core, late in (("core0.veccore0", 0), ("core1.veccore0", 2)):
        (folder / "simulator" / core).mkdir(parents=True)
        table = f"instr,addr,pipe,call_count,cycles,running_time(us)\nVADD,16,VECTOR,{adds},{adds}00,1.0\n"
        (folder / "simulator" / core / f"{core}_instr_exe_20260101.csv").write_text(table)
        lane = {"pid": core, "tid": "VECTOR"}
        events += [{**lane, "ph": "X", "name": "VADD", "ts": 2 + at, "dur": 7 + late} for at in range(adds)]
        events += [{**lane, "ph": phase, "name": "WAIT_FLAG", "ts": ts} for phase, ts in (("E", 2), ("B", 1))]
    (folder / "simulator" / "trace.json").write_text(json.dumps({"traceEvents": events}))
    (folder / "simulator" / "visualize_data.bin").touch()
    return folder


def test_a_whole_simulation_gives_time_busy_pipes_without_overlap_or_waits_and_the_insight_file(tmp_path):
    [kernel] = summary(analyze_kernel(write_simulation(tmp_path / "add" / "0").parent, None))["kernels"]
    assert (kernel["name"], kernel["duration_us"], kernel["bound"]["kind"]) == ("add", 11, "compute")
    assert [(pipe["mean_us"], pipe["max_us"]) for pipe in kernel["pipes"]] == [(9, 10)]
    assert (kernel["instructions"][0]["calls"], kernel["instructions"][0]["cycles"]) == (4, 400)
    assert kernel["insight_file"].endswith("simulator/visualize_data.bin")


@pytest.mark.parametrize("address", ["282137732", "282137732.0", "282,137,732", "282 137 732", "0x10d11484"])
def test_an_address_reads_the_same_however_a_spreadsheet_wrote_it(tmp_path, address):
    table = f'instr,addr,pipe,call_count,cycles\nBAR,"{address}",ALL,1,2\n'
    (tmp_path / "core0.veccore0_instr_exe.csv").write_text(table)
    assert read_launches(tmp_path)[0].instructions[0].address == "0x10d11484"


def test_a_trace_that_is_cut_short_costs_only_the_timeline(tmp_path):
    (write_simulation(tmp_path) / "simulator" / "trace.json").write_text('{"traceEvents": [{"ph"')
    [kernel] = summary(analyze_kernel(tmp_path, None))["kernels"]
    assert kernel["instructions"] and kernel["duration_us"] is None and "cut short" in kernel["warnings"][-1]


def write_launch(folder, name="add", duration=10.0, times=(8.0, 9.0), mhz=1800):
    folder.mkdir(parents=True)
    (folder / "OpBasicInfo.csv").write_text(
        "Op Name,Op Type,Task Duration(us),Block Dim,Mix Block Dim,Current Freq,Rated Freq,\n"
        f"{name},vector,{duration},{len(times)},NA,{mhz},1800,\n"
    )
    rows = "".join(f"{block},vector0,{time},{time * 0.9},\n" for block, time in enumerate(times))
    (folder / "PipeUtilization.csv").write_text(
        f"block_id,sub_block_id,aiv_time(us),aiv_vec_time(us),\n{rows}"
    )
    return folder


def test_two_versions_are_compared_by_their_median_launch_across_a_change_of_hash(tmp_path):
    for launch, duration in enumerate((10, 50, 12)):
        write_launch(tmp_path / "old" / "add" / str(launch), f"Add_{'a' * 32}_1", duration)
    write_launch(tmp_path / "old" / "cast" / "0", "Cast")
    write_launch(tmp_path / "new" / "add" / "0", f"Add_{'b' * 32}_1", 9, (6.0, 6.0), mhz=800)
    run_dir = compare_kernels(tmp_path / "old", tmp_path / "new", None)
    add, cast = summary(run_dir)["pairs"]
    assert (add["baseline_us"], add["variant_us"], add["delta_us"], add["improvement_pct"]) == (12, 9, -3, 25)
    assert "clock (MHz) differs: 1800 against 800" in " ".join(add["warnings"])
    assert (cast["baseline_name"], cast["variant_us"], cast["delta_us"]) == ("Cast", None, None)
    assert sheet(run_dir, "Differences")[0]["Variant less baseline"] == pytest.approx(0.9 * (6 - 8.5))


def test_simulations_are_compared_with_each_other_and_never_with_a_device(tmp_path):
    old, new = write_simulation(tmp_path / "old", adds=3), write_simulation(tmp_path / "new")
    changes = {
        row["What"]: row["Variant less baseline"]
        for row in sheet(compare_kernels(old, new, None), "Differences")
    }
    assert changes["VECTOR VADD"] == -200
    with pytest.raises(InputError, match="cannot be compared"):
        compare_kernels(old, write_launch(tmp_path / "device"), None)


def test_impossible_counters_are_left_out(tmp_path):
    [kernel] = summary(analyze_kernel(write_launch(tmp_path / "k", times=(8.0, 1.15e8)), None))["kernels"]
    assert kernel["balance"][0]["max_us"] == 8 and "impossible" in kernel["warnings"][0]


def test_hit_rates_are_weighted_and_totals_need_every_core(tmp_path):
    header = (
        "block_id,sub_block_id,aiv_write_cache_hit,aiv_write_cache_miss_allocate,aiv_write_hit_rate(%),\n"
    )
    found = []
    for name, rows in (
        ("whole", "0,vector0,90,0,100,\n1,vector0,0,10,0,\n"),
        ("part", "0,vector0,90,0,100,\n"),
    ):
        (write_launch(tmp_path / name) / "L2Cache.csv").write_text(header + rows)
        [kernel] = summary(analyze_kernel(tmp_path / name, None))["kernels"]
        found.append((kernel["figures"][0]["total"], kernel["figures"][2]["mean"]))
    assert found == [(90, 90), (None, 100)]


def test_files_saved_again_by_a_spreadsheet_give_the_same_figures(tmp_path):
    clean, saved = write_launch(tmp_path / "clean"), write_launch(tmp_path / "saved")
    for path in saved.iterdir():
        text = path.read_text().replace(",\n", "\r\n").replace(",", ";").replace(".", ",")
        text = text.replace("aiv_vec_time(us)", "AIV Vec Time（us）")
        path.write_bytes(f"算子性能\r\n\r\n{text}".encode("gbk"))
    assert summary(analyze_kernel(saved, None))["kernels"] == summary(analyze_kernel(clean, None))["kernels"]


@pytest.mark.parametrize(
    ("added", "message"),
    [("2,vector0,8", "line 4"), ("1,vector0,8,7,", "twice"), ("2,vector0,slow,7,", "not a number")],
)
def test_a_damaged_table_is_refused_and_leaves_no_run(tmp_path, home, added, message):
    with (write_launch(tmp_path / "k") / "PipeUtilization.csv").open("a") as file:
        file.write(added)
    with pytest.raises(InputError, match=message):
        analyze_kernel(tmp_path / "k", None)
    assert not (home / "runs").exists()


def test_a_folder_without_results_is_incomplete(tmp_path):
    (tmp_path / "OPPROF_1_A" / "dump").mkdir(parents=True)
    assert is_kernel_profile(tmp_path)
    with pytest.raises(InputError, match="incomplete"):
        analyze_kernel(tmp_path, None)


def test_reports_are_rebuilt_without_the_profile_and_a_name_stays_text(tmp_path):
    run_dir = analyze_kernel(write_launch(tmp_path / "k", name="=../<b>x"), None)
    page = (run_dir / "report.html").read_text()
    shutil.rmtree(tmp_path / "k")
    (run_dir / "report.html").unlink()
    jobs.write_reports(run_dir)
    assert (run_dir / "report.html").read_text() == page and "<b>x" not in page
    assert sheet(run_dir, "Kernels")[0]["Kernel"] == "=../<b>x"
