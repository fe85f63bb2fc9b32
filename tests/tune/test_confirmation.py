"""The confirmation's decisions, on a step whose time is known."""

import math
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusebench import runs
from fusebench.benchmark.trial import PLAIN
from fusebench.config.loading import config_from_data
from fusebench.config.measure import Measure
from fusebench.measure.statistics import Estimate, RoundRatio, estimate
from fusebench.measure.turns import SequentialTest, take_turns
from fusebench.tune import confirmation, pruning
from fusebench.tune.confirmation import ProofStages
from fusebench.tune.pruning import Pruned
from fusebench.tune.space import Choice, label_of, name_of
from fusebench.tune.state import SearchState, TrialResult
from tests.tune.plain import tune_plain
from tests.tune.simulated import SIZES, own

pytestmark = pytest.mark.slow

FILE = Path(__file__).with_name("waiting.py")
KEEP_ALL = ProofStages(prune=lambda bench, state, candidate, inspection, until_s: Pruned(candidate, []))


def config(*variants):
    workload = {"kind": "python", "factory": f"{FILE}:build"}
    measure = {"budget_s": 4, "max_processes": 12, "min_effect_pct": 10}
    data = {"flow": "tune", "name": "t", "device": "cpu", "workload": workload, "measure": measure}
    return config_from_data(data | {"variants": list(variants), "tune": {"only": []}})


def saving(name, seconds):
    """All such variants exclude each other."""
    save = {"function": f"{FILE}:save", "params": {"what": name, "seconds": seconds}}
    return {"name": name, "optimizations": [save], "env": {"SAVING": name}}


def test_after_a_gain_that_is_not_confirmed_the_next_best_is(tmp_path):
    timed = []

    def conclude(reference, inspection, *rest):
        timed.append(inspection.side.env["SAVING"])
        comparison = PLAIN.conclude(reference, inspection, *rest)
        return comparison.model_copy(update={"verdict": "inconclusive"}) if len(timed) == 1 else comparison

    stages = replace(KEEP_ALL, trial=replace(PLAIN, conclude=conclude))
    _, result = tune_plain(config(saving("most", 0.016), saving("much", 0.011)), tmp_path, stages)
    assert timed == ["most", "much"]
    assert result.best.name == "variant much"
    assert "variant most was not confirmed" in result.warnings[0]


@pytest.mark.parametrize(
    ("passed", "lossy_tries"),
    [
        ({"int8": -0.9}, ["int8", "int8, share 0.9"]),
        ({"int8, share 0.7": -0.9, "int8, share 0.9": -0.85}, ["int8, share 0.7", "int8, share 0.4"]),
    ],
)
def test_a_lossy_form_that_fails_is_followed_by_a_milder_one_and_then_a_safe_one(
    monkeypatch, passed, lossy_tries
):
    safe, lossy = (
        Choice(label_of(entry), [entry])
        for entry in ({"name": "openvino"}, {"name": "openvino", "int8": True})
    )
    trials = [TrialResult([safe.label], "timed", 1, -0.3, 1e-4)]
    trials += [TrialResult([f"openvino ({form})"], "timed", 1, ratio, 1e-4) for form, ratio in passed.items()]
    state, tried = SearchState([safe, lossy], SIZES, 100, trials=trials), []

    def refuse(self, candidate, folder):
        tried.append(name_of(candidate))
        return confirmation.Refusal("It is wrong.", candidate)

    monkeypatch.setattr(confirmation._Confirmation, "_attempt", refuse)
    attempts = confirmation._Confirmation(None, None, state, KEEP_ALL, 0)
    assert not attempts.first_confirmed(confirmation.worth_confirming(state), "recipe")
    assert tried == [*(f"openvino ({form})" for form in lossy_tries), "openvino"]


def test_a_search_without_a_gain_says_what_kept_out_the_large_ones_and_what_it_did_not_reach():
    choices = [Choice(name, [{"name": name}]) for name in ("channels_last", "openvino", "aot_inductor")]
    trials = [
        TrialResult(["channels_last"], "timed", 1, 0.0, 1e-4),
        TrialResult(["openvino"], "not_applied", 1, reason="openvino: Run: pip install openvino"),
    ]
    said = confirmation._why_none(config(), SearchState(choices, SIZES, 100, trials=trials), [])
    assert said.endswith("openvino: Run: pip install openvino. The budget did not reach 1 of 3 changes.")


