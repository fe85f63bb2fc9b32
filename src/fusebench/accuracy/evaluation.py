"""Compares two sides' scores on the user's own examples."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from fusebench.result import Evaluation

_CONFIDENCE = 0.95
# Means of scores such as 0.1 are not exact, and a drop of just the limit must pass.
_SLACK = 1e-9


def compare_scores(baseline: Sequence[float], variant: Sequence[float], max_drop: float) -> Evaluation:
    """Returns both means and the drop, with a paired interval.

    A small set may hold no example on which the sides differ, and a plain interval would then have no width.
    So one loss and one gain of the largest size are added, as Bonett and Price (2012) do for proportions.
    """
    before, after = np.asarray(baseline, np.float64), np.asarray(variant, np.float64)
    drops = before - after
    largest = float(np.abs(drops).max())
    # Scores that are mostly equal move in jumps, as right and wrong do.
    if np.median(np.abs(drops)) == 0:
        largest = max(largest, float(np.ptp(before)) or abs(float(before[0])))
    padded = np.append(drops, [largest, -largest])
    error = float(padded.std(ddof=1)) / math.sqrt(len(padded))
    half = float(stdtrit(len(padded) - 1, (1 + _CONFIDENCE) / 2)) * error
    drop = float(drops.mean())
    low, high = min(drop, float(padded.mean()) - half), max(drop, float(padded.mean()) + half)
    return Evaluation(
        baseline=float(before.mean()),
        variant=float(after.mean()),
        drop=drop,
        ci_low=low,
        ci_high=high,
        examples=len(drops),
        max_drop=max_drop,
        met=drop <= max_drop + _SLACK * largest,
        resolved=high <= max_drop or low > max_drop,
    )


def describe(found: Evaluation) -> str:
    """Says both scores, and whether the examples are enough to resolve the limit."""
    examples = f"{found.examples:,} example{'s' * (found.examples != 1)}"
    said = (
        f"On {examples} the score is {found.variant:.4g} against the reference's {found.baseline:.4g}: "
        f"a drop of {found.drop:.3g} (95% interval {found.ci_low:.2g} to {found.ci_high:.2g}), "
        f"where at most {found.max_drop:g} is allowed."
    )
    return said if found.resolved else f"{said} {too_few(found)}"


def too_few(found: Evaluation) -> str:
    return f"A set of {found.examples:,} examples cannot resolve a drop of {found.max_drop:g}; add more."
