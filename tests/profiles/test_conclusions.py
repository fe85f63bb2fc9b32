"""A conclusion is one that the capture supports, or it is withheld."""

import copy
import gzip
import json
import random
import re
import shutil

import pytest

from fusebench.profiles.analysis import analyze
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.json_summary import analysis_summary, comparison_summary
from fusebench.profiles.sides import ProfileSide, read_side
from fusebench.reports import analyze as analyze_report
from fusebench.reports import compare as compare_report
from tests.profiles.captures import OUTPUT, compared, event, kineto, launch, npu_capture

GPU = {"deviceProperties": [{"id": 0, "name": "GPU"}]}
LEVEL1, LEVEL2 = "torch_npu/text-level1-2rank", "torch_npu/text-level2-2rank"


def mark(name, ts, dur):
    return event(name if isinstance(name, str) else f"ProfilerStep#{name}", ts, dur, "user_annotation")


def synchronise(start, end):
    return event("cudaDeviceSynchronize", start, end - start, "cuda_runtime")


def headline(comparison):
    return compare_report.document(comparison, brief=True).sections[0].blocks[0]


def rules(device):
    return [advice.rule for advice in device.advice]


def blocks(document):
    return [block for section in document.sections for block in section.blocks]


def test_a_host_that_runs_ahead_does_not_turn_the_sign(cases):
    found = compared(*(cases / f"conclusions/host-ahead-sign/{side}.json" for side in ("before", "after")))
    assert comparison_summary(found)["step_wall_us"] == {"baseline": 3006, "variant": 1006}
    assert "66.5% less" in headline(found).text
    assert (found.waterfall[0][1], found.waterfall[-1][1]) == (3006, 1006)


def test_a_queue_that_fills_in_the_first_step_does_not_shorten_the_mean(tmp_path):
    events = [mark(0, 1000, 50), *(mark(step, 50 + 1000 * step, 1000) for step in (1, 2, 3))]
    for step, ts in enumerate((1010, 1060, 2060, 3060)):
        events += launch("k", ts, 1020 + 1000 * step, 1000)
    assert analyze(kineto(tmp_path / "t.json", events)).step_wall_us == 1005


def test_a_gpus_trace_without_device_records_gives_no_sign_or_bottleneck(cases):
    paths = [cases / f"conclusions/no-device-records/{side}.json" for side in ("bf16", "fp8")]
    found = compared(*paths)
    summary = comparison_summary(found)
    assert (summary["complete"], summary["overall"], found.waterfall) == (False, [], [])
    assert summary["step_wall_us"] == {"baseline": None, "variant": None}
    assert headline(found).heading == "These captures do not show which is faster"
    summary = analysis_summary(analyze(paths[0]))
    (device,) = summary["devices"]
    assert (summary["step_wall_us"], device["bottleneck"], device["advice"]) == (None, None, [])


@pytest.mark.parametrize(
    ("operator", "head", "kind"),
    [
        ("aten::mm", GPU, "cuda"),
        ("aten::cudnn_convolution", {}, "cuda"),
        ("aclnnMatmul", {}, "npu"),
        ("aten::mkldnn_convolution", GPU, "host"),
        ("aten::mm", {"deviceProperties": []}, "host"),
    ],
)
def test_a_trace_of_only_the_host_is_whole_if_the_work_ran_there(tmp_path, operator, head, kind):
    analysis = analyze(kineto(tmp_path / "t.json", [mark(1, 10, 100), event(operator, 20, 50)], **head))
    assert (analysis.devices[0].kind, bool(analysis.gaps)) == (kind, kind != "host")


def test_a_device_whose_events_are_not_read_gives_no_step_time(tmp_path):
    events = [mark(1, 10, 100), event("aten::mm", 20, 50), event("mm", 30, 900, "mtia_ccp_events")]
    analysis = analyze(kineto(tmp_path / "t.json", events))
    assert (analysis.step_wall_us, analysis.devices[0].bottleneck) == (None, None)


def test_marks_that_each_end_in_a_synchronisation_need_no_device_records(tmp_path):
    events = [mark(1, 100, 100), launch("k", 110, 0, 0)[0], synchronise(120, 199)]
    assert analyze(kineto(tmp_path / "t.json", events)).step_wall_us == 100


def test_ranks_that_began_apart_name_no_slow_or_late_rank(cases):
    analysis = analyze(cases / "conclusions/slow-rank-skewed-marks")
    assert analysis.slow_rank is None
    assert {call.late for call in analysis.long_collectives} == {None}
    first = analysis.devices[1]
    assert (first.step_wall_us, first.bottleneck, rules(first)) == (None, None, [])
    assert analysis.step_wall_us == pytest.approx(12_509, rel=0.05)


