"""Each operator's saving, with an interval that allows for how many operators there are.

As in the timing, the unit of repetition is the round, since a process has a bias of its own. A round gives
one saving for each operator: the trimmed mean of the differences between steps that were recorded in turns.

The intervals hold together with 95% confidence (Bonferroni, with weights). Half of the error is shared by the
operators whose calls differ between the sides, and half by the others. Within each half an operator's part
follows its time. Neither choice looks at the differences.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fusebench.profiles.explaining.steps import StepProfile
from fusebench.profiles.tables import Array
from fusebench.result import OperatorSaving

_ALPHA = 0.05
# A round has few steps, and two of them may well be preempted.
_TRIM = 1 / 3
_LEAST_ROUNDS = 3
# Of a measured saving.
_ACCOUNTED = 0.5

Sides = tuple[Sequence[StepProfile], Sequence[StepProfile]]
"""One round's profiles of the baseline and of the variant, in the order of their turns."""


@dataclass(frozen=True)
class Savings:
    operators: list[OperatorSaving]
    """Largest first."""
    means: pd.DataFrame
    """By operator: baseline_count, variant_count, baseline_us and variant_us, for a step."""
    total: OperatorSaving
    """Of all operators together, with a plain 95% interval."""

    def settles(self, measured_us: float) -> bool:
        """Tell whether the named operators account for a measured saving, or all together cannot."""
        named_us = sum(operator.saving_us for operator in self.operators if operator.resolved)
        ends_us = self.total.ci_low_us, self.total.ci_high_us
        return named_us / measured_us >= _ACCOUNTED or all(
            end_us is not None and end_us / measured_us < _ACCOUNTED for end_us in ends_us
        )


def savings(rounds: Sequence[Sides], uneven: bool = False) -> Savings:
    """Estimate each operator's saving, with its interval.

    Steps that differ by design are not trimmed. `uneven` says that the timing found them so.
    """
    types = sorted(
        {
            name
            for sides in rounds
            for side in sides
            for recording in side
            for name in recording.operators["op_type"]
        }
    )
    times, counts = (
        [[_by_step(side, types, what) for side in sides] for sides in rounds] for what in ("us", "count")
    )
    steady = not uneven and all((side == side[0]).all() for sides in counts for side in sides)
    # The last column is the whole step.
    paired = [
        [np.column_stack([side, side.sum(axis=1)])[: min(map(len, sides))] for side in sides]
        for sides in times
    ]
    centres, variances = zip(*(_centre(before - after, steady) for before, after in paired), strict=True)
    saving = np.mean(centres, axis=0)
    count_before, count_after = (np.concatenate(side).mean(axis=0) for side in zip(*counts, strict=True))
    before = np.mean([_centre(sides[0], steady)[0] for sides in paired], axis=0)[:-1]
    before = np.where(count_after == 0, saving[:-1], np.where(count_before == 0, 0, before))
    after = np.maximum(before - saving[:-1], 0)
    half = np.full(len(saving), np.nan)
    if len(rounds) >= _LEAST_ROUNDS:
        alphas = np.append(_alphas(np.maximum(before, after), ~np.isclose(count_before, count_after)), _ALPHA)
        # A few rounds can agree by luck, but not truly better than their own steps allow.
        variance = np.maximum(np.var(centres, axis=0, ddof=1), np.mean(variances, axis=0))
        half = -stdtrit(len(rounds) - 1, alphas / 2) * np.sqrt(variance / len(rounds))
    *rows, total = map(_row, [*types, "all"], saving.tolist(), half.tolist())
    means = {
        "baseline_count": count_before,
        "variant_count": count_after,
        "baseline_us": before,
        "variant_us": after,
    }
    return Savings(sorted(rows, key=lambda row: -abs(row.saving_us)), pd.DataFrame(means, types), total)


def _by_step(recordings: Sequence[StepProfile], types: Sequence[str], what: str) -> Array:
    """Tabulate a figure with a row for each step and a column for each operator."""
    tables = [np.zeros((recording.step_count, len(types))) for recording in recordings]
    for table, recording in zip(tables, recordings, strict=True):
        rows = recording.operators
        columns = np.searchsorted(types, rows["op_type"].tolist())
        np.add.at(table, (rows["step"].to_numpy(), columns), rows[what].to_numpy())
    return np.concatenate(tables)


def _centre(values: Array, trimmed: bool) -> tuple[Array, Array]:
    """Return each column's mean, and that mean's variance (Tukey and McLaughlin's where it is trimmed)."""
    count = len(values)
    cut = int(_TRIM * count) if trimmed else 0
    kept = np.sort(values, axis=0)[cut : count - cut]
    squares = np.clip(values, kept[0], kept[-1]).var(axis=0) * count
    return kept.mean(axis=0), squares / max(1, len(kept) * (len(kept) - 1))


def _alphas(sizes: Array, changed: Array) -> Array:
    weights = np.zeros(len(sizes))
    for group in (changed, ~changed):
        if group.any():
            # Half by time and half alike, so that a small operator keeps a chance.
            by_time = sizes[group] / (sizes[group].sum() or 1)
            weights[group] = (by_time + 1 / group.sum()) / 2
    return weights * _ALPHA / 2


def _row(name: str, saving: float, half: float) -> OperatorSaving:
    known = bool(np.isfinite(half))
    return OperatorSaving(
        op_type=name,
        saving_us=round(saving, 3) + 0.0,
        ci_low_us=round(saving - half, 3) if known else None,
        ci_high_us=round(saving + half, 3) if known else None,
        resolved=known and round(abs(saving) - half, 3) > 0,
    )
