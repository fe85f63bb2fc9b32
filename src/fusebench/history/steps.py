"""Has the newest stretch of a series moved to another level, by the measure of the series' own noise?

After each run the newest 3 to 12 values are compared with up to 60 before them by Student's t. A step
must be significant, large enough to matter, and borne out by most of the new values, so that one or two
wild runs are not one. Values are logarithms, which makes every size relative.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fusebench.measure.statistics import student_quantile

MIN_BEFORE = 5
MAX_BEFORE = 60
# The one-sided error rate that each length of stretch may spend, for all of a model's series together.
# Most goes to five runs: a shorter stretch shows only large steps, and a longer one can afford to be strict.
_SPEND = {3: 0.0003, 4: 0.0010, 5: 0.0090, 6: 0.0008, 8: 0.0008, 12: 0.0008}
LOOK_BACK = MAX_BEFORE + max(_SPEND)
MIN_AFTER = min(_SPEND)
# Good news is in no hurry, so it gets less of the budget.
_IMPROVEMENT_SHARE = 0.1
# Real noise has heavier tails than a normal's, so a long past earns no lower bar.
_MAX_DEGREES = 23
_MIN_SERIES = 6
_SETTLED = 20
_WILD_SIGMAS = 5
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class LevelChange:
    at: int
    """The index of the first value on the new level."""
    before: float
    after: float
    noise: float
    """The standard deviation about the two levels."""


def newest_step(
    values: Sequence[float], min_size: float, noisy_series: int = 1, known_noise: float = 0
) -> LevelChange | None:
    """Find the step that ends `values`, if there is one. Higher is worse.

    `values` must start no earlier than the last step found. `noisy_series` are watched side by side and
    share one false-alarm budget. `known_noise` is from before the last step: the few values since then
    may be quiet by luck, and would turn the rest of that same step into a second one.
    """
    for length, spend in _SPEND.items():
        if len(values) - length < MIN_BEFORE:
            break
        step, score = _split(values, length)
        size = step.after - step.before
        if abs(size) < min_size or not _lasts(values[step.at :], step):
            continue
        rate = spend / max(noisy_series, _MIN_SERIES) * (1 if size > 0 else _IMPROVEMENT_SHARE)
        if step.at < _SETTLED and step.noise < known_noise:
            score *= max(step.noise, 1e-12) / known_noise
        if score >= student_quantile(min(len(values) - 2, _MAX_DEGREES), 1 - rate):
            lengths = range(MIN_AFTER, min(2 * max(_SPEND), len(values) - MIN_BEFORE) + 1)
            splits = (_split(values, other) for other in lengths)
            alike = (split for split in splits if (split[0].after - split[0].before) * size > 0)
            return max(alike, key=lambda split: split[1])[0]
    return None


def _split(values: Sequence[float], length: int) -> tuple[LevelChange, float]:
    at = len(values) - length
    old, new = _tamed(values[max(0, at - MAX_BEFORE) : at]), values[at:]
    before, after = statistics.fmean(old), statistics.fmean(new)
    squares = sum((value - before) ** 2 for value in old) + sum((value - after) ** 2 for value in new)
    noise = math.sqrt(squares / (len(old) + len(new) - 2))
    error = max(noise, 1e-12) * math.sqrt(1 / len(old) + 1 / len(new))
    return LevelChange(at, before, after, noise), abs(after - before) / error


def _tamed(values: Sequence[float]) -> Sequence[float]:
    """Drop outliers, which would pass for noise and hide real steps for weeks."""
    centre = statistics.median(values)
    limit = _WILD_SIGMAS * _MAD_TO_SIGMA * statistics.median(abs(value - centre) for value in values)
    kept = [value for value in values if abs(value - centre) <= limit]
    # When many are far out, the series has two levels, and they are its noise.
    return kept if len(values) - len(kept) <= len(values) // 10 else values


def _lasts(new: Sequence[float], step: LevelChange) -> bool:
    size = step.after - step.before
    shares = [(value - step.before) / size for value in new]
    return sum(share > 0.5 for share in shares) >= max(MIN_AFTER, 0.6 * len(new)) and shares[-1] > 0
