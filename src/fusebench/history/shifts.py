"""Shifts: the steps that several of a model's series take together, with what changed at the time."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import TypeAdapter
from sqlalchemy import select

from fusebench.files import plain
from fusebench.history import schema
from fusebench.history.causes import BisectionSummary, Cause, CommitRange, bisected, cause_of, code_around
from fusebench.history.changes import FactChange, OperatorChange, changes_around, operator_changes
from fusebench.history.records import Run, digest
from fusebench.history.series import Point, Series, series_of, to_level, typical
from fusebench.history.steps import LOOK_BACK, MIN_BEFORE, LevelChange, newest_step
from fusebench.history.store import Filter, Store

Status = Literal["open", "accepted", "recovered", "improvement"]

_TIME = ("latency_s", "improvement_pct")
_BLUR_RUNS = 4
_SHARP_SIGMAS = 6
_RUNS_PROFILED = 5


@dataclass(frozen=True)
class Move:
    """The step of one series."""

    series: Series
    before: float
    after: float
    noise_pct: float
    worse: bool
    first_run_id: str
    started_at: str
    found_run_id: str
    found_at: str
    recovered_run_id: str | None = None

    @property
    def is_sharp(self) -> bool:
        before, after = (to_level(self.series.metric, value) for value in (self.before, self.after))
        return 100 * abs(after - before) > _SHARP_SIGMAS * self.noise_pct

    @property
    def change_pct(self) -> float | None:
        """Return the size of the move in percent, or in percentage points for a gain."""
        if self.series.metric == "improvement_pct":
            return self.after - self.before
        return 100 * (self.after / self.before - 1) if self.before else None


@dataclass(frozen=True)
class Shift:
    shift_id: str
    name: str
    setup: str
    device: str | None
    moves: tuple[Move, ...]
    changes: tuple[FactChange, ...]
    operators: tuple[OperatorChange, ...]
    accepted_at: str | None = None
    code: CommitRange | None = None
    """None if the runs recorded no commit."""
    bisected: BisectionSummary | None = None

    @property
    def first(self) -> Move:
        return self.moves[0]

    @property
    def cause(self) -> Cause:
        return cause_of(self.code, self.changes)

    @property
    def slowed(self) -> str | None:
        """Name the variant to bisect: empty for the baseline, and None if no variant could tell."""
        if not (self.code and self.code.good != self.code.bad):
            return None
        slower = [move.series for move in self.moves if move.worse and move.series.metric in _TIME]
        return min((series.variant for series in slower), key=bool, default=None)

    @property
    def status(self) -> Status:
        worse = [move for move in self.moves if move.worse]
        if not worse:
            return "improvement"
        if self.accepted_at:
            return "accepted"
        return "recovered" if all(move.recovered_run_id for move in worse) else "open"


_STORED = TypeAdapter(Shift)


def load_shifts(store: Store, *, name: str | None = None, setup: str | None = None) -> list[Shift]:
    """Load the stored shifts, oldest first."""
    table = schema.shifts
    given = [table.c[key] == value for key, value in (("name", name), ("setup", setup)) if value is not None]
    query = select(table.c.shift).where(*given).order_by(table.c.started_at, table.c.shift_id)
    return [_STORED.validate_python(stored) for stored in store.connection.scalars(query)]


def evidence_runs(store: Store, name: str | None = None) -> set[str]:
    """Find the ids of the runs on each side of every open regression."""
    return {
        run.run_id
        for shift in load_shifts(store, name=name)
        if shift.status == "open"
        for run in store.runs(Filter(setup=shift.setup, until=shift.first.started_at), limit=2)
    }


def note_bisection(store: Store, run: Run) -> None:
    """Give a finished bisection to the shifts whose command it is."""
    asked = [run.facts.get(f"bisect.{key}", "") for key in ("find", "good", "bad", "variant")]
    for shift in load_shifts(store, name=run.name):
        if shift.code and asked == ["slower", shift.code.good, shift.code.bad, shift.slowed]:
            save_shift(store, replace(shift, bisected=bisected(run)))


def save_shift(store: Store, shift: Shift) -> None:
    table = schema.shifts
    row = {"shift_id": shift.shift_id, "name": shift.name, "setup": shift.setup}
    store.connection.execute(table.delete().where(table.c.shift_id == shift.shift_id))
    store.connection.execute(
        table.insert(), row | {"started_at": shift.first.started_at, "shift": plain(shift)}
    )


def forget_shifts(store: Store, gone: Collection[str]) -> None:
    """Drop the open regressions that began and were found in runs that no longer exist."""
    for shift in load_shifts(store):
        ends = (shift.first.first_run_id, shift.first.found_run_id)
        if shift.status == "open" and all(run_id in gone for run_id in ends):
            store.connection.execute(schema.shifts.delete().where(schema.shifts.c.shift_id == shift.shift_id))


def look_for_shifts(store: Store, run: Run, min_shift_pct: float) -> None:
    """Store the shifts that show once `run` is added to the runs before it."""
    recent = store.runs(Filter(setup=run.setup, until=run.started_at), limit=LOOK_BACK)[::-1]
    known = load_shifts(store, setup=run.setup)
    shifts = list(known)
    watched = {series: points for series, points in series_of(recent).items() if points[-1].run == run}
    noisy = sum(len({point.value for point in points}) > 2 for points in watched.values())
    for series, points in watched.items():
        earlier = [move for shift in known for move in shift.moves if move.series == series]
        if any(move.found_at >= run.started_at for move in earlier):
            continue
        level_since = max((move.started_at for move in earlier), default="")
        points = [point for point in points if point.run.started_at >= level_since]
        levels = [to_level(series.metric, point.value) for point in points]
        known_noise = max(earlier, key=lambda move: move.found_at).noise_pct / 100 if earlier else 0
        step = newest_step(levels, math.log1p(min_shift_pct / 100), noisy, known_noise)
        if step:
            move = _move(series, points, step)
            shifts = [_after(shift, move, min_shift_pct) for shift in shifts]
            _add(shifts, _shift(store, move, points, step.at), recent)
    for shift in shifts:
        if shift not in known:
            save_shift(store, shift)


def _move(series: Series, points: Sequence[Point], step: LevelChange) -> Move:
    values = [point.value for point in points]
    return Move(
        series=series,
        before=typical(series.metric, values[: step.at], step.before),
        after=typical(series.metric, values[step.at :], step.after),
        noise_pct=100 * step.noise,
        worse=step.after > step.before,
        first_run_id=points[step.at].run.run_id,
        started_at=points[step.at].run.started_at,
        found_run_id=points[-1].run.run_id,
        found_at=points[-1].run.started_at,
    )


def _shift(store: Store, move: Move, points: Sequence[Point], at: int) -> Shift:
    runs, series = [point.run for point in points], move.series
    operators: list[OperatorChange] = []
    if series.metric in _TIME:
        variant = series.variant or runs[-1].comparisons[0].variant
        before, after = (
            store.operators([run.run_id for run in group[-_RUNS_PROFILED:]], variant)
            for group in (runs[:at], runs[at:])
        )
        operators = operator_changes(before, after, series.side)
    run = runs[at]
    shift_id = digest(run.setup, run.run_id, series.label)[:8]
    changes = tuple(changes_around(runs, at))
    # Where noise blurs the start, a range that is too wide costs a probe, and one too narrow the answer.
    good, bad = (runs[at - 1], run) if move.is_sharp else (runs[max(0, at - 1 - _BLUR_RUNS)], runs[-1])
    code = code_around(good, bad, series.variant) if run.flow == "benchmark" else None
    return Shift(shift_id, run.name, run.setup, run.device, (move,), changes, tuple(operators), code=code)


def _after(shift: Shift, move: Move, min_shift_pct: float) -> Shift:
    """Return `shift`, with the regression that `move` undoes marked as recovered."""

    def undone(old: Move) -> bool:
        if move.worse or not old.worse or old.series != move.series or old.recovered_run_id:
            return False
        metric = move.series.metric
        was, became, now = (to_level(metric, value) for value in (old.before, old.after, move.after))
        allowed = max(math.log1p(min_shift_pct / 100), move.noise_pct / 100)
        return now - was < min(allowed, (became - was) / 2)

    moves = (replace(old, recovered_run_id=move.first_run_id) if undone(old) else old for old in shift.moves)
    return replace(shift, moves=tuple(moves))


def _add(shifts: list[Shift], new: Shift, recent: Sequence[Run]) -> None:
    """Join `new` to the shift that has the same cause, so that one cause is one notification."""
    positions = {run.run_id: at for at, run in enumerate(recent)}
    move = new.first
    for at, shift in reversed(list(enumerate(shifts))):
        if _has_same_cause(shift, move, positions):
            named = {change.what for change in shift.changes}
            shifts[at] = replace(
                shift,
                moves=(*shift.moves, move),
                changes=(*shift.changes, *(change for change in new.changes if change.what not in named)),
                operators=shift.operators or new.operators,
            )
            return
    shifts.append(new)


def _has_same_cause(shift: Shift, move: Move, positions: Mapping[str, int]) -> bool:
    first, found = positions.get(shift.first.first_run_id), positions.get(shift.first.found_run_id)
    if first is None or found is None:
        return False
    if earlier := [old for old in shift.moves if old.series == move.series]:
        return _is_rest_of(earlier[-1], move, positions)
    metrics, start = {old.series.metric for old in shift.moves}, positions[move.first_run_id]
    # A step that towers over its noise starts where it seems to. Any other may be off by several runs.
    sharp = shift.first.is_sharp and move.is_sharp
    if move.series.metric not in metrics and not (move.series.metric in _TIME and metrics & {*_TIME}):
        return abs(start - first) <= (1 if sharp else _BLUR_RUNS)
    if sharp:
        return start == first
    return start <= found + _BLUR_RUNS and positions[move.found_run_id] >= first


def _is_rest_of(old: Move, move: Move, positions: Mapping[str, int]) -> bool:
    """Noise can place a step too early. Its new level is then too low, and the rest shows as another step."""
    if old.is_sharp or old.worse != move.worse or old.first_run_id not in positions:
        return False
    soonest = positions[old.first_run_id] + MIN_BEFORE
    return positions[move.first_run_id] <= max(soonest, positions.get(old.found_run_id, 0))
