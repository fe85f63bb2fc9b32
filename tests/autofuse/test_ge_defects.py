"""One test for each of the 17 known defects of the vendor's comparison script."""

import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fusebench.autofuse.export import export_run
from fusebench.autofuse.ge_accuracy import check_outputs
from fusebench.autofuse.ge_plan import Material, given_material
from fusebench.cli.output import exit_status
from fusebench.dumps import dtypes
from fusebench.dumps.dump_convert import convert_dumps
from fusebench.errors import FusebenchError, InputError
from fusebench.reports.autofuse import outcome
from tests.autofuse import ge_standins as standins
from tests.autofuse.ge_runs import config_for, planned, prepared, replayed, use
from tests.autofuse.ge_standins import ABS_ADD, CONCAT, GRAPH, MODEL, NO_KERNEL, REDUCE, Fused, values
from tests.capture.msprof_standin import read_calls
from tests.dumps.ge_files import Stored, desc, write_dump

FAULTS = ("hangs", "crashes", "raises", "silent", "fails_late", "always_fused", "casts")
LIMIT_S = 3


@pytest.fixture(scope="module")
def sound(tmp_path_factory, corpus):
    """The planted model on npu:3, from folders whose names need quoting, with no python3 on PATH."""
    machine = tmp_path_factory.mktemp("sound") / "my files (1)"
    machine.mkdir()
    env, overrides = standins.ge_machine(machine, corpus)
    (machine / "bin" / "python3").write_text("#!/bin/sh\nexit 9\n")
    (machine / "bin" / "python3").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        use(patch, env)
        return replayed(machine, overrides, device="npu:3")


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, corpus):
    machine = tmp_path_factory.mktemp("faulty")
    operators = [
        *(Fused(f"autofuse_{fault}", fault=fault) for fault in FAULTS),
        Fused("autofuse_a_first"),
        # Together they take longer than one operator's limit.
        *(Fused(f"autofuse_slow_{number}", compile_s=0.4 * LIMIT_S) for number in range(3)),
        Fused("autofuse_unfusable", needs_pass="transpose"),
        Fused("autofuse_without_subgraph"),
    ]
    env, overrides = standins.ge_machine(machine, corpus, operators)
    (machine / "on/subgraphs/autofuse_without_subgraph_origin_subgraph.air").unlink()
    quick = ["replay.passes=1", "replay.warmup=0", "replay.repeats=1", f"replay.operator_timeout_s={LIMIT_S}"]
    with pytest.MonkeyPatch.context() as patch:
        use(patch, env)
        return replayed(machine, [*overrides, *quick])


def arrays_of(call):
    return [np.load(given.path) for given in call.inputs]


def test_01_twelve_inputs_are_passed_in_index_order(tmp_path, sound):
    standins.plant(tmp_path, [CONCAT])
    convert_dumps(tmp_path / "on/dump", tmp_path / "npy")
    calls, _ = planned(tmp_path, dump_path=tmp_path / "npy")
    np.testing.assert_array_equal(arrays_of(calls[CONCAT.name]), CONCAT.inputs)
    assert sound.row(CONCAT.name)["verdict"] == "equivalent"


def test_02_outputs_are_compared_from_a_second_capture_and_a_replay_needs_none(tmp_path, corpus, monkeypatch):
    other_data = [values((2, 3), seed=9)]
    operators = [
        Fused("autofuse_right"),
        Fused("autofuse_wrong", output_error=3),
        Fused("autofuse_unseeded", output_error=3, unfused_inputs=other_data),
    ]
    use(monkeypatch, standins.ge_machine(tmp_path, corpus, operators)[0])
    config = config_for(tmp_path)
    off = Material([tmp_path / "off/graphs" / GRAPH], tmp_path, tmp_path / "off/dump")
    names = [operator.name for operator in operators]
    checks = check_outputs(prepared(config, tmp_path), off, given_material(config), names)
    assert [checks[name].accuracy for name in names] == ["passed", "failed", "not_checked"]

    convert_dumps(tmp_path / "on/dump", tmp_path / "npy")
    for output in (tmp_path / "npy").glob("*.output.*"):
        output.unlink()
    assert set(planned(tmp_path, dump_path=tmp_path / "npy")[0]) == set(names)


def test_03_calls_are_warmed_up_and_repeated_in_fresh_processes_that_alternate(sound):
    calls = [call for call in standins.calls(sound.machine, "execute_graph") if call["name"] == ABS_ADD.name]
    sides = {call["pid"]: call["on"] for call in calls}
    assert list(sides.values()) == [False, True, True, False, False, True]
    assert len(calls) == 6 * (1 + 3)
    row = sound.row(ABS_ADD.name)
    # A process's first call is planted five times slower.
    assert row["disabled"]["duration_us"] == pytest.approx(2.5)
    assert (row["processes"], row["ci_low_pct"]) == (3, pytest.approx(-83.2))


