"""Which clock bounds a step: the host's marks, the end of its work on the device, or neither.

The marks are right while the device keeps its distance from the host. That distance is the lag: how long the
device needs to finish all that has been launched. If the lag grows, the marks show only how fast the host
fills the queue. If it shrinks, the step has paid for work that was launched before the capture began.
"""

import numpy as np

from fusebench.profiles.critical_path import SYNCHRONISES
from fusebench.profiles.step_time import windows
from fusebench.profiles.tables import (
    COPY,
    UNKNOWN,
    Array,
    Profile,
    Table,
    end_ns,
    is_serving,
    is_timed,
    mapped,
    of_steps,
    pick,
)

# A change of the lag matters from this share of all steps' time, or from this share of one step.
_DRIFT_SHARE, _BACKLOG_SHARE = 0.02, 0.1
# A launch has reached an idle device well within this time.
_LAUNCH_NS = 1_000_000
# A server that pauses this many times longer than it usually does between two steps has no requests.
_PAUSE_FACTOR = 10


def has_device_times(profile: Profile) -> bool:
    return (
        profile.platform != "cpu"
        and profile.has_kernel_table
        and profile.kernels_whole
        and is_timed(profile.tasks)
    )


def leave_out_backlog(profile: Profile) -> bool:
    """Leave out the steps that waited for work from before the capture. Return whether any step is sound."""
    if profile.steps.empty or not has_device_times(profile):
        return True
    steps = windows(profile, profile.tasks)
    if steps.empty:
        return True
    before_us, after_us = _lags_us(profile, profile.tasks, steps)
    least_us = _BACKLOG_SHARE * steps.duration_us.median()
    pending = np.logical_and.accumulate(before_us > after_us[-1] + least_us)
    if (before_us[0] - after_us[-1]) < _DRIFT_SHARE * steps.duration_us.sum() or not pending[0]:
        return True
    disturbed = steps.step[pending & (before_us - after_us > least_us)].tolist()
    cause = f"The device began with {before_us[0]:,.0f} us of earlier work to do"
    if len(disturbed) == len(steps):
        profile.gaps.append(
            f"{cause}, which disturbs every step, so step times are unknown. Synchronise before profiling."
        )
        return False
    if disturbed:
        profile.left_out_steps |= set(disturbed)
        profile.notes.append(
            f"{cause}. The steps that caught up with it are left out of all figures for a step."
        )
    return True


def timed_steps(profile: Profile, tasks: Table, steps: Table) -> Table:
    """Return the steps with their wall times as durations. One that the capture cannot support is missing."""
    if profile.steps.empty or steps.empty:
        return steps
    marked_us = steps.duration_us.to_numpy()
    if (profile.platform != "cpu" or profile.device_unread) and not has_device_times(profile):
        return steps if _host_keeps_pace(profile, steps) else steps.assign(duration_us=np.nan)
    before_us, after_us = _lags_us(profile, tasks, steps)
    finished_us = marked_us + after_us - before_us
    if is_serving(profile):
        return steps.assign(duration_us=_without_pauses(profile, tasks, steps, finished_us))
    drift_us, limit_us = after_us - before_us, _DRIFT_SHARE * marked_us.sum()
    # A lag that appears in the first step and then stays may have been there before, unrecorded.
    steady = len(steps) > 1 and drift_us[1:].sum() <= limit_us
    longest_stream_us = tasks.duration_us[tasks.step.isin(steps.step)].groupby(tasks.stream).sum().max()
    if drift_us.sum() <= 0 or (
        (steady or drift_us.sum() <= limit_us) and not longest_stream_us > marked_us.sum()
    ):
        return steps
    profile.notes.append(
        f"The host ran ahead of the device, and its marks are only {marked_us.mean():,.0f} us apart. "
        "So each step is timed to the end of its work on the device."
    )
    return steps.assign(duration_us=finished_us)


def _lags_us(profile: Profile, tasks: Table, steps: Table) -> tuple[Array, Array]:
    """Find the lag at the start and at the end of each step."""
    work = tasks.loc[tasks.kind != COPY, ["step", "start_ns", "duration_us", "launch_ns"]]
    step_start = of_steps(profile.steps, "start_ns", work.step)
    launches = np.where(work.launch_ns != UNKNOWN, work.launch_ns, step_start)
    order = np.argsort(launches, kind="stable")
    reach = np.maximum.accumulate(end_ns(work)[order])
    times = np.stack([steps.start_ns, end_ns(steps)])
    done = pick(reach, np.searchsorted(launches[order], times) - 1)
    lags = np.maximum(np.maximum(done, _unrecorded_backlog_end(profile, work)) - times, 0) / 1000
    return lags[0], lags[1]


def _unrecorded_backlog_end(profile: Profile, work: Table) -> int:
    """Find when the first kernel started, if it stood in the queue behind work that was not recorded."""
    # torch_npu's launches pass through a second queue on the host, so there a delay may be the host's.
    if profile.platform != "cuda" or work.empty:
        return UNKNOWN
    first = work.start_ns.idxmin()
    returned = end_ns(profile.api[profile.api.start_ns == work.launch_ns[first]])
    return (
        int(work.start_ns[first])
        if len(returned) and work.start_ns[first] - returned.max() > _LAUNCH_NS
        else UNKNOWN
    )


def _host_keeps_pace(profile: Profile, steps: Table) -> bool:
    """Tell, without the device's times, whether the host cannot have run ahead of it."""
    trace = profile.step_trace[profile.step_trace.step.isin(steps.step)]
    if len(trace):
        busy_us = (trace.computing_us + trace.exposed_us).groupby(trace.device).sum().max()
        return bool(busy_us <= steps.duration_us.sum())
    waits = profile.api[
        mapped(profile.api.name, SYNCHRONISES.match, bool) & (profile.api.start_ns != UNKNOWN)
    ]
    within = waits.start_ns < of_steps(steps.assign(end_ns=end_ns(steps)), "end_ns", waits.step)
    if steps.step.isin(waits.step[within]).all():
        return True
    profile.notes.append("Step times are unknown: the host's marks may have run ahead of the device.")
    return False


def _without_pauses(profile: Profile, tasks: Table, steps: Table, walls_us: Array) -> Array:
    """Withhold the wall time of a server's last step, and of each after which it waited for requests."""
    work = profile.operators if profile.platform == "cpu" else tasks
    marks = profile.steps.set_index("step").reindex(steps.step)
    last_ns = work.assign(end=end_ns(work)).groupby("step").end.max().reindex(steps.step, fill_value=0)
    active_us = (np.maximum(end_ns(marks), last_ns.to_numpy()) - steps.start_ns.to_numpy()) / 1000
    pause_us = np.maximum(steps.duration_us.to_numpy() - active_us, 0)
    ended = (steps.step < profile.steps.step.max()).to_numpy()
    if not ended.any():
        return np.where(walls_us > active_us, walls_us, active_us)
    usual_us = np.quantile(pause_us[ended], 0.5, method="lower")
    return np.where(ended & (pause_us <= np.maximum(active_us, _PAUSE_FACTOR * usual_us)), walls_us, np.nan)
