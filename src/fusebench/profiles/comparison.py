"""The differences between two analyses."""

import statistics
from collections.abc import Sequence
from itertools import compress

from msgspec.structs import asdict, replace

from fusebench.errors import InputError
from fusebench.profiles import alignment
from fusebench.profiles.comparison_tables import (
    OPS,
    OUTSIDE,
    VIEWS,
    WALL,
    Pair,
    change,
    compare_table,
    largest_first,
)
from fusebench.profiles.results import (
    LARGEST_CALLS,
    Analysis,
    Change,
    DeviceProfile,
    ProfileComparison,
    Replacement,
    Spread,
    TypicalStep,
)

_WATERFALL_OPS = 12
_SPREAD_STEPS = 3
# Operators that both sides have tell how much work each holds, if they take this share of the time.
_SHARED_SHARE = 0.8


def _pairs(baseline: Analysis, variant: Analysis) -> tuple[list[Pair], list[str]]:
    if len(baseline.devices) == len(variant.devices) == 1:
        return [Pair(baseline.devices[0], variant.devices[0])], []
    ranked = all(
        len({device.rank for device in side.devices} - {None}) == len(side.devices)
        for side in (baseline, variant)
    )
    before, after = (
        {device.rank if ranked else (device.rank, device.device_id): device for device in side.devices}
        for side in (baseline, variant)
    )
    pairs = [Pair(device, after[key]) for key, device in before.items() if key in after]
    if not pairs:
        labels = ["; ".join(device.label for device in side.devices) for side in (baseline, variant)]
        raise InputError(
            f"{baseline.source} ({labels[0]}) and {variant.source} ({labels[1]}) have no rank in common. "
            "Give the folder of one rank for each."
        )
    gaps = [
        f"The {role} has no {device.label}; it is left out."
        for role, own, other in (("variant", after, before), ("baseline", before, after))
        for key, device in other.items()
        if key not in own
    ]
    return pairs, gaps


def _waterfall(pairs: Sequence[Pair], per_step: bool) -> list[tuple[str, float]]:
    """Split the difference into parts that add up to it. What no operator explains is a part too."""
    pairs = [pair for pair in pairs if all(device.all_steps for device in pair)] or pairs
    overall = {row.name: row for row in compare_table(VIEWS["overall"], pairs, per_step)}
    whole = all(device.ops_whole for pair in pairs for device in pair)
    work = largest_first(compare_table(OPS, pairs, per_step))
    if not work or any(row.delta is None for row in work):
        work = largest_first(compare_table(VIEWS["classes"], pairs, per_step))
    if not whole or any(row.delta is None for row in work):
        work = []
    parts = [(row.name, row.delta or 0) for row in work[:_WATERFALL_OPS]]
    parts.append(("Other operators", sum(row.delta or 0 for row in work[_WATERFALL_OPS:])))
    if overall:
        timed = WALL in overall and all(device.walls_us for pair in pairs for device in pair)
        whole_step = overall[WALL if timed else "Step"]
        start, end = whole_step.baseline or 0, whole_step.variant or 0
        rest = (overall["Computing"].delta or 0) - sum(delta for _, delta in parts)
        parts.append(("Overlap of operators" if work else "Other computing", rest))
        parts += [
            (name, overall[name].delta or 0) for name in ("Exposed communication", "Free", *[OUTSIDE] * timed)
        ]
    elif work:
        start, end = sum(row.baseline or 0 for row in work), sum(row.variant or 0 for row in work)
    else:
        return []
    return [("Baseline", start), *(part for part in parts if abs(part[1]) >= 5e-5), ("Variant", end)]


def _aligned_calls(a: TypicalStep, b: TypicalStep, pairs: list[tuple[int, int]]) -> list[Change]:
    rows, i, j = [], 0, 0
    for next_i, next_j in [*pairs, (len(a.names), len(b.names))]:
        rows += [
            change(a.names[at], a.shapes[at], (1, 0), (a.durations_us[at], 0)) for at in range(i, next_i)
        ]
        rows += [
            change(b.names[at], b.shapes[at], (0, 1), (0, b.durations_us[at])) for at in range(j, next_j)
        ]
        if next_i < len(a.names):
            times = a.durations_us[next_i], b.durations_us[next_j]
            rows.append(change(a.names[next_i], a.shapes[next_i], (1, 1), times))
        i, j = next_i + 1, next_j + 1
    return rows


