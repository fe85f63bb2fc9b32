"""Trials in loops of one's own, and resuming them."""

import json
import venv
from contextlib import ExitStack
from dataclasses import replace

import pytest

from fusebench import runs
from fusebench.benchmark import timing
from fusebench.benchmark.bench import open_bench
from fusebench.benchmark.checking import Checked
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.profiling import recordings_folder
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import PLAIN, trial
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.loading import load_config
from fusebench.config.stored import rerun_config
from fusebench.config.variant import Variant
from fusebench.result import AccuracyDetail
from tests.benchmark.plain import counted_rounds, run_plain

MODEL = """
import time
from sizes import SCALE

def build(device, ms=8):
    def step():
        time.sleep(SCALE * ms / 1000)
        return [1.0, 2.0]

    return step
"""


@pytest.fixture
def config(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.py").write_text("SCALE = 1\n")
    data = {
        "device": "cpu",
        "python": "bare/bin/python",
        "workload": {"kind": "python", "factory": "model.py:build"},
        "variants": [{"name": "quick", "params": {"ms": 2}}],
        "measure": {"budget_s": 600, "min_turns": 8, "max_processes": 3, "min_effect_pct": 15},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(data))
    with counted_rounds():
        yield load_config(tmp_path / "job.yaml")


@pytest.fixture
def opened():
    with ExitStack() as cleanup:

        def open_run(config):
            bench = open_bench(config, runs.start_run("benchmark", config.name, config))
            cleanup.callback(bench.pool.clear)
            baseline = prepare(bench, UNCHANGED)
            return bench, baseline, inspect(bench, baseline)

        yield open_run


def test_a_variant_can_be_added_late_and_any_side_can_be_the_reference(config, opened):
    bench, baseline, _ = opened(config)
    slow = inspect(bench, prepare(bench, Variant(name="slow", params={"ms": 40}), baseline))
    found = trial(bench, slow, prepare(bench, Variant(name="late", params={"ms": 20}), baseline))
    assert found.improvement_pct > 25
    assert found.baseline_latency_s >= 0.04
    assert runs.load_result(bench.run_dir).comparisons == []


def test_resuming_keeps_a_finished_trial_with_its_samples_and_the_devices_warnings(config, monkeypatch):
    first, before = run_plain(config)
    runs.update_result(first, health={"warnings": ["The device was shared."]})
    before["quick"]["warnings"].append("The device was shared.")
    monkeypatch.setattr(timing, "measure_pair", None)
    second, after = run_plain(rerun_config(first, resume=True))
    third, again = run_plain(rerun_config(second, resume=True))
    # The baseline is loaded anew, to tell whether its software has changed.
    anew = {"baseline_peak_memory_bytes": None}
    assert after["quick"] | anew == before["quick"] | anew == again["quick"] | anew
    assert (third / "samples/quick.json").read_text() == (first / "samples/quick.json").read_text()
    assert runs.load_result(second).notes == [f"quick: its timing is from the run {first.name}."]


def test_resuming_goes_on_from_the_last_finished_stage(config, opened):
    def killed(bench, *arguments):
        (bench.run_dir / recordings_folder("quick") / "0").mkdir(parents=True)
        raise KeyboardInterrupt

    bench, baseline, reference = opened(config)
    with pytest.raises(KeyboardInterrupt):
        trial(bench, reference, prepare(bench, config.variants[0], baseline), replace(PLAIN, measure=killed))
    bench, baseline, reference = opened(rerun_config(bench.run_dir, resume=True))

    def measure(bench, *arguments):
        assert not (bench.run_dir / recordings_folder("quick")).exists()
        return PLAIN.measure(bench, *arguments)

    stages = replace(PLAIN, inspect=None, check_accuracy=None, measure=measure)
    found = trial(bench, reference, prepare(bench, config.variants[0], baseline), stages)
    assert (found.accuracy, found.measurement.processes) == ("passed", 3)


@pytest.mark.parametrize(
    "change", ["the machine", "sizes.py", "site-packages", "a setting", "cannot be read"]
)
def test_timings_are_never_joined_across_a_change(config, change, tmp_path, monkeypatch):
    first, before = run_plain(load_config(tmp_path / "job.yaml", ["measure.budget_s=0.001"]))
    if change == "the machine":
        monkeypatch.setattr("socket.gethostname", lambda: "another")
    elif change == "sizes.py":
        (tmp_path / "sizes.py").write_text("SCALE = 1.5\n")
    elif change == "site-packages":
        (next(tmp_path.glob("bare/lib/*/site-packages")) / "new-1.0.dist-info").mkdir()
    elif change == "cannot be read":
        (first / "stages/quick.json").write_text("{")
    overrides = ["measure.min_turns=6"] if change == "a setting" else []
    second, after = run_plain(rerun_config(first, overrides, resume=True))
    (note,) = runs.load_result(second).notes
    assert "measured again" in note and change in note
    assert after["quick"]["improvement_pct"] != before["quick"]["improvement_pct"]


@pytest.mark.parametrize(("free_bytes", "layout"), [(10**12, "separate"), (1, "in_turn")])
def test_sides_that_do_not_fit_together_are_loaded_in_turn(config, free_bytes, layout, opened):
    bench, baseline, reference = opened(config)
    found = trial(
        bench, replace(reference, free_bytes=free_bytes), prepare(bench, config.variants[0], baseline)
    )
    assert found.measurement.layout == layout


def test_a_profiler_that_fails_costs_the_explanation_and_not_the_verdict(config, opened):
    def as_if_torch(*arguments):
        return replace(inspect(*arguments), can_profile=True)

    bench, baseline, reference = opened(config)
    side = prepare(bench, config.variants[0], baseline)
    found = trial(bench, reference, side, replace(PLAIN, inspect=as_if_torch))
    assert (found.accuracy, found.explanation, found.measurement.processes) == ("passed", None, 3)
    assert any("The profiler failed" in one and "torch" in one for one in found.warnings)


def test_a_search_does_not_time_a_wrong_variant(config, opened):
    def wrong(*arguments):
        return Checked("failed", AccuracyDetail(reason="It differs."))

    bench, baseline, reference = opened(config)
    stages = replace(PLAIN, check_accuracy=wrong, measure=None)
    found = trial(bench, reference, prepare(bench, config.variants[0], baseline), stages, time_wrong=False)
    assert (found.verdict, found.reason, found.improvement_pct) == ("wrong", "It differs.", None)
    bench.pool.release(baseline.name)
    assert len(bench.pool) == 0