def test_ranks_that_were_only_recorded_for_longer_are_not_slow(corpus):
    assert analyze(corpus / "torch_npu/analysis-db-no-step").slow_rank is None


def ranks_in_step(folder, work_us, starts_us, steps=4):
    """Each rank computes for its time, and then all meet."""
    now = [1000 + start for start in starts_us]
    events = [[] for _ in now]
    for step in range(steps):
        end = max(start + work for start, work in zip(now, work_us, strict=True)) + 100
        for own, start, work in zip(events, now, work_us, strict=True):
            own += [mark(step, start, end - start), *launch("gemm", start + 1, start + 5, work - 5)]
            own += [*launch("ncclKernel_AllReduce", start + 3, start + work, end - start - work)]
        now = [end] * len(now)
    for rank, own in enumerate(events):
        kineto(folder / f"{rank}.json", own, distributedInfo={"rank": rank, "world_size": len(now)})
    return folder


@pytest.mark.parametrize("slow_us", [1000, 1300])
def test_however_ranks_begin_the_later_steps_name_the_same_slow_rank(tmp_path, slow_us):
    chance = random.Random(slow_us)
    for _ in range(3):
        starts = [chance.choice([0, 400, 9000]) for _ in range(3)]
        analysis = analyze(ranks_in_step(tmp_path, [1000, slow_us, 1000], starts))
        slow = {1} if slow_us > 1000 else set()
        assert ({analysis.slow_rank.rank} if analysis.slow_rank else set()) == slow
        assert {call.late_rank for call in analysis.long_collectives} - {None} == slow
        assert analysis.step_wall_us == pytest.approx(slow_us + 100, rel=0.02)


def test_a_damaged_duration_drives_no_figure(cases):
    analysis = analyze(cases / "conclusions/overrun-duration")
    (device,) = analysis.devices
    assert (device.step_wall_us, {time.computing_us for time in device.step_times}) == (1000, {960})
    assert device.kernel_total_us == pytest.approx(6 * 960, abs=2)
    assert analysis.gaps and not any("ran ahead" in note for note in analysis.notes)


def test_a_last_kernel_that_outlasts_a_synchronisation_is_damaged(tmp_path):
    events = []
    for step, ts in enumerate((1000, 2000, 3000)):
        events += [mark(step, ts, 1000), *launch("k", ts + 5, ts + 10, 90_000 if step == 2 else 900)]
        events.append(synchronise(ts + 20, ts + 915))
    analysis = analyze(kineto(tmp_path / "t.json", events))
    assert (analysis.step_wall_us, analysis.devices[0].steps) == (1000, [0, 1])


@pytest.mark.parametrize("recorded", [True, False])
def test_a_backlog_is_not_idle_time(cases, tmp_path, recorded):
    trace = json.loads((cases / "conclusions/backlog-as-idle/trace.json").read_text())
    (device,) = analyze(kineto(tmp_path / "t.json", trace["traceEvents"][0 if recorded else 4 :])).devices
    assert (device.bottleneck.kind, device.step_wall_us) == ("compute", 1000)
    assert "dispatch" not in rules(device)


def test_a_servers_marks_are_steps(cases):
    found = compared(*(cases / f"conclusions/serving-step-marks/{side}.json" for side in ("before", "after")))
    summary = comparison_summary(found)
    assert (summary["baseline_steps"], summary["variant_steps"]) == (4, 8)
    assert summary["step_wall_us"] == {"baseline": 1000, "variant": 800}
    assert (headline(found).heading, "20.0% less" in headline(found).text) == ("Step time: decode", True)