def _calls(pairs: Sequence[Pair], notes: list[str]) -> tuple[list[Replacement], list[Change]]:
    """Find the replacements on every rank, and align the calls of the first rank that allows it."""
    merged: dict[tuple[tuple[str, ...], tuple[str, ...]], Replacement] = {}
    calls: list[Change] = []
    uneven = False
    for pair in pairs:
        a, b = (device.typical_step for device in pair)
        marked = {(bool(device.steps), device.phase) for device in pair}
        if not (
            a and b and pair.keyed_alike and len(marked) == 1 and all(device.ops_whole for device in pair)
        ):
            continue
        matched = alignment.align(a, b)
        found = alignment.replacements(
            a, b, matched, 1 if pair.baseline.steps else pair.baseline.step_count or 1
        )
        if not pair.baseline.steps:
            # Without marks, more calls of the same kinds are a longer loop, and replace nothing.
            shared = set(a.names) & set(b.names)
            found = [row for row in found if (row.before and row.after) or {*row.before, *row.after} - shared]
        calls = calls or _aligned_calls(a, b, matched)
        uneven |= bool(found) and any(
            step.covers_steps < len(device.steps) for device, step in zip(pair, (a, b), strict=True)
        )
        for row in found:
            key = tuple(row.before), tuple(row.after)
            here = replace(row, where=[pair.baseline.label] * (len(pairs) > 1))
            merged[key] = _added(merged[key], here) if key in merged else here
    if uneven:
        notes.append("Steps differ in their calls. Replacements are those of the commonest kind of step.")
    return sorted(merged.values(), key=lambda row: -row.saving_us), calls


def _added(row: Replacement, other: Replacement) -> Replacement:
    sums = {name: getattr(row, name) + getattr(other, name) for name in (*alignment.FIGURES, "where")}
    return replace(row, **sums)


def _spread(devices: Sequence[DeviceProfile]) -> Spread | None:
    """Describe the slowest rank's steps. A rank whose wall time is unknown may be the slowest."""
    devices = [device for device in devices if not device.started_early]
    if not devices or not all(device.walls_us for device in devices):
        return None
    slowest = max(devices, key=lambda device: device.step_wall_us or 0)
    walls = slowest.walls_us
    spread = (min, statistics.median, max, statistics.stdev) if len(walls) >= _SPREAD_STEPS else ()
    return Spread(slowest.label, len(walls), statistics.fmean(walls), *(figure(walls) for figure in spread))


def _spread_note(before: Spread | None, after: Spread | None) -> list[str]:
    ranges = [
        (spread.min_us, spread.max_us)
        for spread in (before, after)
        if spread and spread.min_us and spread.max_us
    ]
    if len(ranges) < 2:
        return []
    (low, high), (new_low, new_high) = ranges
    overlap = ", so they overlap" if low <= new_high and new_low <= high else ""
    return [
        f"Steps take {low:,.0f} to {high:,.0f} us before and {new_low:,.0f} to {new_high:,.0f} us "
        f"after{overlap}. One capture a side is not a verdict: `fusebench run` gives one."
    ]


def _phases(pairs: Sequence[Pair]) -> list[Change]:
    """Compare the step of each phase of a model server, on each side's slowest rank."""
    before, after = (
        {phase.name: phase for phase in max(side, key=lambda device: device.step_wall_us or 0).phases}
        for side in zip(*pairs, strict=True)
    )
    rows = []
    for name in before | after:
        sides = before.get(name), after.get(name)
        batches = " to ".join(dict.fromkeys(f"{phase.batch:.3g}" for phase in sides if phase))
        counts = [len(phase.steps) if phase else 0 for phase in sides]
        rows.append(change(name, batches, counts, [phase.wall_us if phase else None for phase in sides]))
    return rows


def _unlike_work(pairs: Sequence[Pair], per_step: bool, ops: Sequence[Change]) -> str | None:
    """Say why the two sides' times are not those of the same work, if they are not."""
    a, b = pairs[0]
    if a.phase != b.phase and a.phase and b.phase:
        return f"The baseline's steps are {a.phase}, and the variant's are {b.phase}."
    shared = [row for row in ops if row.baseline_count and row.variant_count]
    if per_step or not shared:
        return None
    ratios = [(row.variant_count or 0) / (row.baseline_count or 1) for row in shared]
    tell = all(
        sum(getattr(row, side) or 0 for row in shared)
        >= _SHARED_SHARE * sum(getattr(row, side) or 0 for row in ops)
        for side in ("baseline", "variant")
    )
    if tell and (min(ratios) > 1 or max(ratios) < 1):
        return (
            f"The captures mark no steps, and the variant's has {statistics.median(ratios):.3g} times the "
            "calls of the baseline's. Compare the time of a call, or mark the steps."
        )
    return None


