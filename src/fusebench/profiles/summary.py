"""From a profile's tables to the figures of one of its devices."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import asdict, replace

from fusebench.profiles import names, pipes, step_time
from fusebench.profiles.accounting import account
from fusebench.profiles.links import traffic
from fusebench.profiles.memory import summarize_memory
from fusebench.profiles.path_summary import named_pieces, path_lane, summarize_path
from fusebench.profiles.phases import split_phases
from fusebench.profiles.results import LARGEST_CALLS, DeviceProfile, SlowCall, Sums, Total, Track, TypicalStep
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    KERNEL,
    UNKNOWN,
    Array,
    Profile,
    Table,
    Tasks,
    is_timed,
    mapped,
    op_keys,
    origin_ns,
    starts_with,
    task_lanes,
)
from fusebench.profiles.totals import host_totals, range_totals, totals

LANE_SLICES = 1000
MAX_ALIGNED_CALLS = 30_000
_HEAT_ROWS, _HEAT_COLUMNS, _HEAT_STEPS = 15, 40, 200
_STRAY_SHARE = 0.001
_HOST_TABLES = ("operators", "modules", "api")


def as_tasks(operators: Table, durations: pd.Series) -> Table:
    """Put a host's operators in the place of a device's kernels. Rows keep their index."""
    shared = ("name", "shapes", "dtypes", "count", "start_ns", "step")
    columns = {column: operators[column] for column in shared}
    columns["path_us"] = durations * (operators.path_us / operators.duration_us).mask(durations == 0, 0)
    return Tasks(duration_us=durations, stream=operators.thread, **columns).set_axis(operators.index)


def calls_in_order(profile: Profile) -> Table:
    """List kernels, or a host's outermost operators: stream by stream from the busiest, then by time."""
    if profile.platform == "cpu":
        outer = profile.operators[profile.operators.outermost]
        calls = as_tasks(outer, outer.duration_us)
    else:
        calls = profile.tasks[profile.tasks.kind == KERNEL]
    if not is_timed(calls):
        return Tasks()
    streams, _ = pd.factorize(calls.stream)
    return calls.iloc[np.lexsort((calls.start_ns, streams, -np.bincount(streams)[streams]))]


def kernels_of(profile: Profile) -> Table:
    """Return the kernels, or on a host its operators with their self times."""
    if profile.platform == "cpu":
        return as_tasks(profile.operators, profile.operators.self_us)
    return profile.tasks[profile.tasks.kind == KERNEL]


def summarize(profile: Profile, source: str) -> DeviceProfile:
    """Work out the figures of the one device whose rows `profile` holds."""
    account(profile)
    on_host, tasks = profile.platform == "cpu", profile.tasks
    if implausible := pipes.discard_implausible(tasks):
        profile.notes.append(implausible)
    kernels = kernels_of(profile)
    phases = split_phases(profile, kernels)
    listed = not kernels.empty if on_host else profile.has_kernel_table
    typed = bool((kernels.op_type != "").any()) or kernels.empty
    keys, steps = op_keys(kernels), step_time.counted_steps(profile)
    times = step_time.step_times(profile.step_trace)
    all_steps = step_time.summed(times)
    single = kernels if on_host else tasks[tasks.kind != COPY]
    single = single if (single["count"] == 1).all() else Tasks()
    on_device = listed and not on_host
    walls = (profile.step_trace if times else profile.steps[profile.steps.step.isin(steps)]).wall_us.dropna()
    _note_steps(profile, kernels, steps, len(walls))
    sums = _sums(profile, kernels)
    pieces = named_pieces(profile) if len(profile.path) else profile.path
    origin = origin_ns(profile)
    timeline, timeline_cut = _timeline(profile, pieces, origin)
    return DeviceProfile(
        kind="host" if profile.platform == "cpu" else profile.platform,
        rank=profile.rank,
        device_id=profile.device_id,
        chip=profile.chip,
        setup=profile.setup,
        source=source,
        steps=steps,
        step_count=len(steps) or None,
        marked_step_us=float(profile.steps.duration_us.mean()) if len(profile.steps) else None,
        op_key=None if not listed else "type" if typed else "name",
        ops_whole=listed and (profile.host_whole if on_host else profile.kernels_whole),
        kernel_count=int(kernels["count"].sum()) if on_device else None,
        kernel_total_us=round(float(kernels.duration_us.sum()), 4) if on_device else None,
        step_times=times,
        all_steps=all_steps,
        host_whole=profile.host_whole,
        ranges=range_totals(profile.ranges, Tasks() if on_host else kernels),
        memory=summarize_memory(profile.memory, profile.allocations),
        pipes_by_core=pipes.utilisation(kernels, kernels.core),
        pipes_by_type=pipes.utilisation(kernels, keys),
        bottleneck=pipes.bottleneck(all_steps, kernels[~kernels.step.isin(profile.left_out_steps)], on_host),
        call_count=len(single),
        largest_calls=_largest_calls(single, origin),
        timeline=timeline,
        timeline_cut=timeline_cut,
        heat=_heat(kernels, keys, steps),
        step_wall_us=float(walls.mean()) if len(walls) else None,
        walls_us=walls.tolist(),
        critical_path=summarize_path(pieces, origin),
        in_steps=_in_steps(profile, steps, sums),
        phases=phases,
        **asdict(sums),
    )