def test_04_the_time_limit_is_for_each_operator(faulty):
    assert f"timed out after {LIMIT_S} s" in faulty.row("autofuse_hangs")["reason"]
    for name in ("autofuse_a_first", "autofuse_slow_0", "autofuse_slow_1", "autofuse_slow_2"):
        assert faulty.row(name)["improvement_pct"] == pytest.approx(50)


def test_05_failures_are_noticed_and_give_a_failing_exit(faulty, tmp_path, corpus, monkeypatch):
    words = {
        "crashes": "crashed",
        "raises": "bad cast",
        "silent": "No kernel ran",
        "fails_late": "RunGraph failed",
        "casts": "another precision",
    }
    for fault, word in words.items():
        row = faulty.row(f"autofuse_{fault}")
        assert (row["verdict"], row["improvement_pct"], row["enabled"]) == ("failed", None, None)
        assert word in row["reason"]
    assert exit_status(outcome(faulty.folder).verdicts) == 1

    env, overrides = standins.ge_machine(tmp_path, corpus)
    use(monkeypatch, env | {"GE_STANDIN_DEVICE_BUSY": "1"})
    with pytest.raises(FusebenchError, match=r"acl\.rt\.set_device returned 107002"):
        replayed(tmp_path, overrides)


def test_06_earlier_results_are_never_deleted(sound, tmp_path, corpus, monkeypatch):
    out = tmp_path / "out"
    earlier = out / "autofuse_enabled" / "PROF_earlier" / "msprof_1.db"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("kept")
    workbooks = {export_run(sound.folder, out), export_run(sound.folder, out)}
    assert set(out.glob("*.xlsx")) == workbooks and len(workbooks) == 2
    assert len(list(out.glob("autofuse_disabled/*/pass-*/PROF_*/msprof_*.db"))) == 6

    env, overrides = standins.ge_machine(tmp_path, corpus)
    use(monkeypatch, env)
    (tmp_path / "cann/bin/msprof").unlink()
    with pytest.raises(InputError, match="msprof was not found"):
        replayed(tmp_path, overrides, output_path=out)
    assert earlier.read_text() == "kept"


def test_07_the_users_flags_are_kept_and_fusion_is_confirmed(sound, faulty):
    seen = {call["flags"] for call in standins.calls(sound.machine, "execute_graph")}
    assert seen == {f"{standins.USER_FLAGS};--enable_autofuse={value}" for value in ("true", "false")}
    assert sound.row(REDUCE.name)["verdict"] == "faster"
    for name, word in (
        ("autofuse_unfusable", "unfused, as Exp, Neg"),
        ("autofuse_always_fused", "ran fused"),
    ):
        row = faulty.row(name)
        assert (row["verdict"], row["improvement_pct"]) == ("not_applied", None)
        assert word in row["reason"]


def test_08_inputs_have_the_graphs_dtype_a_real_shape_the_right_size_and_no_blocks(tmp_path):
    image = values((1, 2, 2, 3), np.float16)
    blocked = np.pad(image, [(0, 0)] * 3 + [(0, 13)]).reshape(1, 1, 2, 2, 16)
    origin = {"origin_shape": list(image.shape), "origin_format": "NHWC"}
    operators = [
        REDUCE,
        Fused("autofuse_short", dumped=[values((2, 2))]),
        Fused(
            "autofuse_blocked",
            [image],
            declared=[desc(blocked.shape, "DT_FLOAT16", "NC1HWC0", **origin)],
            dumped=[Stored(blocked, "NC1HWC0", image.shape)],
        ),
    ]
    standins.plant(tmp_path, operators)
    convert_dumps(tmp_path / "on/dump", tmp_path / "npy")
    for dumps in (tmp_path / "on/dump", tmp_path / "npy"):
        calls, skipped = planned(tmp_path, dump_path=dumps)
        (given,), (array,) = calls[REDUCE.name].inputs, arrays_of(calls[REDUCE.name])
        assert (given.shape, given.dtype, array.nbytes) == ((5, 8), 27, 80)
        np.testing.assert_array_equal(array.view(ml_dtypes.bfloat16), REDUCE.inputs[0])
        assert "float[2,3] in the graph: its dump has the shape (2, 2)" in skipped["autofuse_short"]
        np.testing.assert_array_equal(arrays_of(calls["autofuse_blocked"])[0], image)