def _in_steps(device: DeviceProfile) -> DeviceProfile:
    return replace(device, **asdict(device.in_steps)) if device.in_steps else device


def _caveats(pairs: Sequence[Pair], per_step: bool) -> list[str]:
    a, b = pairs[0]
    notes = []
    if a.ops is not None and b.ops is not None and not pairs[0].keyed_alike:
        how = (
            f"are {a.kind} and {b.kind}"
            if a.kind != b.kind
            else f"name kernels by {a.op_key} and by {b.op_key}"
        )
        notes.append(
            f"The two profiles {how}, so an absent operator is unknown, not 0. "
            "Compare by class or by operator."
        )
    before, after = ({"chip": device.chip, **device.setup} for device in (a, b))
    if differ := [key for key, value in before.items() if value and after.get(key) not in (None, value)]:
        listed = "; ".join(f"{key} {before[key]} and {after[key]}" for key in differ)
        notes.append(f"The captures were made differently, which moves times by itself: {listed}.")
    if a.phase and a.phase == b.phase and round(a.phases[0].batch) != round(b.phases[0].batch):
        notes.append(
            f"A {a.phase} step has {a.phases[0].batch:.3g} requests before and {b.phases[0].batch:.3g} "
            "after, which moves times by itself."
        )
    if a.rank != b.rank and None not in (a.rank, b.rank):
        notes.append(f"Rank {a.rank} of the baseline is compared with rank {b.rank} of the variant.")
    if not per_step:
        notes.append(
            "A capture has no step marks, so figures are totals, and comparable only for equal work."
        )
    if len(pairs) > 1:
        notes.append(
            f"Times are summed over {len(pairs)} ranks or devices. The headline is the slowest one's."
        )
    if any(untimed := [not all(device.all_steps for device in pair) for pair in pairs]) and not all(untimed):
        listed = "; ".join(pair.baseline.label for pair in compress(pairs, untimed))
        notes.append(f"The parts of the step leave out {listed}, where a side's are unknown.")
    for pair in pairs:
        if any(device.ops is None for device in pair):
            notes.append(
                f"Operators of {pair.baseline.label} cannot be compared: a side has no kernel table."
            )
    return notes


def compare_analyses(baseline: Analysis, variant: Analysis) -> ProfileComparison:
    pairs, gaps = _pairs(baseline, variant)
    counts = [[device.step_count for device in side] for side in zip(*pairs, strict=True)]
    per_step = all(counts[0] + counts[1])
    op_totals = largest_first(compare_table(OPS, pairs, per_step=False))
    unlike = _unlike_work(pairs, per_step, op_totals)
    notes = _caveats(pairs, per_step)
    if unlike:
        per_step = False
        notes.insert(0, unlike)
    for role, side in (("Baseline", baseline), ("Variant", variant)):
        gaps += [f"{role}: {gap}" for gap in side.gaps]
        notes += [f"{role}: {note}" for note in side.notes]
    before, after = (None if unlike else _spread(side) for side in zip(*pairs, strict=True))
    notes += _spread_note(before, after)
    stepped = [Pair(*map(_in_steps, pair)) for pair in pairs] if per_step else pairs
    tables = {name: compare_table(view, stepped, per_step) for name, view in VIEWS.items()}
    if unlike:
        del tables["overall"], tables["path"]
    elif not (before and after):
        tables["overall"] = [row for row in tables["overall"] if row.name not in (WALL, OUTSIDE)]
    tables = {
        name: rows if name == "overall" else largest_first(rows) for name, rows in tables.items() if rows
    }
    if all(pair.keyed_alike or pair.baseline.kind != pair.variant.kind for pair in pairs):
        tables.pop("kernel_names", None)
    replacements, calls = _calls(pairs, notes)
    by_size = sorted(range(len(calls)), key=lambda at: -max(calls[at].baseline or 0, calls[at].variant or 0))
    steps = [max(filter(None, side), default=None) for side in counts]
    return ProfileComparison(
        baseline=baseline,
        variant=variant,
        ranks=list(dict.fromkeys(pair.baseline.rank for pair in pairs)),
        baseline_steps=steps[0],
        variant_steps=steps[1],
        per_step=per_step,
        op_totals=op_totals,
        tables=tables,
        waterfall=[] if unlike else _waterfall(stepped, per_step),
        replacements=replacements,
        aligned_calls=[calls[at] for at in sorted(by_size[:LARGEST_CALLS])],
        aligned_call_count=len(calls),
        walls=(before, after),
        phases=_phases(pairs),
        not_compared=unlike,
        gaps=gaps,
        notes=notes,
    )