def _note_steps(profile: Profile, kernels: Table, steps: list[int], walls: int) -> None:
    if empty := sorted(set(profile.empty_steps) & set(step_time.step_numbers(profile))):
        what = "operator" if profile.platform == "cpu" else "device record"
        listed = ", ".join(map(str, empty[:10])) + ", …" * (len(empty) > 10)
        profile.notes.append(f"No {what} in step {listed}: left out of all figures for a step.")
    outside = kernels.duration_us[(kernels.step == UNKNOWN) & (kernels.start_ns != UNKNOWN)].sum()
    if steps and outside > _STRAY_SHARE * kernels.duration_us.sum():
        profile.notes.append(
            f"{outside:,.1f} us of operators lie outside every step. They count in totals, "
            "but in no figure for a step."
        )
    if walls and profile.steps.empty:
        profile.notes.append(
            "The capture has none of the host's step marks, so a step's wall time runs from its first task "
            "to the next step's, and the last step has none."
        )


def _sums(profile: Profile, kernels: Table) -> Sums:
    host: dict[str, Any] = {name: host_totals(getattr(profile, name)) for name in _HOST_TABLES}
    return Sums(**_task_sums(profile, kernels), traffic=traffic(profile.transfers), **host)


def _task_sums(profile: Profile, kernels: Table) -> dict[str, Any]:
    on_host, tasks, keys = profile.platform == "cpu", profile.tasks, op_keys(kernels)
    work, copies = tasks["count"][tasks.kind != COPY], tasks[tasks.kind == COPY]
    has_rows = not on_host and len(work) > 0 and bool((work == 1).all())
    listed = not kernels.empty if on_host else profile.has_kernel_table
    return {
        "ops": totals(kernels, keys) if listed else None,
        "by_shape": totals(kernels, keys, kernels.shapes) if (kernels.shapes != "").any() else [],
        "by_name": totals(kernels, kernels.name) if has_rows else [],
        "by_core": totals(kernels, kernels.core) if (kernels.core != "").any() else [],
        "by_class": totals(kernels, classes_of(kernels)),
        "collectives": _collectives(profile, has_rows and listed),
        "copies": totals(copies, copies.name),
    }


def _in_steps(profile: Profile, steps: list[int], sums: Sums) -> Sums | None:
    """Sum again the tables that have rows of no counted step. Statistics are of all steps."""
    cut = {}
    for name in ("tasks", "transfers", *_HOST_TABLES) if steps else ():
        table = getattr(profile, name)
        kept = table.step.isin(steps)
        if name == "transfers" or not is_timed(table):
            kept |= table.step == UNKNOWN
        if not kept.all():
            cut[name] = table[kept]
    if not cut:
        return None
    within = replace(profile, **cut)
    changed: dict[str, Any] = {name: host_totals(cut[name]) for name in _HOST_TABLES if name in cut}
    if "transfers" in cut:
        changed["traffic"] = traffic(within.transfers)
    if cut.keys() & {"tasks", "transfers", "operators" if profile.platform == "cpu" else "tasks"}:
        changed |= _task_sums(within, kernels_of(within))
    return replace(sums, **changed)


def classes_of(kernels: Table) -> Array:
    own, by_operator = mapped(op_keys(kernels), names.class_of), mapped(kernels.operator, names.class_of)
    # A library's kernel names say less than the operator that launched them.
    unknown = (own == names.OTHER) & ~mapped(kernels.name, names.is_descriptive, bool)
    unknown &= starts_with(kernels.operator, "aten::")
    vague = (kernels.op_type == "").to_numpy() & (unknown | (own == names.MATMUL))
    return np.where(vague & mapped(by_operator, names.HEAVY.__contains__, bool), by_operator, own)


