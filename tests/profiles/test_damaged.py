"""One bad event or row costs only itself, and what cannot be true is said."""

import json
import random

import pytest

from fusebench.errors import InputError
from fusebench.profiles.analysis import analyze
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.readers import trace_events
from fusebench.profiles.readers.trace_events import TraceFile
from tests.profiles.captures import EPOCH_US, event, kernel_rows, kineto, launch, ops_of, write_csv

DAMAGE = [
    ('"op', '"say "hi" op'),
    ('"op', '"one " op'),
    ('"op', '"c:\\dir\\op'),
    ('"op', '"x"}, {"op'),
    ('"dur": 5', '"dur": '),
    ('"dur": 5', '"dur": nan5'),
    ('"dur": 5', '"dur": [5]'),
    ('"dims": [[1, 2]]}}', '"dims": [[1, 2]]}'),
    ('"dims": [[1, 2]]}}', '"dims": [['),
    ('"tid"', "\0\0\0"),
]


@pytest.mark.parametrize(("chunk", "separator"), [(90, ", "), (1 << 20, ",\n")])
@pytest.mark.parametrize(("sound", "broken"), DAMAGE)
def test_one_bad_event_costs_one_event(tmp_path, monkeypatch, chunk, separator, sound, broken):
    monkeypatch.setattr(trace_events, "_CHUNK_BYTES", chunk)
    for bad in ({0}, {7}, {3, 4, 9}, {11} if "dims" not in sound else {10}):
        texts = [json.dumps(event(f"op{at}", 10 * at, 5, dims=[[1, 2]])) for at in range(12)]
        texts = [text.replace(sound, broken) if at in bad else text for at, text in enumerate(texts)]
        (tmp_path / "t.json").write_text(f'{{"traceEvents": [{separator.join(texts)}], "traceName": "t"}}')
        file = TraceFile(tmp_path / "t.json")
        slices = [event.name for batch in file for event in batch if event.dur]
        assert slices == [f"op{at}" for at in range(12) if at not in bad]
        assert (file.malformed.total(), file.fault) == (len(bad), "")


@pytest.mark.parametrize("name", ["quote.json", "backslash.json"])
def test_an_unescaped_name_loses_no_kernel(cases, name):
    analysis = analyze(cases / "profiles/one-bad-event" / name)
    (device,) = analysis.devices
    assert (device.kernel_count, device.kernel_total_us, len(device.step_times)) == (20, 3800, 4)
    assert analysis.gaps == [f"{name}: skipped 1 malformed event."]


@pytest.mark.parametrize(("bad", "whole"), [(1, True), (10, False)])
def test_times_are_withheld_only_when_many_kernels_are_lost(tmp_path, bad, whole):
    events = [
        event for at in range(20) for event in launch("bad" if at < bad else "k", 1 + at, 100 + 10 * at, 5)
    ]
    path = kineto(tmp_path / "t.json", events)
    path.write_text(path.read_text().replace("bad", 'b"d'))
    (device,) = analyze(path).devices
    assert (device.kernel_count, device.ops_whole, bool(device.step_times)) == (20 - bad, whole, whole)


def test_a_trace_appended_to_another_is_not_passed_over_in_silence(tmp_path):
    path = kineto(tmp_path / "t.json", [event("aten::add", 1, 5)])
    path.write_text(path.read_text() * 2)
    assert "more events after the end" in analyze(path).gaps[0]


def halves(whole):
    begin = {key: value for key, value in whole.items() if key not in ("dur", "args")} | {"ph": "B"}
    end = {key: whole[key] for key in ("pid", "tid", "args")}
    return begin, end | {"ph": "E", "ts": whole["ts"] + whole["dur"]}


def test_begin_and_end_events_give_what_complete_ones_do(tmp_path):
    events = [
        event("ProfilerStep#1", 1, 90, "user_annotation"),
        event("aten::linear", 2, 20),
        event("aten::addmm", 3, 9.5),
        event("aten::relu", 4, 30, tid=2),
        *launch("gemm", 5, 40, 7.25),
    ]
    split = [half for event in events for half in halves(event)]
    random.Random(1).shuffle(split)
    whole, paired = analyze(kineto(tmp_path / "x.json", events)), analyze(kineto(tmp_path / "b.json", split))
    assert (ops_of(paired), paired.gaps) == ({"gemm": (1, 7.25)}, [])
    for table in ("operators", "step_times", "largest_calls"):
        assert getattr(paired.devices[0], table) == getattr(whole.devices[0], table)


def test_a_lost_end_costs_only_its_own_call(tmp_path):
    outer, inner = halves(event("aten::linear", 2, 20)), halves(event("aten::addmm", 3, 9))
    analysis = analyze(kineto(tmp_path / "t.json", [outer[0], inner[0], outer[1] | {"name": "aten::linear"}]))
    assert ops_of(analysis) == {"aten::linear": (1, 20)}
    assert "1 begin or end event " in analysis.gaps[0]


def test_a_legacy_cpu_trace_is_read(cases):
    analysis = analyze(cases / "profiles/legacy-cpu-trace")
    assert (ops_of(analysis), analysis.devices[0].kind, analysis.gaps) == (
        {"aten::add": (10, 200)},
        "host",
        [],
    )


