import numpy as np
import pytest

from fusebench import runs
from fusebench.autofuse import ge_replay
from fusebench.autofuse.ge_library import find_library
from fusebench.autofuse.operators import DISABLED, ENABLED, Operator
from fusebench.autofuse.results import judge_passes
from fusebench.errors import FusebenchError, InputError
from tests.autofuse import ge_standins as standins
from tests.autofuse.ge_runs import config_for, prepared, replayed, use
from tests.autofuse.ge_standins import ABS_ADD, Fused
from tests.capture.msprof_standin import read_calls


def test_the_older_library_runs_under_torch_npus_profiler_even_from_a_folder_that_it_refuses(
    tmp_path, corpus, monkeypatch
):
    env, overrides = standins.ge_machine(
        tmp_path, corpus, [ABS_ADD, Fused("autofuse_z", fault="crashes")], "26.0"
    )
    use(monkeypatch, env)
    run = replayed(tmp_path, [*overrides, "replay.passes=1"], name="a+b")
    assert run.result["fingerprint"]["execute_graph"] == "26.0"
    assert read_calls(tmp_path / "cann/bin") == []
    assert list(run.folder.glob("autofuse_enabled/*/*_ascend_pt/*/ascend_pytorch_profiler.db"))
    assert run.sheet()[ABS_ADD.name][0::7] == [2.5, 4.58, pytest.approx(1.832)]
    assert run.row("autofuse_z")["verdict"] == "failed"
    row = run.row(ABS_ADD.name)
    assert (row["verdict"], row["ci_low_pct"]) == ("inconclusive", None)
    assert "replay.passes" in row["reason"]


def test_the_library_is_found_on_the_import_path_and_its_needs_are_checked(tmp_path, corpus, monkeypatch):
    env, _ = standins.ge_machine(tmp_path, corpus)
    use(monkeypatch, env)
    context = prepared(config_for(tmp_path), tmp_path)
    with pytest.raises(InputError, match=r"ExecuteGraph_C\.so was not found.*build\.sh"):
        find_library(context)
    monkeypatch.setenv("PYTHONPATH", str(standins.library().parent))
    with pytest.raises(InputError, match="needs acl, mstx, ge"):
        find_library(prepared(config_for(tmp_path), tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{standins.library().parent}:{env['PYTHONPATH']}")
    found = find_library(prepared(config_for(tmp_path), tmp_path))
    assert (found.path, found.revision) == (standins.library(), "26.1")


def test_an_operator_that_breaks_the_device_does_not_fail_those_after_it(tmp_path, corpus, monkeypatch):
    operators = [Fused("autofuse_0", fault="breaks_the_device"), ABS_ADD]
    env, overrides = standins.ge_machine(tmp_path, corpus, operators)
    use(monkeypatch, env)
    run = replayed(tmp_path, [*overrides, "replay.passes=1"])
    assert run.row("autofuse_0")["verdict"] == "failed"
    assert run.row(ABS_ADD.name)["improvement_pct"] == pytest.approx(-83.2)


def test_a_logged_failure_counts_even_if_the_process_never_flushes_its_output(tmp_path, corpus, monkeypatch):
    operators = [Fused("autofuse_0", fault="fails_late_and_crashes_at_exit")]
    env, overrides = standins.ge_machine(tmp_path, corpus, operators, "26.0")
    use(monkeypatch, env)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    row = replayed(tmp_path, [*overrides, "replay.passes=1"]).row("autofuse_0")
    assert (row["verdict"], row["improvement_pct"]) == ("failed", None)
    assert "RunGraph failed" in row["reason"]


def test_a_pass_that_fails_keeps_those_before_it(tmp_path, corpus, monkeypatch):
    env, overrides = standins.ge_machine(tmp_path, corpus, [ABS_ADD])
    use(monkeypatch, env)
    replay_once = ge_replay.replay_once

    def until_the_second_pass(context, library, calls, side, label):
        if label == "pass-2":
            raise FusebenchError("The disk is full.")
        return replay_once(context, library, calls, side, label)

    monkeypatch.setattr(ge_replay, "replay_once", until_the_second_pass)
    with pytest.raises(FusebenchError, match=r"those before it are in .*The disk is full"):
        replayed(tmp_path, overrides)
    (comparison,) = runs.read_result(next((tmp_path / "runs").iterdir()))["comparisons"]
    assert comparison["improvement_pct"] == pytest.approx(-83.2)


def test_the_interval_covers_a_planted_gain_when_each_process_has_a_bias_of_its_own():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        off, on = (us * np.exp(rng.normal(0, 0.05, (4, 1)) + rng.normal(0, 0.02, (4, 3))) for us in (10, 8))
        gain = judge_passes(Operator("op"), {DISABLED: off.tolist(), ENABLED: on.tolist()}, 1).gain
        covered += gain.ci_low_pct <= 20 <= gain.ci_high_pct
    assert 0.92 <= covered / 400 <= 0.985
