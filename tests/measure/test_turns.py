import itertools
import random
import re

import pytest

from fusebench.config.loading import load_config
from fusebench.config.measure import Measure
from fusebench.measure.statistics import Estimate, estimate, round_ratio
from fusebench.measure.turns import Allowance, take_turns
from fusebench.measure.verdict import speed_verdict
from tests.measure.simulation import Machine

TRIALS = 2000


@pytest.mark.parametrize("process_sd_pct", [0.8, 2, 6])
@pytest.mark.parametrize("effect_pct", [0, 2, 5])
def test_the_interval_covers_the_truth_with_the_stopping_rule_on(effect_pct, process_sd_pct):
    covered = 0
    for trial in range(TRIALS):
        seed = f"{effect_pct} {process_sd_pct} {trial}"
        machine = Machine(seed, step_s=0.1, process_sd=process_sd_pct / 100, drift=0.1, outliers=0.03)
        gain = machine.measure(Measure(), effect_pct).gain
        covered += gain.ci_low_pct <= effect_pct <= gain.ci_high_pct
    assert covered / TRIALS >= 0.93


def test_identical_sides_on_a_drifting_clock_have_no_winner():
    verdicts = {Machine(seed, drift=0.2, process_sd=0.002).measure(Measure()).verdict for seed in range(100)}
    assert verdicts <= {"equivalent", "inconclusive"}


def test_the_full_model_settles_a_3_percent_gain_in_three_whole_samples_a_side():
    settings = load_config("sana-video-upstream", check_files=False).measure
    for seed in range(200):
        # Loading, then each side's first call; and before all that, each side is profiled and sampled once.
        machine = Machine(seed, step_s=7.5, noise=0.005, process_sd=0.001, load_s=90 + 2 * 7.5)
        machine.now = 2 * (90 + 7.5 * (3 + 20 + 12))
        assert machine.measure(settings, 3, turns_per_job=20).verdict == "faster"
        assert machine.now <= 33 * 60


def test_a_clear_effect_stops_at_the_first_look():
    tally = Machine(0).measure(Measure(), 30)
    assert (tally.verdict, len(tally.rounds)) == ("faster", 3)
    assert tally.gain.improvement_pct == pytest.approx(30, abs=1.5)


@pytest.mark.parametrize("step_s", [0.01, 0.3, 1, 2.5, 4])
def test_the_budget_is_never_overspent(step_s):
    for seed in range(10):
        tally = Machine(seed, step_s=step_s, process_sd=0.1).measure(Measure(budget_s=60), 2)
        assert tally.spent_s <= 60
        assert len(tally.rounds) >= 3


def test_a_budget_too_small_for_three_processes_gives_no_interval_and_says_what_would():
    tally = Machine(0, step_s=7.5).measure(Measure(budget_s=40), 20)
    assert tally.verdict == "inconclusive"
    assert tally.gain.ci_low_pct is None
    budget_s = int(tally.what_would_settle().split("budget_s to ")[1].split()[0])
    assert Machine(0, step_s=7.5).measure(Measure(budget_s=budget_s), 20).verdict == "faster"


@pytest.mark.parametrize(
    ("cost", "gain_pct"),
    [(lambda step: 0.01 if step % 2 else 1, 49.5), (lambda step: 4 if step % 10 == 0 else 0.9, -21)],
    ids=["skips every other step", "pays every tenth step"],
)
def test_uneven_steps_are_compared_by_total_time(cost, gain_pct):
    gain = Machine(1, step_s=0.01).measure(Measure(), cost=cost).gain
    assert gain.uneven
    assert gain.improvement_pct == pytest.approx(gain_pct, abs=3)


def test_each_side_goes_first_equally_often():
    order = []
    clock = iter(range(10**6)).__next__
    allowance = Allowance(target_s=200, limit_s=1000, warmup_steps=0, min_turns=4)
    take_turns(
        lambda: order.append("a") or 1, lambda: order.append("b") or 1, allowance, random.Random(0), clock
    )
    blocks = {"".join(order[at : at + 4]) for at in range(0, len(order), 4)}
    assert blocks == {"abba", "baab"}


def test_the_gain_follows_from_the_two_latencies_whatever_their_unit():
    rng = random.Random(0)
    for _ in range(50):
        times = [[[rng.uniform(1, 2) for _ in range(9)] for _ in "ab"] for _ in range(4)]
        gain = estimate([round_ratio(*one) for one in times], 20, last=True)
        scaled = estimate(
            [round_ratio(*([1e-6 * s for s in side] for side in one)) for one in times], 20, last=True
        )
        assert gain.improvement_pct == pytest.approx(100 * (1 - gain.variant_s / gain.baseline_s))
        assert gain.ci_low_pct < gain.improvement_pct < gain.ci_high_pct
        assert scaled.ci_low_pct == pytest.approx(gain.ci_low_pct)


@pytest.mark.parametrize(
    ("gain", "low", "high", "verdict"),
    [
        (1, 0.5, 1.5, "equivalent"),
        (2.5, 0.1, 5, "faster"),
        (-2.5, -5, -0.1, "slower"),
        (1.5, 0.5, 2.5, "inconclusive"),
        (5, -1, 11, "inconclusive"),
        (50, None, None, "inconclusive"),
    ],
)
def test_a_verdict_needs_both_significance_and_size(gain, low, high, verdict):
    assert speed_verdict(Estimate(gain, low, high, 3), 2) == verdict


@pytest.mark.parametrize("step_s", [0.03, 0.2, 0.35, 1])
def test_the_budget_is_spent_before_a_result_is_called_inconclusive(step_s):
    settings = Measure(budget_s=60, max_processes=10)
    ends = [Machine(seed, step_s=step_s, process_sd=0.05).measure(settings, 2) for seed in range(20)]
    spent = [tally.spent_s for tally in ends if tally.verdict == "inconclusive"]
    assert len(spent) > 10
    assert min(spent) > 60 - max(3, 12 * step_s)


def test_the_advised_budget_mostly_settles_it_and_a_third_of_it_mostly_does_not():
    def settled(seed, budget_s, processes):
        settings = Measure(budget_s=budget_s, max_processes=max(3, processes))
        return Machine(seed, process_sd=0.015).measure(settings, 1).verdict != "inconclusive"

    full, third = [], []
    for seed in range(150):
        tally = Machine(seed, process_sd=0.015).measure(Measure(budget_s=24, max_processes=6), 1)
        advice = tally.what_would_settle() if tally.verdict == "inconclusive" else ""
        if found := re.search(r"budget_s=(\d+) .*processes=(\d+)", advice):
            budget_s, processes = map(int, found.groups())
            full.append(settled(1000 + seed, budget_s, processes))
            third.append(settled(1000 + seed, budget_s / 3, processes // 3))
    assert len(full) > 80
    assert sum(full) / len(full) > 0.6 > 0.45 > sum(third) / len(third)


@pytest.mark.parametrize("limit_s", [5, 70, 1000])
def test_a_sampler_is_timed_over_whole_jobs_however_slow_its_steps_are(limit_s):
    now = [0.0]

    def stepper(late_s):
        costs = itertools.cycle([1.0] * 10 + [late_s] * 10)

        def step():
            now[0] += (cost := next(costs))
            return cost

        return step

    allowance = Allowance(min(limit_s, 120), limit_s, warmup_steps=1, min_turns=2, turns_per_job=20)
    taken = take_turns(stepper(1), stepper(2), allowance, random.Random(0), lambda: now[0])
    assert sum(taken.variant_s) / sum(taken.baseline_s) == 1.5
    assert len(taken.at_s) == (40 if limit_s == 1000 else 20)