def test_device_events_that_are_not_read_are_named(tmp_path):
    host = event("add", 1, 5, None) | {"pid": "CPU functions"}
    analysis = analyze(kineto(tmp_path / "t.json", [host, host | {"pid": "CUDA functions"}]))
    assert ops_of(analysis) == {"add": (1, 5)}
    assert "'CUDA functions' are not read" in analysis.gaps[0]
    with pytest.raises(InputError, match=r"events of other kinds \('blink'\)"):
        analyze(kineto(tmp_path / "t.json", [event("paint", 1, 5, "blink")]))


def test_kernels_that_were_never_stamped_stretch_no_step(cases):
    analysis = analyze(cases / "profiles/zero-timestamps")
    (device,) = analysis.devices
    # 18 of its 20 kernels have a duration. The other two are not made up, and their step is left out.
    assert (device.kernel_total_us, len(device.step_times)) == (18 * 190, 3)
    assert max(time.total_us for time in device.step_times) <= 1000
    assert "2 device tasks whose timestamp is 0" in analysis.gaps[0]


@pytest.mark.parametrize("start", ["0", "", "12.5", str(2 * EPOCH_US)])
def test_a_row_with_a_stray_time_costs_only_itself(tmp_path, start):
    rows = kernel_rows([("Add", 4)] * 5)
    rows[-1]["Start Time(us)"] = start
    analysis = analyze(write_csv(tmp_path / "k.csv", rows))
    assert (ops_of(analysis), analysis.devices[0].all_steps.total_us) == ({"Add": (4, 16)}, 19)
    assert "(4.0 us in all)" in analysis.gaps[0]


@pytest.mark.parametrize(("stream", "damaged"), [(7, True), (8, False)])
def test_a_duration_that_covers_later_kernels_of_its_stream_is_named(tmp_path, stream, damaged):
    events = [event for at in range(9) for event in launch("add", 1 + at, 100 + 10 * at, 5)]
    events[3] |= {"dur": 5000, "tid": stream}
    gaps = analyze(kineto(tmp_path / "t.json", events)).gaps
    assert ["probably damaged. The longest is add, 5,000.0 us" in gap for gap in gaps] == [True] * damaged


@pytest.mark.parametrize("name", ["expanded.csv", "e015.csv"])
def test_timestamps_rounded_by_a_spreadsheet_give_no_step_figures(cases, name):
    analysis = analyze(cases / "files" / name)
    assert (ops_of(analysis), analysis.devices[0].all_steps) == ({"MatMul": (3, 300)}, None)
    assert "rounded the timestamps" in analysis.notes[0]
    true = analyze(cases / "files/true.csv").devices[0].all_steps
    assert (true.computing_us, true.free_us) == (300, 1800)


@pytest.mark.parametrize("form", ["{:.0f}", "{:.14E}"])
def test_fifteen_digits_are_too_few_for_short_kernels(tmp_path, form):
    rows = kernel_rows([("Add", 2.5)] * 9)
    rows = [row | {"Start Time(us)": form.format(round(float(row["Start Time(us)"]), -1))} for row in rows]
    analysis = analyze(write_csv(tmp_path / "k.csv", rows))
    assert (ops_of(analysis), analysis.devices[0].all_steps) == ({"Add": (9, 22.5)}, None)
    assert "rounded the timestamps" in analysis.notes[0]


def test_a_point_in_a_file_with_semicolons_is_ambiguous_until_a_number_settles_it(cases, tmp_path):
    path = cases / "files/step_trace_time.csv"
    with pytest.raises(InputError, match=r"line 2: '8\.874' under 'Computing' is ambiguous"):
        analyze(path)
    for free, computing in (("25.7", 8.874), ("1.025.744", 8874), ("25,5", 8874)):
        (tmp_path / path.name).write_text(path.read_text().replace("25.744", free))
        assert analyze(tmp_path).devices[0].all_steps.computing_us == computing
    timed = write_csv(tmp_path / "k.csv", kernel_rows([("Add", 8.874)]), delimiter=";")
    assert ops_of(analyze(timed)) == {"Add": (1, 8.874)}


def test_a_table_appended_to_itself_never_counts_twice(cases, tmp_path):
    with pytest.raises(InputError, match="line 6: the table starts over"):
        analyze(cases / "files/twice.csv")
    analysis = analyze(write_csv(tmp_path / "k.csv", kernel_rows([("Add", 2), ("Mul", 3)]) * 2))
    assert ops_of(analysis) == {"Add": (1, 2), "Mul": (1, 3)}
    assert "2 device tasks that the capture lists twice" in analysis.notes[0]
    path = write_csv(tmp_path / "s.csv", [{"OP Type": "Add", "Count": 2, "Total Time(us)": 4}], "utf-8-sig")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="starts over"):
        analyze(path)


def test_a_comparison_notes_that_the_drivers_differ(cases):
    sides = [analyze(cases / f"profiles/driver-not-flagged/drvonly{side}_ascend_pt") for side in "AB"]
    assert any("driver_version 467731 and 467732" in note for note in compare_analyses(*sides).notes)
