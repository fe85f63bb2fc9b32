"""A short profile as the steps that it holds: each step's calls, with their modules, shapes and times."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fusebench.config.analyze import AdviceThresholds
from fusebench.errors import InputError
from fusebench.profiles import names
from fusebench.profiles.advice.ranking import add_advice
from fusebench.profiles.explaining.loops import keep_loop
from fusebench.profiles.readers.discovery import find_captures
from fusebench.profiles.readers.nesting import Tree
from fusebench.profiles.readers.reading import read_capture
from fusebench.profiles.results import Advice
from fusebench.profiles.summary import as_tasks, calls_in_order, summarize
from fusebench.profiles.tables import (
    COPY,
    KERNEL,
    UNKNOWN,
    Array,
    Profile,
    Table,
    mapped,
    op_keys,
    pick,
    starts_with,
)
from fusebench.profiles.totals import range_totals

_COMPILED = re.compile(r"(?:cpp|triton_[a-z]+)_fused(\w*?)_\d+(?:_\w+)?")
_GLUE = re.compile(
    r"## Call CompiledFxGraph|Torch-Compiled Region|CompiledFunction|TorchDynamo Cache|Pregraph bytecode"
    r"|AOTDispatcher Runtime"
)


@dataclass(frozen=True)
class StepProfile:
    """One profile. Where there are several ranks, times and counts are those of a mean rank."""

    kind: str
    step_count: int
    operators: pd.DataFrame
    """step, op_type, shapes, dtypes, count and us: kernels, or on a CPU the operators' self times."""
    calls: pd.DataFrame
    """step, module, op_type, shapes and us, in the first rank's order: kernels, or outermost operators."""
    step_us: float | None
    target_us: float | None
    """A step's time in the modules that the variant changes."""
    backward_us: float
    phases: dict[str, pd.DataFrame] = field(default_factory=dict)
    """`operators` again, for each part of a step that the workload marks, in their order."""


def read_steps(folder: Path, steps: int, loop_us: float | None = None) -> StepProfile:
    """Read one profile of a side.

    `steps` is how many it holds, if it marks none. With `loop_us`, a step is a pass of the program's loop
    that takes about that long.
    """
    ranks = [_read_rank(profile, steps) for profile in _read(folder, loop_us)]
    count = min(rank.step_count for rank in ranks)

    def mean(tables: list[pd.DataFrame]) -> pd.DataFrame:
        operators = pd.concat([table[table["step"] < count] for table in tables])
        operators[["count", "us"]] /= len(ranks)
        return operators

    phases = {
        name: mean([rank.phases[name] for rank in ranks if name in rank.phases]) for name in ranks[0].phases
    }
    return replace(
        ranks[0], step_count=count, operators=mean([rank.operators for rank in ranks]), phases=phases
    )


def advice_on(folder: Path, loop_us: float | None = None) -> tuple[list[Advice], int]:
    """Return the advice for the first rank, and the number of steps that its figures cover."""
    profile = _read(folder, loop_us)[0]
    device = summarize(profile, str(folder))
    add_advice(profile, device, AdviceThresholds())
    return device.advice, device.step_count or 1


def _read(folder: Path, loop_us: float | None) -> list[Profile]:
    profiles = [read_capture(capture) for capture in find_captures(folder)]
    for profile in profiles:
        if not (profile.host_whole if profile.platform == "cpu" else profile.kernels_whole):
            raise InputError(f"A profile is incomplete. {' '.join(profile.gaps)}")
        if loop_us:
            keep_loop(profile, loop_us, folder)
    return profiles