def test_09_of_two_iterations_in_one_folder_the_first_is_replayed(tmp_path):
    standins.plant(tmp_path, [ABS_ADD])
    later = [array + 1 for array in ABS_ADD.inputs]
    write_dump(tmp_path / "on/dump", "AscBackend", ABS_ADD.name, later, later[:1], time_us=2 * 10**15)
    convert_dumps(tmp_path / "on/dump", tmp_path / "npy")
    calls, _ = planned(tmp_path, dump_path=tmp_path / "npy")
    np.testing.assert_array_equal(arrays_of(calls[ABS_ADD.name]), ABS_ADD.inputs)


def test_10_every_graph_is_read_and_only_fused_operators_count(sound):
    assert REDUCE.graph == 1
    assert set(sound.sheet()) == {op.name for op in MODEL}
    assert list(sound.sheet("Skipped")) == [NO_KERNEL]
    assert exit_status(outcome(sound.folder).verdicts) == 0


def test_11_hashed_mangled_and_nested_dumps_are_found(tmp_path):
    standins.plant(tmp_path, [CONCAT])
    (dump,) = (tmp_path / "on/dump").iterdir()
    assert "Concat_v2" in dump.name
    nested = tmp_path / "nested/20260101000000/0/ge_default_1/1/0"
    nested.mkdir(parents=True)
    shutil.move(dump, nested / "1234567890123")
    (nested / "mapping.csv").write_text(f"1234567890123,{dump.name}\n")
    convert_dumps(tmp_path / "nested", tmp_path / "npy")
    for dumps in ("nested", "npy"):
        assert len(planned(tmp_path, dump_path=tmp_path / dumps)[0][CONCAT.name].inputs) == 12


def test_12_an_operator_measured_on_one_side_or_none_still_has_its_row(faulty):
    sheet, skipped = faulty.sheet(), faulty.sheet("Skipped")
    assert len(sheet) == 13
    one_side, neither = sheet["autofuse_silent"], sheet["autofuse_without_subgraph"]
    assert (one_side[0], one_side[7], one_side[14]) == (20, "n/a", "n/a")
    assert (neither[0], neither[7], neither[14]) == ("n/a",) * 3
    assert "no subgraph file" in skipped["autofuse_without_subgraph"][1]
    assert {f"autofuse_{fault}" for fault in FAULTS} < set(skipped)


def test_13_kernels_without_pipe_counters_count(sound):
    duration, *pipes = sound.sheet()[REDUCE.name][:7]
    assert (duration, pipes) == (6 + 30, [0, 0, 0.1, 0.2, 0.3, 0.4])


def test_14_the_name_is_the_operators_not_a_kernels(sound):
    assert ABS_ADD.on[0]["name"] != ABS_ADD.name
    assert list(sound.sheet()) == sorted(op.name for op in MODEL)


def test_15_paths_stay_whole_and_the_interpreter_and_device_are_the_chosen_ones(sound):
    collections = read_calls(sound.machine / "cann/bin")
    assert len(collections) == 6
    for arguments in collections:
        assert not any(argument.startswith("--application") for argument in arguments)
        assert Path(arguments[-3]).is_absolute() and Path(arguments[-1]).is_file()
    assert {
        call["options"]["ge.exec.deviceId"] for call in standins.calls(sound.machine, "ge_initialize")
    } == {"3"}
    assert {call["index"] for call in standins.calls(sound.machine, "set_device")} == {3}


def test_16_nothing_runs_beside_the_library_and_an_unknown_dtype_costs_one_operator(sound, tmp_path):
    calls = standins.calls(sound.machine, "execute_graph")
    assert {(call["collecting"], call["threads"]) for call in calls} == {(False, 1)}

    odd = replace(CONCAT, name="autofuse_odd", inputs=CONCAT.inputs[:1], declared=[desc([2, 2], "DT_INT8")])
    standins.plant(tmp_path, [ABS_ADD, odd])
    graph = tmp_path / "on/graphs" / GRAPH
    assert "DT_FLOAT3" not in dtypes.BY_NAME
    graph.write_text(graph.read_text().replace("DT_INT8", "DT_FLOAT3"))
    calls, skipped = planned(tmp_path)
    assert list(calls) == [ABS_ADD.name]
    assert "DT_FLOAT3 cannot be replayed" in skipped["autofuse_odd"]


def test_17_both_subgraph_names_work_and_without_any_the_message_names_the_flag(tmp_path):
    standins.plant(tmp_path, MODEL)
    folder = tmp_path / "on/subgraphs"
    (folder / f"{ABS_ADD.name}_origin_subgraph.air").rename(folder / f"{ABS_ADD.name}.txt")
    calls, _ = planned(tmp_path)
    assert [calls[op.name].subgraph.suffix for op in MODEL] == [".txt", ".air", ".air"]
    with pytest.raises(InputError, match="--subgraph_recover=true"):
        planned(tmp_path, subgraph_dir=tmp_path / "on/graphs")