def test_a_run_that_is_stopped_while_its_recipe_is_timed_leaves_none(tmp_path):
    def measure(bench, *rest):
        assert list(bench.work.rglob("plan.json"))
        assert not list(bench.run_dir.glob("recipe*"))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune_plain(
            config(saving("most", 0.016)), tmp_path, replace(KEEP_ALL, trial=replace(PLAIN, measure=measure))
        )
    (run_dir,) = tmp_path.iterdir()
    assert runs.read_result(run_dir).get("recipe") is None
    assert not list(run_dir.rglob("plan.json"))


@pytest.mark.parametrize(
    ("gain", "kept"),
    [
        (Estimate(1.7, -4.5, 7.4, 3), False),
        (Estimate(9.0, None, None, 2), False),
        (Estimate(0.2, 0.1, 0.3, 9), False),
        (Estimate(1.7, 0.9, 2.5, 6), True),
    ],
)
def test_only_a_part_that_is_shown_to_help_is_kept(gain, kept):
    assert pruning.is_shown_to_help(gain, min_effect_pct=2) is kept


@pytest.mark.parametrize(
    ("without", "error", "gain_pct"), [(-0.05, 0.02, 25.9), (-0.05, 0.06, None), (-0.3, 0.01, None)]
)
def test_the_searchs_trials_vouch_only_for_a_large_and_clear_gain(without, error, gain_pct):
    first, second = own("first"), own("second")
    trials = [
        TrialResult(["first"], "timed", 1, without, error**2),
        TrialResult(["first", "second"], "timed", 1, -0.35, error**2),
    ]
    state, both = SearchState([first, second], SIZES, 100, trials=trials), frozenset({first, second})
    shown = pruning.shown_by_the_search(state, both, second)
    assert (shown and round(shown.improvement_pct, 1)) == gain_pct
    assert not pruning.shown_by_the_search(state, both, first)


def test_a_clear_part_that_needs_its_own_process_is_not_timed_again_and_again(tmp_path):
    _, result = tune_plain(config(saving("much", 0.011), {"name": "quick", "env": {"QUICK": "1"}}), tmp_path)
    assert [(part.kept, part.ci_low_pct) for part in result.best.contributions] == [(True, None)] * 2
    assert all("clearly" in part.reason for part in result.best.contributions)


def test_a_recipe_that_restarts_slowly_gets_a_quicker_one_beside_it(tmp_path, monkeypatch):
    slow = saving("slow to start", 0.016)
    slow["optimizations"].append({"function": f"{FILE}:start_slowly", "params": {"seconds": 0.6}})
    monkeypatch.setattr(confirmation, "QUICK_START_S", 0.3)
    run_dir, result = tune_plain(config(slow, saving("quick", 0.011)), tmp_path, KEEP_ALL)
    assert (result.best.name, result.quick_start.name) == ("variant slow to start", "variant quick")
    assert result.best.restart_s > 0.3 > result.quick_start.restart_s
    assert (run_dir / "recipe_quick_start.zip").is_file()


def planned(left_s, step_s=0.01, **settings):
    reference = SimpleNamespace(steps_per_sample=1, calls=SimpleNamespace(step_s=step_s))
    return confirmation.planned(Measure(**settings), reference, 7, left_s)


@pytest.mark.parametrize(
    ("left_s", "step_s", "processes", "budget_s"),
    [(-30, 0.01, 5, 15), (0, 0.5, 5, 30), (0, 2, 5, 60), (140, 0.01, 8, 24), (900, 0.01, 20, 60)],
)
def test_a_confirmation_plans_the_processes_that_fit_in_its_time(left_s, step_s, processes, budget_s):
    assert planned(left_s, step_s) == Measure(max_processes=processes, budget_s=budget_s)
    assert planned(left_s, step_s, max_processes=40) == Measure(max_processes=40)


@pytest.mark.parametrize("step_s", [3, 8.5, 40])
@pytest.mark.parametrize("settings", [{}, {"max_processes": 9}])
def test_a_confirmation_of_a_slow_step_has_an_interval(step_s, settings):
    now_s, test = [0.0], SequentialTest(planned(0, step_s, **settings))

    def step():
        now_s[0] += 1.1 * step_s
        return 1.1 * step_s

    while not test.done:
        test.add(take_turns(step, step, test.allowance(), random.Random(0), lambda: now_s[0]))
    assert test.gain.ci_low_pct is not None


def test_with_few_processes_planned_a_large_gain_has_a_narrow_interval():
    rounds = [RoundRatio(math.log(share), 0) for share in (0.641, 0.695, 0.632)]
    many, few = (estimate(rounds, planned(left_s).max_processes, last=False) for left_s in (900, 0))
    assert many.ci_low_pct < 2
    assert few.ci_low_pct > 20
