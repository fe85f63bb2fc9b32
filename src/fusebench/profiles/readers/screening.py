"""Rows that can be read, but cannot be true."""

import numpy as np

from fusebench.profiles.names import shortened
from fusebench.profiles.tables import (
    COLLECTIVE,
    KERNEL,
    UNKNOWN,
    Array,
    Profile,
    StepTrace,
    Table,
    end_ns,
    is_timed,
)
from fusebench.render.units import plural

_SECOND_NS = 10**9
_MONTH_NS = 30 * 86_400 * _SECOND_NS
# A spreadsheet keeps 15 digits, which of a timestamp in microseconds since 1970 is 10 us.
_EPOCH_NS, _SHEET_NS = 10**18, 10_000
# Kernels of a graph, or launched as dependents, do overlap a neighbour or two on their stream.
_COVERED_KERNELS = 3
# A duration is damaged only if it is also this many times that of its namesakes, or else of any kernel.
_TIMES_USUAL, _TIMES_ANY = 3, 10
_DEVICE_SYNCS = (
    "cudaDeviceSynchronize",
    "hipDeviceSynchronize",
    "aclrtSynchronizeDevice",
    "aclrtSynchronizeDeviceWithTimeout",
)
_CLOCK_SKEW_NS = 500_000
_MINOR_SHARE = 0.15


def screen(profile: Profile) -> Array:
    """Drop or correct such rows. Return the starts of the kernels whose duration was damaged."""
    for name in ("tasks", "operators", "api", "modules"):
        _drop_bad_timestamps(profile, name)
    if is_timed(profile.tasks) and _are_rounded(profile.tasks):
        profile.tasks = profile.tasks.assign(start_ns=UNKNOWN, launch_ns=UNKNOWN)
        profile.notes.append(
            "A spreadsheet rounded the timestamps to 10 us, so whatever needs them is left out."
        )
    if not is_timed(profile.tasks):
        return np.zeros(0, np.int64)
    _drop_duplicates(profile)
    return _cut_overruns(profile)


