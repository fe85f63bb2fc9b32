"""Pipe utilisation, and the bottleneck that follows from it and from the step's breakdown."""

import numpy as np
import pandas as pd

from fusebench.profiles.results import Bottleneck, PipeUse, StepTime
from fusebench.profiles.tables import PIPES, Array, Table, known
from fusebench.render.units import plural

_TRANSFER_PIPES = [PIPES.index(pipe) for pipe in ("mte1", "mte2", "mte3", "fixpipe")]
# Counters are sampled apart from the task's clock, so a little excess is normal.
_MAX_CORE_TIME_FACTOR, _CORE_TIME_SLACK_US, _MAX_RATIO = 1.5, 5, 1.1
# A device that is idle for this share of the step is held up by the host, whatever it does in the rest.
_STARVED_SHARE = 1 / 3


def ratios_of(tasks: Table) -> Array:
    """Return the pipe ratios, with a row per pipe and a column per task."""
    return np.stack([tasks[pipe].to_numpy(float) for pipe in PIPES])


def discard_implausible(tasks: Table) -> str | None:
    """Blank the counters that cannot be right, and say which they were."""
    ratios = ratios_of(tasks)
    wrong = tasks.core_us > tasks.duration_us * _MAX_CORE_TIME_FACTOR + _CORE_TIME_SLACK_US
    wrong |= (tasks.core_us < 0) | ((ratios < 0) | (ratios > _MAX_RATIO)).any(axis=0)
    # Cores without these counters, such as the AI CPU, report them all as 0.
    silent = ~(ratios > 0).any(axis=0)
    for pipe in PIPES:
        tasks[pipe] = tasks[pipe].mask(wrong | silent)
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    task = tasks.iloc[first]
    busiest = known(np.fmax.reduce(ratios[:, first]))
    ratio = "" if busiest is None else f", with a top pipe ratio of {busiest:.2f}"
    return (
        f"The counters of {plural(wrong.sum(), 'kernel')} are implausible and were left out, "
        f"such as those of {task['name']}: {task.core_us:,.1f} us of core time in a "
        f"{task.duration_us:,.1f} us task{ratio}."
    )


def utilisation(kernels: Table, keys: pd.Series) -> list[PipeUse]:
    """Return each pipe's ratio, weighted by the kernels' durations."""
    ratios = kernels[list(PIPES)]
    counted = ratios.notna().any(axis=1) & (kernels.duration_us > 0)
    if not counted.any():
        return []
    ratios, durations, keys = ratios[counted].astype(float), kernels.duration_us[counted], keys[counted]
    busy, weights = (
        table.mul(durations, axis=0).groupby(keys, observed=True).sum() for table in (ratios, ratios.notna())
    )
    means = (busy / weights).round(4).to_dict("index")
    totals = durations.groupby(keys, observed=True).sum().sort_values(ascending=False, kind="stable")
    return [
        PipeUse(name, total, {pipe: known(mean) for pipe, mean in means[name].items()})
        for name, total in totals.items()
    ]


def bottleneck(time: StepTime | None, kernels: Table, on_host: bool) -> Bottleneck | None:
    """Name the largest part of the step. Computing is then told apart by each kernel's busiest pipe."""
    if time is None or not time.whole_us:
        return None
    computing, exposed, free = (
        us / time.whole_us for us in (time.computing_us, time.exposed_us, time.idle_us)
    )
    if on_host:
        waits = f" collectives alone {exposed:.1%}," if exposed else ""
        shares = f"Operators take {computing:.1%} of the time,{waits} and the code between them {free:.1%}."
    else:
        rest = f"exposed communication {exposed:.1%}, idle {free:.1%}"
        shares = f"Computing takes {computing:.1%} of the time, {rest}."
    if exposed > computing and exposed >= free:
        return Bottleneck("communication", shares)
    if free > computing or (free >= max(_STARVED_SHARE, exposed) and not on_host):
        return Bottleneck("host", shares)
    if on_host:
        return Bottleneck("compute", shares)
    ratios = ratios_of(kernels)
    counted = ~np.isnan(ratios).all(axis=0)
    durations = kernels.duration_us.to_numpy()[counted]
    if not durations.sum():
        return Bottleneck(
            "compute", f"{shares} Without pipe counters, arithmetic and memory cannot be told apart."
        )
    moving = np.isin(np.nan_to_num(ratios[:, counted]).argmax(axis=0), _TRANSFER_PIPES)
    share = durations[moving].sum() / durations.sum()
    return Bottleneck(
        "memory" if share > 0.5 else "compute",
        f"{shares} Kernels whose busiest pipe moves data take {share:.1%} of the kernel time that has "
        "counters.",
    )
