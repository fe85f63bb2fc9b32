import math

import numpy as np
import pytest

from fusebench.history.steps import LOOK_BACK, newest_step

MIN_SIZE = math.log(1.02)
# Latency and memory on each side, the gain, and the output's error.
METRICS = 6


def noisy(rng, length):
    return np.log(1 + 0.02 * rng.standard_normal(length))


def steps(values, series=METRICS):
    """(the run that revealed it, its first run, whether it is worse), as the runs arrive one by one."""
    found, level_since, values = [], 0, list(map(float, values))
    for count in range(1, len(values) + 1):
        start = max(level_since, count - LOOK_BACK)
        if step := newest_step(values[start:count], MIN_SIZE, series):
            level_since = start + step.at
            found.append((count - 1, level_since, step.after > step.before))
    return found


def test_a_5_percent_shift_in_2_percent_noise_is_found_within_five_runs_nine_times_in_ten():
    rng, trials, hits = np.random.default_rng(0), 1500, 0
    for _ in range(trials):
        values = noisy(rng, 25)
        values[20:] += math.log(1.05)
        hits += any(run >= 20 and worse for run, _, worse in steps(values))
    assert hits / trials >= 0.9


@pytest.mark.parametrize(("length", "models"), [(25, 120), (100, 20)])
def test_steady_runs_raise_at_most_one_false_alarm_in_100_across_all_metrics(length, models):
    rng = np.random.default_rng(length)
    alarms = sum(len(steps(noisy(rng, length))) for _ in range(models * METRICS))
    assert alarms / (length * models) <= 0.01


def test_a_large_step_is_found_on_its_third_run_and_only_once():
    values = noisy(np.random.default_rng(1), 60)
    values[20:] += 0.3
    assert steps(values) == [(22, 20, True)]


@pytest.mark.parametrize("wild_runs", [1, 2])
@pytest.mark.parametrize("noise", [0, 1])
def test_one_or_two_wild_runs_are_not_a_shift(wild_runs, noise):
    values = noise * noisy(np.random.default_rng(2), 45)
    values[20 : 20 + wild_runs] += 1
    assert steps(values) == []


def test_a_wild_run_in_the_past_does_not_hide_a_shift():
    values = noisy(np.random.default_rng(3), 25)
    values[10] += 2
    values[20:] += 0.08
    assert [first for _, first, _ in steps(values)] == [20]


def test_a_step_is_judged_by_the_noise_of_its_own_series():
    noise, step = noisy(np.random.default_rng(4), 26), 0.04 * (np.arange(26) >= 20)
    assert len(steps(noise / 10 + step)) == 1
    assert steps(noise * 4 + step) == []


def test_a_step_under_the_least_size_is_ignored_even_without_noise():
    assert steps([0.0] * 10 + [0.01] * 10) == []
    assert steps([0.0] * 10 + [-0.03] * 10) == [(12, 10, False)]


def test_runs_that_alternate_between_two_machines_are_noise():
    assert steps([0.0, 0.0, 0.1] * 30) == []


def test_a_slow_drift_is_caught_once_it_adds_up():
    assert steps(noisy(np.random.default_rng(5), 60) + 0.002 * np.arange(60))