def _drop_bad_timestamps(profile: Profile, name: str) -> None:
    """Drop the records whose time cannot be true.

    A record that the device never stamped has a time of 0, or any number. It would stretch its step.
    """
    table = getattr(profile, name)
    starts = table.start_ns.to_numpy()
    real = starts[starts > 0]
    if not len(real):
        return
    first, span = real.min(), np.ptp(real)
    if span < _MONTH_NS and len(real) == len(starts):
        return
    stray = (starts > 0) & (np.abs(starts - np.sort(real)[len(real) // 2]) > _MONTH_NS)
    if first > max(span, _SECOND_NS):
        stray |= starts == 0
    # One blank cell in a long table is damage. Rows of statistics, which all lack a time, are not.
    if name == "tasks" and (starts == UNKNOWN).sum() <= max(1, len(starts) // 100):
        has_timed_kernels = (table.kind.to_numpy()[starts > 0] == KERNEL).sum() > 1
        stray |= (starts == UNKNOWN) & has_timed_kernels
    if stray.any():
        what = plural(stray.sum(), "device task" if name == "tasks" else "host call")
        profile.gaps.append(
            f"Left out {what} whose timestamp is 0, missing or far outside the capture "
            f"({table.duration_us[stray].sum():,.1f} us in all)."
        )
        setattr(profile, name, table[~stray].reset_index(drop=True))


def _by_stream(tasks: Table, kinds: tuple[int, ...] = (KERNEL,)) -> tuple[Table, Array]:
    """Return kernels in the order of their streams, and whether the next row is on the same one."""
    columns = ["name", "device", "stream", "start_ns", "duration_us", "launch_ns"]
    kernels = tasks.loc[tasks.kind.isin(kinds), columns].sort_values(["device", "stream", "start_ns"])
    return kernels, (np.diff(kernels.stream) == 0) & (np.diff(kernels.device) == 0)


def _are_rounded(tasks: Table) -> bool:
    starts = tasks.start_ns.to_numpy()
    if starts.min() < _EPOCH_NS or (starts % _SHEET_NS).any():
        return False
    kernels, together = _by_stream(tasks)
    overlap = end_ns(kernels)[:-1] - kernels.start_ns.to_numpy()[1:]
    return bool((together & (overlap > 0) & (overlap < _SHEET_NS)).any())


def _drop_duplicates(profile: Profile) -> None:
    tasks = profile.tasks
    if tasks.start_ns.is_unique:
        return
    # With times in whole microseconds, two very short kernels may well look the same.
    alike = ["start_ns", "duration_us", "name", "stream", "device", "shapes", "blocks"]
    copy = tasks.duplicated(alike) & (tasks.duration_us > 1)
    if copy.any():
        profile.notes.append(f"Left out {plural(copy.sum(), 'device task')} that the capture lists twice.")
        profile.tasks = tasks[~copy].reset_index(drop=True)


def _cut_overruns(profile: Profile) -> Array:
    """Cut each impossible duration to the longest that it can have been. Return those kernels' starts."""
    kernels, together = _by_stream(
        profile.tasks, (KERNEL, COLLECTIVE) if profile.platform == "cuda" else (KERNEL,)
    )
    starts, ends, ahead = kernels.start_ns.to_numpy(), end_ns(kernels), _COVERED_KERNELS
    lanes = np.concatenate([[0], np.cumsum(~together)])
    latest = np.minimum(ends, _next_idle_ns(profile, kernels))
    impossible = ends > latest + _CLOCK_SKEW_NS
    if len(ends) > ahead:
        covers = (lanes[:-ahead] == lanes[ahead:]) & (ends[:-ahead] > ends[ahead:])
        covers &= kernels.stream.to_numpy()[:-ahead] != UNKNOWN
        rows = np.flatnonzero(covers)
        impossible[rows], latest[rows] = True, np.minimum(latest[rows], starts[rows + 1])
    if not impossible.any():
        return np.zeros(0, np.int64)
    suspects, sound = kernels.assign(most_us=(latest - starts) / 1000)[impossible], kernels[~impossible]
    usual_us = sound.groupby("name", observed=True).duration_us.median().reindex(suspects.name)
    limit_us = (_TIMES_USUAL * usual_us).fillna(_TIMES_ANY * kernels.duration_us.median())
    damaged = suspects[suspects.duration_us > limit_us.to_numpy()]
    if len(damaged):
        worst = damaged.loc[damaged.duration_us.idxmax()]
        profile.gaps.append(
            f"The duration of {plural(len(damaged), 'kernel')} covers later kernels of the same stream, or a "
            f"synchronisation, so it is probably damaged. The longest is {shortened(worst['name'])}, "
            f"{worst.duration_us:,.1f} us. Totals count such a kernel only until it must have ended."
        )
        profile.tasks.loc[damaged.index, "duration_us"] = damaged.most_us
        profile.step_trace = StepTrace()
    found: Array = damaged.start_ns.to_numpy()
    return found


def _next_idle_ns(profile: Profile, kernels: Table) -> Array:
    """Find when the first synchronisation of the device after each kernel's launch returned."""
    calls = profile.api[profile.api.name.isin(_DEVICE_SYNCS) & (profile.api.start_ns != UNKNOWN)]
    calls = calls.sort_values("start_ns")[: len(calls) * (kernels.device.nunique() == 1)]
    launches, never = kernels.launch_ns.to_numpy(), np.iinfo(np.int64).max // 2
    returned = np.append(end_ns(calls), never)[np.searchsorted(calls.start_ns, launches)]
    return np.where((launches != UNKNOWN) & (returned > kernels.start_ns), returned, never)


def leave_out_overruns(profile: Profile, starts_ns: Array) -> None:
    """Leave out the steps with a damaged duration. If all have a major one, withhold their times."""
    if not len(starts_ns):
        return
    tasks = profile.tasks
    damaged = tasks[tasks.start_ns.isin(starts_ns)]
    if set(tasks.step) - {UNKNOWN, *damaged.step}:
        profile.left_out_steps |= set(damaged.step) - {UNKNOWN}
        profile.notes.append("Steps with a damaged duration are left out of all figures for a step.")
    elif damaged.duration_us.sum() > _MINOR_SHARE * tasks.duration_us.sum():
        profile.kernels_whole = False
        profile.notes.append("With a damaged duration in every step, computing and idle time are unknown.")
