"""What needs the whole capture, and so is worked out before any step is chosen."""

import numpy as np

from fusebench.profiles import critical_path, step_clock, step_time
from fusebench.profiles.tables import UNKNOWN, PathPieces, Profile, StepTrace, is_timed, of_steps


def devices_of(profile: Profile) -> list[int]:
    numbers = {*profile.tasks.device.unique().tolist(), *profile.step_trace.device.unique().tolist()}
    return sorted(numbers - {UNKNOWN})


def account(profile: Profile) -> None:
    """Fill in the empty steps, each step's times and the critical path, unless that is done."""
    if profile.accounted:
        return
    profile.accounted, profile.empty_steps = True, step_time.empty_steps(profile)
    if not step_clock.leave_out_backlog(profile):
        profile.step_trace = StepTrace()
        return
    devices = devices_of(profile)
    traces, paths = [], []
    for device in devices or [UNKNOWN]:
        tasks, trace = profile.tasks, profile.step_trace
        if len(devices) > 1:
            tasks = tasks[tasks.device.isin((device, UNKNOWN) if device == devices[0] else (device,))]
            trace = trace[trace.device == device]
        steps = step_time.windows(profile, tasks)
        walls = step_clock.timed_steps(profile, tasks, steps)
        wall_us = of_steps(walls, "duration_us", profile.steps.step, np.nan)
        profile.steps = profile.steps.assign(wall_us=wall_us)
        trace = step_time.account_for_steps(profile, tasks, trace, walls)
        traces.append(trace.assign(device=device))
        if profile.platform == "cpu":
            if is_timed(profile.operators) and profile.host_whole:
                paths.append(critical_path.host_path(profile, steps))
        elif is_timed(tasks) and profile.kernels_whole:
            paths.append(critical_path.device_path(profile, tasks, steps).assign(device=device))
    profile.step_trace, profile.path = StepTrace.join(traces), PathPieces.join(paths)
    if len(profile.path):
        critical_path.mark_path(profile)