def _read_rank(profile: Profile, steps: int) -> StepProfile:
    on_host, host = profile.platform == "cpu", profile.operators
    work = as_tasks(host, host.self_us) if on_host else profile.tasks[profile.tasks.kind != COPY]
    if work.empty:
        raise InputError("A profile holds no operator.")
    ordered = calls_in_order(profile)
    step_us = float(profile.steps.duration_us.mean()) if len(profile.steps) else None
    marks = np.unique(work.step[work.step != UNKNOWN])
    if len(marks):
        # A step that runs no operator, as when a cache answers, still counts towards the mean.
        marks = np.union1d(marks, profile.steps.step)
    else:
        # All that it holds becomes one mean step.
        work, ordered = work.assign(step=0), ordered.assign(step=0)
    share = 1 if len(marks) else 1 / steps
    work, ordered = (table[table.step != UNKNOWN].reset_index(drop=True) for table in (work, ordered))
    columns = {
        "shapes": work.shapes.to_numpy(),
        "dtypes": work["dtypes"].to_numpy(),
        "count": work["count"] * share,
        "us": work.duration_us * share,
    }
    operators = pd.DataFrame({"step": np.searchsorted(marks, work.step), "op_type": _types(work), **columns})
    calls = {
        "module": _modules(profile, ordered),
        "shapes": ordered.shapes.to_numpy(),
        "us": ordered.duration_us * share,
    }
    count = len(marks) or steps
    return StepProfile(
        kind="host" if on_host else profile.platform,
        step_count=len(marks) or 1,
        operators=_summed(operators),
        calls=pd.DataFrame({"step": ordered.step, "op_type": _types(ordered), **calls}),
        step_us=step_us,
        target_us=_target_us(profile, count),
        backward_us=_backward_us(profile) / count,
        phases={name: _summed(operators[inside]) for name, inside in _phases(profile, work).items()},
    )


def _summed(operators: pd.DataFrame) -> pd.DataFrame:
    return operators.groupby(["step", "op_type", "shapes", "dtypes"], as_index=False).sum()


def _phases(profile: Profile, work: Table) -> dict[str, Array]:
    """Tell which calls lie in each phase. It goes by time alone, as a backward pass has its own threads.

    A kernel may run long after its phase, so one with no known launch goes with the one before.
    """
    ours = profile.ranges[starts_with(profile.ranges.name, names.PHASE_RANGE)]
    ours = ours.sort_values("start_ns")
    if ours.empty:
        return {}
    starts = work.start_ns.to_numpy()
    times = starts if profile.platform == "cpu" else _launch_times(work.launch_ns.to_numpy(), starts)
    latest = np.searchsorted(ours.start_ns.to_numpy(), times, side="right") - 1
    inside = (latest >= 0) & (times <= (ours.start_ns + 1000 * ours.duration_us).to_numpy()[latest])
    labels = mapped(ours.name, lambda name: name.removeprefix(names.PHASE_RANGE))
    return {name: inside & (labels[latest] == name) for name in dict.fromkeys(labels)}


def _launch_times(launch_ns: Array, start_ns: Array) -> Array:
    """Fill each unknown launch from the last traced call that started before, or else with its own start."""
    order = np.argsort(start_ns, kind="stable")
    traced = np.maximum.accumulate(np.where(launch_ns[order] != UNKNOWN, np.arange(len(order)), -1))
    times = start_ns.copy()
    times[order[traced >= 0]] = launch_ns[order[traced[traced >= 0]]]
    return times


def _types(calls: Table) -> Array:
    return mapped(op_keys(calls), plain_name)


def plain_name(name: str) -> str:
    """Name a compiled kernel by the operators that it fuses, without the numbers that differ by process."""
    if found := _COMPILED.fullmatch(name):
        return f"compiled::{found[1].strip('_') or 'kernel'}"
    return "compiled code, between its kernels" if _GLUE.match(name) else name


def _modules(profile: Profile, calls: Table) -> Array:
    ours = starts_with(profile.ranges.name, names.MODULE_RANGE)
    if not ours.any():
        return np.full(len(calls), None, object)
    tree = Tree(profile.ranges[ours])
    where = (
        (calls.stream, calls.start_ns)
        if profile.platform == "cpu"
        else (calls.launch_thread, calls.launch_ns)
    )
    paths = mapped(tree.spans.name, lambda name: name.removeprefix(names.MODULE_RANGE))
    return pick(paths, tree.owners(*where), "")


def _target_us(profile: Profile, steps: int) -> float | None:
    kernels = profile.tasks[profile.tasks.kind == KERNEL]
    for row in range_totals(profile.ranges[profile.ranges.name == names.TARGET_RANGE], kernels):
        # A step that waits for the host gains the time of the launches, however short the kernels are.
        return max(row.host_us or 0, row.kernel_us or 0) / steps or None
    return None


def _backward_us(profile: Profile) -> float:
    host = profile.operators
    nodes = starts_with(host.name, "autograd::engine::evaluate_function")
    backward = host[nodes & host.outermost]
    return float(max(np.nansum(backward.duration_us), np.nansum(backward.device_total_us)))