def server(path, *steps):
    """A step is its mark, its time, and the pause after it. Its last kernel is launched after the mark."""
    events, now = [], 1000
    for name, step_us, pause_us in steps:
        events += [mark(name, now, 50), *launch("gemm", now + 5, now + 10, step_us - 40)]
        events += [
            *launch("sample", now + 60, now + step_us - 30, 20),
            synchronise(now + 70, now + step_us - 5),
        ]
        now += step_us + pause_us
    return kineto(path, events)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ("step[EXTEND bs=1 toks=512]", "step[DECODE bs=8]"),
        ("step[EXTEND bs=1 toks=512 c_sk=512]", "step[DECODE bs=8 g_sq=8 g_sk=900]"),
        ("execute_context_1(512)_generation_0(0)", "execute_context_0(0)_generation_8(8)"),
        (
            "execute_9_context_1(sq9sk9)_generation_0(sq0sk0)",
            "execute_8_context_0(sq0sk0)_generation_8(sq8sk90)",
        ),
        ("execute_new_1_cached_0", "execute_new_0_cached_8"),
    ],
)
def test_prefill_and_decode_are_timed_apart_and_without_waits_for_requests(tmp_path, prefill, decode):
    before = server(tmp_path / "a.json", (prefill, 9000, 0), *[(decode, 1000, 0)] * 6)
    request = (prefill, 9900, 0), (decode, 800, 0), (decode, 800, 500_000)
    found = compared(before, server(tmp_path / "b.json", *request * 2))
    phases = {
        row["phase"]: (row["baseline_us"], row["variant_us"])
        for row in comparison_summary(found)["step_spread"]["phases"]
    }
    assert phases == {"decode": (1000, 800), "prefill": (9000, 9900)}
    assert {row.name: row.delta for row in found.tables["ops"]} == {"gemm": -200, "sample": 0}
    assert found.variant.devices[0].bottleneck.kind == "compute"
    assert "Steps by phase" in [table.title for table in compare_report.sheets(found)]
    assert analyze(before, steps=[0]).step_wall_us == 9000


def test_a_servers_marks_replace_the_step_numbers_of_an_npus_tables(cases, tmp_path):
    source = cases / "profiles/empty-step-divides/npu_full_ascend_pt"
    trace = (
        shutil.copytree(source, tmp_path / "p", copy_function=shutil.copyfile) / OUTPUT / "trace_view.json"
    )
    text = trace.read_text().replace('ProfilerStep#1"', 'step[EXTEND bs=1 toks=9]"')
    trace.write_text(re.sub(r"ProfilerStep#\d+", "step[DECODE bs=4]", text))
    decode, prefill = analyze(tmp_path / "p").devices[0].phases
    assert (prefill.steps, len(decode.steps), decode.wall_us, decode.computing_us) == ([0], 9, 1000, 900)


def test_prefill_is_never_compared_with_decode(tmp_path):
    sides = [
        server(tmp_path / f"{mode}.json", *[(f"step[{mode} bs=1]", 900, 0)] * 3)
        for mode in ("EXTEND", "DECODE")
    ]
    found = compared(*sides)
    assert (found.walls, found.waterfall, "overall" in found.tables) == ((None, None), [], False)
    assert "steps are prefill" in headline(found).text


def test_unmarked_captures_of_unequal_work_get_no_sign(cases):
    found = compared(*(cases / f"profiles/scalar-bound-no-advice/{side}.csv" for side in ("before", "after")))
    assert (comparison_summary(found)["overall"], found.waterfall) == ([], [])
    assert "mark no steps" in headline(found).text


def test_a_replacement_around_a_call_that_stays_is_one_replacement(cases):
    folder = cases / "conclusions/replacement-misaligned"
    (found,) = compared(folder / "manual", folder / "fused").replacements
    assert (len(found.before), found.after, found.times) == (8, ["RmsNorm"], 6)
    (found,) = compared(folder / "fused", folder / "manual").replacements
    assert (found.before, len(found.after), found.times) == (["RmsNorm"], 8, 6)


@pytest.mark.parametrize("between", [[], [("MatMul", 9)]])
@pytest.mark.parametrize("passes", [1, 2, 5])
def test_such_a_replacement_is_the_same_in_a_loop_of_any_length(tmp_path, between, passes):
    before = [("Pows", 5), ("Mean", 9), ("Adds", 1), ("Mul", 4), *between] * passes
    after = [("Adds", 1), ("RmsNorm", 7), *between] * passes
    (found,) = compared(npu_capture(tmp_path / "a", before), npu_capture(tmp_path / "b", after)).replacements
    assert (found.before, found.after, found.times) == (["Pows", "Mean", "Mul"], ["RmsNorm"], passes)


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def of_kind(events, *categories):
    found = [item for item in events if item.get("ph") == "X" and item.get("cat", "").lower() in categories]
    return sorted(found, key=lambda item: item["ts"])


def marks_in(events):
    hosts = of_kind(events, "user_annotation", "cpu_op", "operator")
    return [item for item in hosts if item["name"].startswith("ProfilerStep#")]


