"""From paired step times to a gain and its 95% interval.

A process has a bias of its own, so the unit of repetition is the round: one set of fresh processes.
Each round gives one log ratio, and the interval is Student's over the rounds.

Looking at the interval after every round and stopping when it pleases would miss the truth more often
than 5%. So the looks are planned and share that 5% (Bonferroni): half for the early ones together and
half for the last, which the budget fixes whatever the data say. The interval that is reported then
holds at whichever look the measurement stopped.

A round's ratio is a trimmed mean, which ignores preempted steps. It would also ignore a cost that the
code itself pays only now and then, or a cache that skips every other step. Such a pattern, unlike noise,
shows in round after round as a gap between the trimmed ratio and the ratio of total times; then the
totals are used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

MIN_ROUNDS = 3
_MOST_ROUNDS = 200
_ALPHA = 0.05
_TRIM = 0.2
_STAYS_OPEN = 0.25
# The least gap, and the least t statistic of it over the rounds, at which steps count as uneven.
_UNEVEN_GAP = 0.01
_UNEVEN_T = 3.0


@dataclass(frozen=True)
class RoundRatio:
    log_ratio: float
    """ln(variant / baseline)."""
    variance: float
    """Of `log_ratio`, from the spread of the round's own steps."""
    baseline_s: float = math.nan
    """The baseline's step time in the turns that `log_ratio` rests on."""
    untrimmed: "RoundRatio | None" = None
    """The same from total times."""

    @property
    def variant_s(self) -> float:
        return self.baseline_s * math.exp(self.log_ratio)


@dataclass(frozen=True)
class Estimate:
    improvement_pct: float
    ci_low_pct: float | None
    ci_high_pct: float | None
    rounds: int
    baseline_s: float = math.nan
    variant_s: float = math.nan
    uneven: bool = False
    """The steps differ by design, so the figures rest on total times."""


def round_ratio(baseline_s: Sequence[float], variant_s: Sequence[float]) -> RoundRatio:
    """Return the trimmed mean of the turns' log ratios, with Tukey and McLaughlin's variance."""
    baseline, variant = np.asarray(baseline_s, float), np.asarray(variant_s, float)
    ratios = np.log(variant / baseline)
    count = len(ratios)
    if count == 1:
        return RoundRatio(float(ratios[0]), 0.0, float(baseline[0]))
    cut = int(_TRIM * count)
    kept = np.argsort(ratios)[cut : count - cut]
    squares = float(np.clip(ratios, ratios[kept[0]], ratios[kept[-1]]).var()) * count
    baseline_mean, variant_mean = float(baseline.mean()), float(variant.mean())
    residuals = variant / variant_mean - baseline / baseline_mean
    return RoundRatio(
        float(ratios[kept].mean()),
        squares / (len(kept) * (len(kept) - 1)),
        math.exp(np.log(baseline[kept]).mean()),
        RoundRatio(
            math.log(variant_mean / baseline_mean), float(residuals.var()) / (count - 1), baseline_mean
        ),
    )


def early_looks(max_rounds: int) -> list[int]:
    """Return the round counts at which a measurement may stop early: 3, 4, 6, 9, 13, ..."""
    looks, rounds = [], MIN_ROUNDS
    while rounds < max_rounds - 1:
        looks.append(rounds)
        rounds = rounds * 3 // 2
    return looks


def estimate(rounds: Sequence[RoundRatio], max_rounds: int, *, last: bool) -> Estimate:
    """Estimate the gain so far. Unless this is the `last` look, it must be one of `early_looks`."""
    used = ratios_in_use(rounds)
    count = len(used)
    centre, _ = _mean_and_variance([ratio.log_ratio for ratio in used])
    low = high = None
    if count >= MIN_ROUNDS:
        looks = early_looks(max_rounds)
        alpha = _ALPHA if not looks else _ALPHA / 2 if last else _ALPHA / 2 / len(looks)
        half = _half_width(_round_variance(used), count, alpha)
        low, high = gain_pct_of(centre + half), gain_pct_of(centre - half)
    # Geometric, so that the two times give exactly the gain.
    baseline_s = math.exp(math.fsum(math.log(ratio.baseline_s) for ratio in used) / count)
    variant_s = baseline_s * math.exp(centre)
    return Estimate(gain_pct_of(centre), low, high, count, baseline_s, variant_s, uneven=used is not rounds)


def ratios_in_use(rounds: Sequence[RoundRatio]) -> Sequence[RoundRatio]:
    """Return `rounds` themselves, or their untrimmed forms if the steps are uneven."""
    untrimmed = [ratio.untrimmed or ratio for ratio in rounds]
    gaps = [total.log_ratio - ratio.log_ratio for total, ratio in zip(untrimmed, rounds, strict=True)]
    gap, variance = _mean_and_variance(gaps)
    return untrimmed if abs(gap) > max(_UNEVEN_GAP, _UNEVEN_T * math.sqrt(variance / len(gaps))) else rounds


def rounds_to_settle(rounds: Sequence[RoundRatio], min_effect_pct: float) -> int | None:
    """Find the fewest rounds like these with which three measurements in four would reach a verdict.

    A measurement stays open if its gain is too large for `equivalent` and too small for `faster` or `slower`.
    The new gain is taken to scatter round this one by the errors of both.
    """
    used = ratios_in_use(rounds)
    centre, _ = _mean_and_variance([ratio.log_ratio for ratio in used])
    variance, least = _round_variance(used), min_effect_pct / 100
    for count in range(MIN_ROUNDS, _MOST_ROUNDS + 1):
        half = _half_width(variance, count, _ALPHA / 2)
        below = NormalDist(centre, math.sqrt(variance / len(used) + variance / count) or 1e-12).cdf
        low, high = max(0.0, least - half), max(least, half)
        if below(high) - below(low) + below(-low) - below(-high) <= _STAYS_OPEN:
            return count
    return None


@cache
def student_quantile(degrees: int, probability: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))


def _round_variance(rounds: Sequence[RoundRatio]) -> float:
    _, between = _mean_and_variance([ratio.log_ratio for ratio in rounds])
    # A few rounds can agree by luck, but not truly better than their own steps allow.
    return max(between, math.fsum(ratio.variance for ratio in rounds) / len(rounds))


def _half_width(variance: float, count: int, alpha: float) -> float:
    return student_quantile(count - 1, 1 - alpha / 2) * math.sqrt(variance / count)


def _mean_and_variance(values: Sequence[float]) -> tuple[float, float]:
    mean = math.fsum(values) / len(values)
    return mean, math.fsum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)


def gain_pct_of(log_ratio: float) -> float:
    return -100 * math.expm1(min(log_ratio, 50)) + 0.0
