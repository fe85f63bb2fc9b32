"""What differs between the runs before a shift and those after it."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusebench.history.records import OpTimes, Run
from fusebench.history.series import Side

_MAX_OPERATORS = 5


@dataclass(frozen=True)
class FactChange:
    what: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class OperatorChange:
    op_type: str
    before_us: float
    after_us: float


def changes_between(before: Run, after: Run) -> list[FactChange]:
    keys = dict.fromkeys([*after.facts, *before.facts])
    pairs = ((key, before.facts.get(key), after.facts.get(key)) for key in keys)
    return [FactChange(*pair) for pair in pairs if pair[1] != pair[2]]


def changes_around(runs: Sequence[Run], at: int) -> list[FactChange]:
    """List what changed with `runs[at]`, then near it or since: noise blurs where a step starts."""
    exact = changes_between(runs[at - 1], runs[at])
    near = changes_between(runs[max(0, at - 3)], runs[-1])
    named = {change.what for change in exact}
    return exact + [change for change in near if change.what not in named]


def operator_changes(
    before: Sequence[Mapping[str, OpTimes]], after: Sequence[Mapping[str, OpTimes]], side: Side
) -> list[OperatorChange]:
    """Find the operators whose median time in a step moved most, where the two groups do not overlap."""
    old, new = _times(before, side), _times(after, side)
    if not old or not new:
        return []
    total = statistics.median(sum(time or 0 for time in run.values()) for run in old)
    changes = []
    for name in sorted({name for run in [*old, *new] for name in run}):
        olds, news = ([t for run in runs if (t := run.get(name, 0.0)) is not None] for runs in (old, new))
        if olds and news and (min(news) > max(olds) or max(news) < min(olds)):
            changes.append(OperatorChange(name, statistics.median(olds), statistics.median(news)))
    changes = [change for change in changes if abs(change.after_us - change.before_us) >= total / 200]
    return sorted(changes, key=lambda change: -abs(change.after_us - change.before_us))[:_MAX_OPERATORS]


def _times(runs: Sequence[Mapping[str, OpTimes]], side: Side) -> list[dict[str, float | None]]:
    times = [{name: getattr(op, f"{side}_us") for name, op in ops.items()} for ops in runs]
    return [run for run in times if any(run.values())]
