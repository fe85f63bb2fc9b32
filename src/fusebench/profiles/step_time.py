"""How long each step took, and where that time went."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fusebench.profiles.intervals import Cover, disjoint_parts
from fusebench.profiles.results import StepTime
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    UNKNOWN,
    Profile,
    Steps,
    StepTrace,
    Table,
    end_ns,
    is_timed,
    known,
    of_steps,
    starts_with,
)

_PARTS = ["computing_us", "exposed_us", "free_us"]
_WAITS = ("c10d::", "_c10d_functional::wait_tensor", "record_param_comms")


def step_numbers(profile: Profile) -> list[int]:
    columns = (profile.steps.step, profile.tasks.step, profile.step_trace.step, profile.transfers.step)
    return sorted({step for column in columns for step in column.unique().tolist()} - {UNKNOWN})


def counted_steps(profile: Profile) -> list[int]:
    """Return the steps that figures for a step are the mean of."""
    return sorted(set(step_numbers(profile)) - {*profile.empty_steps, *profile.left_out_steps})


def empty_steps(profile: Profile) -> list[int]:
    """Find the marked steps without work: the profiler began late, or was stopped just after a step."""
    trace, tasks = profile.step_trace, profile.tasks
    columns = [tasks.step[tasks.kind != COPY], trace.step[trace[_PARTS].sum(axis=1) > 0]]
    if profile.platform == "cpu":
        columns.append(profile.operators.step)
    elif not is_timed(tasks) and not len(columns[1]):
        return []
    filled = {step for column in columns for step in column.unique().tolist()} - {UNKNOWN}
    return sorted(set(step_numbers(profile)) - filled) if filled else []


def windows(profile: Profile, tasks: Table) -> Table:
    """Return each counted step, with the time from its start to the next one's as its duration.

    Without the host's marks, a step begins with its first task, and the last has no known end.
    """
    if len(profile.steps):
        marks = profile.steps.sort_values("duration_us").drop_duplicates("step", keep="last")
    elif is_timed(tasks):
        first = tasks.start_ns[tasks.kind != COPY].groupby(tasks.step).min()
        marks = Steps(step=first.index, start_ns=first)
    else:
        return Steps()
    # A step that is left out still ends the one before it. An empty one may only be the profiler stopping.
    marks = marks[~marks.step.isin([UNKNOWN, *profile.empty_steps])].sort_values("start_ns")
    lengths = marks.duration_us.to_numpy(copy=True)
    # A schedule leaves out steps between its cycles.
    follows = np.diff(marks.step) == 1
    lengths[:-1][follows] = np.diff(marks.start_ns)[follows] / 1000
    steps = Steps(step=marks.step, start_ns=marks.start_ns, duration_us=lengths)
    return steps[steps.step.isin(counted_steps(profile))].reset_index(drop=True)


def host_work(profile: Profile) -> Table:
    """Return a host's calls that compute, without annotations and waits for a collective."""
    operators = profile.operators
    real = ~operators.annotation & ~starts_with(operators.name, _WAITS)
    return operators[real] if real.any() or len(profile.tasks) else operators


def account_for_steps(profile: Profile, tasks: Table, trace: Table, steps: Table) -> Table:
    """Return a device's step trace, with the wall times of `steps`. `trace` is the profiler's own."""
    if profile.platform == "cpu":
        trace = _of_host(profile) if is_timed(profile.operators) and profile.host_whole else StepTrace()
    elif trace.empty and is_timed(tasks) and profile.kernels_whole:
        trace = _of_device(tasks[tasks.kind != COPY], profile.steps)
    if (trace.step != UNKNOWN).any():
        trace = trace[trace.step.isin(counted_steps(profile))]
    return trace.assign(wall_us=of_steps(steps, "duration_us", trace.step, np.nan))


def _busy(kernels: Table, collectives: Table) -> Table:
    """Sum busy time by step. An instant that several steps cover goes to the one that began first."""
    computing = disjoint_parts(kernels.start_ns.to_numpy(), end_ns(kernels))
    communicating = disjoint_parts(collectives.start_ns.to_numpy(), end_ns(collectives))
    hidden = Cover(*computing).within(*communicating)
    none, nothing = np.zeros(len(kernels), np.int64), np.zeros(len(collectives), np.int64)
    parts = {
        "computing_us": np.concatenate([computing[1] - computing[0], nothing]),
        "exposed_us": np.concatenate([none, communicating[1] - communicating[0] - hidden]),
        "overlapped_us": np.concatenate([none, hidden]),
    }
    return pd.DataFrame(parts).groupby(np.concatenate([kernels.step, collectives.step])).sum() / 1000


def _of_device(work: Table, marks: Table) -> Table:
    """Make a step trace as the vendor does: from the first task to the last, with copies as free time."""
    work = work[["kind", "step", "start_ns", "duration_us"]]
    collective = work.kind == COLLECTIVE
    times = _busy(work[~collective], work[collective])
    times = times.drop(UNKNOWN, errors="ignore") if len(times) > 1 else times
    firsts = work.start_ns.groupby(work.step).min()[times.index].to_numpy()
    lasts = pd.Series(end_ns(work), work.index).groupby(work.step).max()[times.index].to_numpy()
    starts, ends = disjoint_parts(firsts, lasts)
    free = ends - starts - Cover.of(work).within(starts, ends)
    began = of_steps(marks, "start_ns", times.index)
    preparing = np.where(began == UNKNOWN, np.nan, (firsts - began) / 1000)
    return StepTrace(step=times.index, free_us=free / 1000, preparing_us=preparing, **times)


def _of_host(profile: Profile) -> Table:
    """Make a host's step trace. Computing is the time inside operators, and the rest of the mark is free."""
    work, marks = host_work(profile), profile.steps
    times = _busy(work, profile.tasks)
    if profile.tasks.empty:
        times["overlapped_us"] = np.nan
    if (times.index != UNKNOWN).any():
        times = times.reindex(counted_steps(profile)).fillna({"computing_us": 0, "exposed_us": 0})
        lengths = of_steps(marks, "duration_us", times.index, np.nan)
    else:
        tables = [table for table in (profile.operators, profile.tasks) if len(table)]
        lengths = (
            np.ptp(np.concatenate([times for table in tables for times in (table.start_ns, end_ns(table))]))
            / 1000
        )
    free = np.fmax(lengths - times.computing_us - times.exposed_us, 0)
    return StepTrace(step=times.index, free_us=free, **times)


def step_times(trace: Table) -> list[StepTime]:
    return [
        StepTime(
            None if row.step == UNKNOWN else row.step,
            row.computing_us + row.exposed_us + row.free_us,
            row.computing_us,
            row.exposed_us,
            row.free_us,
            known(row.overlapped_us),
            known(row.preparing_us),
            known(row.wall_us),
        )
        for row in trace.itertuples()
    ]


def summed(times: Sequence[StepTime]) -> StepTime | None:
    """Add up the times of several steps.

    A step without a wall time is given the mean of what the others spend outside their tasks.
    """
    if not times:
        return None

    def partly(values: list[float | None]) -> float | None:
        present = [value for value in values if value is not None]
        return sum(present) if present else None

    total = sum(time.total_us for time in times)
    outside = [time.wall_us - time.total_us for time in times if time.wall_us is not None]
    return StepTime(
        None,
        total,
        sum(time.computing_us for time in times),
        sum(time.exposed_us for time in times),
        sum(time.free_us for time in times),
        partly([time.overlapped_us for time in times]),
        partly([time.preparing_us for time in times]),
        total + sum(outside) * len(times) / len(outside) if outside else None,
    )
