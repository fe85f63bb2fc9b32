"""A step is what the user's clock shows, and its parts add up."""

import gzip
import json
import random

import pytest

from fusebench.profiles.analysis import analyze
from fusebench.profiles.json_summary import analysis_summary, comparison_summary
from fusebench.reports import compare
from tests.profiles.captures import compared, event, kineto, launch, npu_capture, real_captures
from tests.profiles.test_advice_on_captures import random_npu_table, random_trace


def mark(step, ts, dur):
    return event(f"ProfilerStep#{step}", ts, dur, "user_annotation")


def test_waiting_for_data_is_part_of_the_step(cases):
    found = compared(*(cases / f"profiles/step-omits-data-wait/workers{n}.json.gz" for n in (0, 4)))
    # The marks alone are 174,829 and 139,692 us long. Between two of them lie some 60 us more.
    walls = comparison_summary(found)["step_wall_us"]
    assert walls == pytest.approx({"baseline": 174_829, "variant": 139_692}, abs=60)
    assert "20.1% less" in compare.document(found).sections[0].blocks[0].text
    (slow,) = found.baseline.devices
    assert slow.bottleneck.kind == "host"
    assert 0.39 < slow.all_steps.idle_us / slow.all_steps.whole_us < 0.45
    (_, start), *parts, (_, end) = found.waterfall
    assert start + sum(us for _, us in parts) == pytest.approx(end) == walls["variant"]
    assert any("so they overlap. One capture a side is not a verdict" in note for note in found.notes)


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [
        ("clean.json", "lost_first_step.json", ()),
        ("npu_full_ascend_pt", "npu_lost_head_ascend_pt", ()),
        ("mi250.json.gz", "mi250.json.gz", (1,)),
    ],
)
def test_a_step_without_device_records_divides_nothing(cases, before, after, steps):
    folder = cases / "profiles/empty-step-divides"
    found = compared(folder / before, folder / after, baseline_steps=steps)
    assert found.walls[0].mean_us == found.walls[1].mean_us
    assert {row.delta for name in ("overall", "ops") for row in found.tables.get(name, ())} == {0}
    assert any("No device record in step" in note for note in found.notes)


def test_time_that_steps_share_counts_once(cases):
    (device,) = analyze(cases / "profiles/overlapping-steps").devices
    assert device.step_wall_us == pytest.approx(215_000, rel=0.002)
    assert device.all_steps.free_us == pytest.approx(830_862, abs=50)
    assert device.all_steps.total_us <= 1_227_177


def test_graph_launches_without_kernels_leave_the_free_time_unknown(cases):
    found = analysis_summary(analyze(cases / "profiles/graph-replays-unrecorded"))
    assert not found["complete"] and "8 of 10 graph launches have no kernels" in found["notes"][0]
    assert (found["devices"][0]["step_times"], found["devices"][0]["bottleneck"]) == ([], None)


def test_a_missing_rank_makes_an_analysis_and_a_comparison_incomplete(cases):
    folder = cases / "profiles/missing-rank-complete"
    assert analyze(folder).gaps == ["No capture of rank 2."]
    assert not comparison_summary(compared(folder, folder))["complete"]
    assert analyze(folder, ranks=[0, 3]).gaps == []


def test_a_longer_loop_of_a_quicker_kernel_is_no_replacement(cases):
    folder = cases / "profiles/scalar-bound-no-advice"
    found = comparison_summary(compared(folder / "before.csv", folder / "after.csv"))
    (op,) = found["ops"]
    assert found["replacements"] == []
    assert (round(op["baseline_per_call_us"]), round(op["variant_per_call_us"], 1)) == (80_350, 3.8)


def test_work_belongs_to_the_step_that_launched_it(tmp_path):
    events = [mark(1, 1000, 100), mark(2, 1100, 400), *launch("a", 1010, 1020, 50)]
    events += [*launch("late", 1090, 1200, 30), *launch("a", 1110, 1230, 50)]
    (device,) = analyze(kineto(tmp_path / "t.json", events)).devices
    assert [(time.wall_us, time.computing_us) for time in device.step_times] == [(100, 80), (400, 50)]


