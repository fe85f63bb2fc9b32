"""From paired step times to a gain and its 95% interval.

A process has a bias of its own, so the unit of repetition is the round: one set of fresh processes.
Each round gives one log ratio, and the interval is Student's over the rounds.

Looking at the interval after every round and stopping when it pleases would miss the truth more often
than 5%. So the looks are planned and share that 5% (Bonferroni): half for the early ones together and
half for the last, which the budget fixes whatever the data say. The interval that is reported then
holds at whichever look the measurement stopped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

MIN_ROUNDS = 3
_ALPHA = 0.05
# Cut from each end of a round's ratios: a step that was preempted says nothing about the code.
_TRIM = 0.2


@dataclass(frozen=True)
class RoundRatio:
    log_ratio: float
    """ln(variant / baseline)."""
    variance: float
    """Of `log_ratio`, from the spread of the round's own steps."""


@dataclass(frozen=True)
class Estimate:
    improvement_pct: float
    ci_low_pct: float | None
    ci_high_pct: float | None
    rounds: int


def round_ratio(baseline_s: Sequence[float], variant_s: Sequence[float]) -> RoundRatio:
    """The trimmed mean of the turns' log ratios, with Tukey and McLaughlin's variance."""
    ratios = np.sort(np.log(np.asarray(variant_s) / np.asarray(baseline_s)))
    count = len(ratios)
    cut = int(_TRIM * count)
    kept = ratios[cut : count - cut]
    if len(kept) < 2:
        return RoundRatio(float(kept[0]), 0.0)
    winsorised = np.clip(ratios, kept[0], kept[-1])
    squares = float(winsorised.var()) * count
    return RoundRatio(float(kept.mean()), squares / (len(kept) * (len(kept) - 1)))


def early_looks(max_rounds: int) -> list[int]:
    """The round counts at which a measurement may stop early: 3, 4, 6, 9, 13, ..."""
    looks, rounds = [], MIN_ROUNDS
    while rounds < max_rounds - 1:
        looks.append(rounds)
        rounds = rounds * 3 // 2
    return looks


def estimate(rounds: Sequence[RoundRatio], max_rounds: int, *, last: bool) -> Estimate:
    """The gain so far. Unless this is the `last` look, it must be one of `early_looks(max_rounds)`."""
    count = len(rounds)
    centre = math.fsum(one.log_ratio for one in rounds) / count
    if count < MIN_ROUNDS:
        return Estimate(_gain_pct(centre), None, None, count)
    looks = early_looks(max_rounds)
    alpha = _ALPHA if not looks else _ALPHA / 2 if last else _ALPHA / 2 / len(looks)
    between = math.fsum((one.log_ratio - centre) ** 2 for one in rounds) / (count - 1)
    # A few rounds can agree by luck, but not truly better than their own steps allow.
    within = math.fsum(one.variance for one in rounds) / count
    half = student_quantile(count - 1, 1 - alpha / 2) * math.sqrt(max(between, within) / count)
    return Estimate(_gain_pct(centre), _gain_pct(centre + half), _gain_pct(centre - half), count)


@cache
def student_quantile(degrees: int, probability: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))


def _gain_pct(log_ratio: float) -> float:
    return -100 * math.expm1(min(log_ratio, 50)) + 0.0