def drop_records(events, chance):
    """The device's records are lost from a point on, up to a point, in between, or altogether."""
    kernels = of_kind(events, "kernel")
    first, last = sorted(chance.randrange(len(kernels)) for _ in range(2))
    lost = chance.choice([kernels[first:], kernels[:last], kernels[first:last], kernels, kernels[::3]])
    gone = set(map(id, lost))
    return [item for item in events if id(item) not in gone]


def add_backlog(events, chance):
    """The first step waits for earlier work, which the profiler may or may not have recorded."""
    first, kernel = marks_in(events)[0], of_kind(events, "kernel")[0]
    backlog_us = round(first["dur"] * chance.uniform(0.5, 4))
    first["ts"] -= backlog_us
    first["dur"] += backlog_us
    old = kernel | {"ts": first["ts"], "dur": backlog_us, "args": kernel["args"] | {"correlation": 10**9}}
    return [*events, old]


def stretch_a_kernel(events, chance):
    kernels = of_kind(events, "kernel")
    chance.choice(kernels[:-5])["dur"] = 50 * marks_in(events)[0]["dur"]
    return events


@pytest.mark.parametrize("harm", [drop_records, add_backlog, stretch_a_kernel])
@pytest.mark.parametrize("name", ["step-omits-data-wait/workers0.json.gz", "empty-step-divides/clean.json"])
def test_a_harmed_capture_keeps_its_conclusion_or_withholds_it(cases, tmp_path, name, harm):
    path = cases / "profiles" / name
    events, (true,) = load(path)["traceEvents"], analyze(path).devices
    for seed in range(4):
        harmed = harm([dict(item) for item in events], random.Random(seed))
        (tmp_path / "t.json").write_text(json.dumps({"traceEvents": harmed}))
        (device,) = analyze(tmp_path / "t.json").devices
        assert device.bottleneck is None or device.bottleneck.kind == true.bottleneck.kind, seed
        # Fewer steps may be left, so the mean is that of some of the true ones.
        assert device.step_wall_us is None or (
            0.98 * min(true.walls_us) <= device.step_wall_us <= 1.02 * max(true.walls_us)
        ), seed


def test_shifting_real_ranks_starts_and_clocks_names_no_other_rank(cases, tmp_path):
    traces = [load(path) for path in sorted(cases.glob("conclusions/slow-rank-skewed-marks/*.json"))]
    for seed in range(3):
        chance = random.Random(seed)
        for rank, trace in enumerate(copy.deepcopy(traces)):
            (first,), earlier_us, clock_us = marks_in(trace["traceEvents"]), *chance.sample(range(9000), 2)
            first |= {"ts": first["ts"] - earlier_us, "dur": first["dur"] + earlier_us}
            for item in trace["traceEvents"]:
                item["ts"] += clock_us
            (tmp_path / f"{rank}.json").write_text(json.dumps(trace))
        slow = analyze(tmp_path).slow_rank
        assert slow is None or slow.rank == 7


def test_the_figures_of_a_real_pair_of_ranks_agree(corpus):
    analysis = analyze(corpus / LEVEL1)
    device, drawn = analysis.devices[0], blocks(analyze_report.document(analysis))
    assert {call.late for call in analysis.long_collectives} == {None}
    assert "at least 8 ranks, but only 2 were captured" in analysis.notes[0]
    summary = next(block for block in drawn if getattr(block, "title", "") == "Summary")
    assert round(summary.rows[0][[column.title for column in summary.columns].index("Idle (us)")]) == 45_149
    assert "idle for 45,149 us" in device.advice[rules(device).index("dispatch")].evidence
    lane = next(lane for lane in device.timeline if lane.name == "Collectives")
    assert lane.starts_us[lane.durations_us.index(max(lane.durations_us))] == device.largest_calls[0].start_us


def test_a_rank_without_counters_gets_no_other_bottleneck_than_its_peer(corpus):
    counted, uncounted = analyze(corpus / "torch_npu/qwen3-4rank-cann83").devices
    assert (counted.bottleneck.kind, uncounted.bottleneck) == ("memory", None)


def test_a_comparison_lists_the_calls_of_all_ranks_and_the_variants_advice(corpus):
    sides = ProfileSide("baseline", corpus / LEVEL1), ProfileSide("variant", corpus / LEVEL2, advise=True)
    drawn = blocks(compare_report.document(compare_analyses(*(read_side(side, None) for side in sides))))
    calls = next(block for block in drawn if getattr(block, "title", "") == "Largest calls")
    assert len({row[0] for row in calls.rows}) == 4
    assert any(getattr(block, "is_advice", False) and "TransData" in block.text for block in drawn)