def _collectives(profile: Profile, has_rows: bool) -> list[Total] | None:
    calls = profile.tasks[profile.tasks.kind == COLLECTIVE]
    if calls.empty:
        listed = profile.transfers[profile.transfers.duration_us >= 0]
        calls = Tasks(op_type=mapped(listed.name, names.collective_type), duration_us=listed.duration_us)
    return totals(calls, calls.op_type) if len(calls) or (has_rows and profile.kernels_whole) else None


def _largest_calls(calls: Table, origin: int) -> list[SlowCall]:
    top = calls.nlargest(LARGEST_CALLS, "duration_us")
    starts = ((top.start_ns - origin) / 1000).tolist() if is_timed(calls) else [None] * len(top)
    steps = [None if step == UNKNOWN else step for step in top.step.tolist()]
    durations = top.duration_us.round(4).tolist()
    name, op_type, shapes, operator, module = (
        top[key].tolist() for key in ("name", "op_type", "shapes", "operator", "module")
    )
    return list(map(SlowCall, name, op_type, shapes, steps, starts, durations, operator, module))


def _timeline(profile: Profile, path: Table, origin: int) -> tuple[list[Track], bool]:
    """Return the longest slices of each lane, and whether there are more."""
    outer = profile.operators[profile.operators.outermost]
    lanes = {"Host operators": as_tasks(outer, outer.duration_us), **task_lanes(profile.tasks)}
    lanes = {name: calls for name, calls in lanes.items() if is_timed(calls)}
    drawn = [path_lane(path, origin, LANE_SLICES)] if len(path) else []
    for name, calls in lanes.items():
        kept = calls.nlargest(LANE_SLICES, "duration_us").sort_index()
        labels = mapped(op_keys(kept), names.shortened).tolist()
        starts = ((kept.start_ns - origin) / 1000).tolist()
        shapes = mapped(kept.shapes, names.shortened).tolist()
        drawn.append(Track(name, labels, starts, kept.duration_us.round(3).tolist(), shapes=shapes))
    return drawn, any(len(calls) > LANE_SLICES for calls in lanes.values())


def _heat(kernels: Table, keys: pd.Series, steps: list[int]) -> list[tuple[str, list[float]]]:
    if not is_timed(kernels):
        return []
    if 1 < len(steps) <= _HEAT_STEPS:
        width, columns = len(steps), np.searchsorted(steps, kernels.step)
        durations = np.where(kernels.step.isin(steps), kernels.duration_us, 0)
    else:
        since = kernels.start_ns - kernels.start_ns.min()
        width, durations = _HEAT_COLUMNS, kernels.duration_us
        columns = (since / (since.max() + 1) * width).astype(np.int64).clip(0, width - 1)
    calls = pd.DataFrame({"key": keys, "column": columns, "us": durations})
    cells = calls.groupby(["key", "column"], observed=True).us.sum()
    grid = cells.unstack(fill_value=0.0).reindex(columns=range(width), fill_value=0.0)
    top = grid.loc[grid.sum(axis=1).nlargest(_HEAT_ROWS).index].round(2)
    return list(zip(top.index, top.to_numpy().tolist(), strict=True))


def typical_step(profile: Profile) -> TypicalStep | None:
    calls = calls_in_order(profile)
    keys = op_keys(calls)
    codes, _ = pd.factorize(keys)
    groups = sorted(calls.groupby("step").indices.items())
    alike = defaultdict(list)
    for _, rows in [
        group for group in groups if group[0] not in (UNKNOWN, *profile.left_out_steps)
    ] or groups:
        alike[codes[rows].tobytes()].append(rows)
    if not alike:
        return None
    rows = np.stack(max(alike.values(), key=len))
    if rows.shape[1] > MAX_ALIGNED_CALLS:
        profile.notes.append(f"A step has more than {MAX_ALIGNED_CALLS:,} calls, so calls are not aligned.")
        return None
    means = calls.duration_us.to_numpy()[rows].mean(axis=0)
    return TypicalStep(
        keys.iloc[rows[0]].tolist(), calls.shapes.iloc[rows[0]].tolist(), means.tolist(), len(rows)
    )