def test_work_that_was_launched_before_the_capture_belongs_to_no_step(tmp_path):
    backlog = [
        event("old", 1000 + 40 * at, 40, "kernel", tid=7, correlation=at + 1, device=0) for at in range(5)
    ]
    events = [
        mark(1, 1000, 500),
        mark(2, 1500, 500),
        *launch("a", 1010, 1300, 90),
        *launch("a", 1510, 1520, 90),
    ]
    analysis = analyze(kineto(tmp_path / "t.json", backlog + events))
    assert [(time.step, time.computing_us) for time in analysis.devices[0].step_times] == [(2, 90)]
    assert analysis.devices[0].kernel_total_us == 380
    assert "belongs to no step: 5 device tasks, 200.0 us in all" in analysis.notes[0]


def test_of_many_ranks_the_headline_is_the_slowests(tmp_path):
    for rank, us in enumerate((99, 299)):
        npu_capture(tmp_path / f"{rank}_ascend_pt", *[[("Add", us)]] * 4, rank=rank)
    assert analyze(tmp_path).step_wall_us == compared(tmp_path, tmp_path).walls[0].mean_us == 300


def assert_parts_add_up(device):
    for time in device.step_times:
        assert min(time.computing_us, time.exposed_us, time.free_us) >= -1e-6
        assert time.computing_us + time.exposed_us + time.free_us == pytest.approx(time.total_us)
        assert time.computing_us + time.exposed_us + time.idle_us == pytest.approx(time.whole_us)
    for row in device.traffic:
        if not row.link and row.idle_us is not None:
            assert row.idle_us >= -1e-6
            assert row.wait_us + row.transit_us + row.idle_us == pytest.approx(row.total_us)
    if path := device.critical_path:
        assert sum(path.parts_us.values()) == pytest.approx(path.length_us, abs=0.01)
        assert path.parts_us["kernel"] <= (device.kernel_total_us or 0) + 0.01
        ends = [link.start_us + link.duration_us for link in path.chain]
        assert all(end <= link.start_us + 0.01 for end, link in zip(ends, path.chain[1:], strict=False))


def test_on_every_real_capture_a_steps_parts_sum_to_it(corpus, cases):
    devices = real_captures(corpus, cases)
    assert sum(len(device.step_times) for device in devices) > 100
    for device in devices:
        assert_parts_add_up(device)


@pytest.mark.parametrize("generate", [random_npu_table, random_trace])
def test_on_generated_captures_a_steps_parts_sum_to_it(tmp_path, generate):
    for seed in range(10):
        (device,) = analyze(generate(random.Random(seed), tmp_path)).devices
        assert device.step_times
        assert_parts_add_up(device)


def with_empty_step(source, target):
    """One more mark, ahead of all that the trace has."""
    with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
        trace = json.load(file)
    events = trace["traceEvents"]
    marks = [
        event for event in events if str(event.get("name")).startswith("ProfilerStep#") and event["ph"] == "X"
    ]
    first = min(
        (mark for mark in marks if mark["cat"] != "gpu_user_annotation"), key=lambda event: event["ts"]
    )
    start = min(event["ts"] for event in events if event.get("ph") == "X" and event["ts"] > 0)
    events.append(first | {"name": "ProfilerStep#99999", "ts": start - 0.5, "dur": 0.25})
    target.write_text(json.dumps(trace))
    return target


def assert_same_means(first, other):
    found = compared(first, other)
    assert found.walls[0].mean_us == found.walls[1].mean_us
    assert {row.delta for name in ("overall", "ops") for row in found.tables.get(name, ())} == {0}


def test_an_empty_step_changes_no_mean_of_a_generated_trace(tmp_path):
    for seed in range(8):
        trace = random_trace(random.Random(seed), tmp_path)
        assert_same_means(trace, with_empty_step(trace, tmp_path / "more.json"))


@pytest.mark.parametrize(
    "name",
    [
        "step-omits-data-wait/workers0.json.gz",
        "overlapping-steps/trace.json.gz",
        "empty-step-divides/mi250.json.gz",
        "gloo-as-compute/trace.json.gz",
    ],
)
def test_an_empty_step_changes_no_mean_of_a_real_trace(cases, tmp_path, name):
    trace = cases / "profiles" / name
    assert_same_means(trace, with_empty_step(trace, tmp_path / "more.json"))
