"""Work whose launch is not in the capture, and launches whose work is not."""

import re

import numpy as np
import pandas as pd

from fusebench.profiles.intervals import Cover
from fusebench.profiles.tables import (
    COPY,
    UNKNOWN,
    Array,
    Profile,
    StepTrace,
    Table,
    contains,
    end_ns,
    is_timed,
    mapped,
    of_steps,
    pick,
)
from fusebench.render.units import plural

_LAUNCH = re.compile(r"(cuda|cu|hip)(GraphLaunch|(Ext)?(Module)?Launch(Cooperative)?Kernel)")
# A stream on which the profiler links less than this share of the kernels says nothing by a missing link.
_LINKED_SHARE = 0.9
# Up to this many lost kernels, or this share of them, leave a step's figures good.
_FEW, _FEW_SHARE = 2, 0.01
# Unless the gaps that they may have filled are this share of the step.
_GAP_SHARE = 0.25


def check_launches(profile: Profile) -> None:
    tasks = profile.tasks
    if profile.platform == "cpu" or not is_timed(tasks) or (tasks.launch_ns == UNKNOWN).all():
        return
    early = _launched_earlier(tasks, links_graphs=profile.platform == "cuda")
    if (early & (tasks.step != UNKNOWN)).any():
        profile.notes.append(
            f"Work launched before the capture began belongs to no step: "
            f"{plural(early.sum(), 'device task')}, {tasks.duration_us[early].sum():,.1f} us in all."
        )
        tasks["step"] = tasks.step.mask(early, UNKNOWN)
        if profile.kernels_whole:
            profile.step_trace = StepTrace()
    if profile.platform == "cuda" and profile.kernels_whole and is_timed(profile.api):
        _judge_losses(profile, unlinked=tasks[(tasks.launch_ns == UNKNOWN) & ~early & (tasks.kind != COPY)])


def _launched_earlier(tasks: Table, links_graphs: bool) -> Array:
    """Find the tasks that were launched before the capture began.

    A stream keeps its order, so these are the tasks that ran ahead of the first with a launch.
    """
    linked = tasks.launch_ns != UNKNOWN
    # torch_npu links few of its copies.
    telling = (tasks.kind != COPY) | (linked[tasks.kind == COPY].mean() >= _LINKED_SHARE / 2)
    if linked[telling].all():
        return np.zeros(len(tasks), bool)
    streams = [tasks.device, tasks.stream]
    first = tasks.start_ns.where(linked, np.iinfo(np.int64).max).groupby(streams).transform("min")
    ahead = tasks.start_ns < first
    share = linked.astype(float).where(telling & ~ahead).groupby(streams).transform("mean")
    early = ahead & telling & (share >= _LINKED_SHARE)
    if links_graphs and linked[telling & ~ahead].mean() >= _LINKED_SHARE:
        began = tasks.start_ns.groupby(streams).transform("min")
        early |= share.isna() & telling & (began <= tasks.start_ns[linked].min())
    if early.any():
        # A stream with no launch at all may hold a graph's kernels. Only those amid the backlog are old.
        early |= share.isna() & ahead & (tasks.start_ns < end_ns(tasks[early]).max())
    found: Array = early.to_numpy()
    return found


def _launch_calls(api: Table) -> Table:
    """List the launches, without the driver's call within the runtime's or those that only record a graph."""
    calls = api[mapped(api.name, _LAUNCH.match, bool)]
    calls = calls.sort_values(["thread", "start_ns"])
    inner = np.zeros(len(calls), bool)
    inner[1:] = (np.diff(calls.thread) == 0) & (calls.start_ns.to_numpy()[1:] < end_ns(calls)[:-1])
    begins, ends = (
        np.sort(api.start_ns[contains(api.name, f"Stream{word}Capture")]) for word in ("Begin", "End")
    )
    recording = np.searchsorted(begins, calls.start_ns) > np.searchsorted(ends, calls.start_ns)
    return calls[~inner & ~recording]


def _gap_shares(profile: Profile, calls: Table, lost: Array) -> Array:
    """Find how long the device shows no work in each lost kernel's place, as a share of its step."""
    work = profile.tasks[(profile.tasks.launch_ns != UNKNOWN) & (profile.tasks.kind != COPY)]
    work, launches, marks = work.sort_values("launch_ns"), calls.start_ns.to_numpy(), profile.steps
    if work.empty:
        return np.zeros(len(calls))
    last_ns = max(end_ns(work).max(), end_ns(profile.api).max())
    after = np.searchsorted(work.launch_ns, launches)
    opens = np.maximum(launches, pick(np.maximum.accumulate(end_ns(work)), after - 1))
    closes = np.append(work.start_ns, last_ns)[after]
    if marks.empty:
        opens = np.maximum(opens, work.start_ns.min())
    gap_ns = np.maximum(closes - opens, 0) - Cover.of(work).within(opens, np.maximum(opens, closes))
    step_us = of_steps(marks, "duration_us", calls.step, (last_ns - launches.min()) / 1000)
    shares: Array = lost * gap_ns / np.maximum(1000 * step_us, 1)
    return shares


def _judge_losses(profile: Profile, unlinked: Table) -> None:
    """Leave out the steps whose kernels are missing, since their time would pass for idle time."""
    calls, tasks = _launch_calls(profile.api), profile.tasks
    times = tasks.launch_ns.to_numpy()
    starts = calls.start_ns.to_numpy()
    lost = Cover(times, times + 1).within(starts, np.maximum(end_ns(calls), starts + 1)) == 0
    # Kernels that are there, but not linked, may be theirs.
    lost &= ~calls.step.isin(unlinked.step).to_numpy()
    # A step with no record at all is left out anyway.
    lost &= calls.step.isin(tasks.step[tasks.kind != COPY]).to_numpy()
    if not lost.any():
        return
    graph = contains(calls.name, "Graph")
    figures = {
        "calls": 1,
        "lost": lost,
        "graphs": lost & graph,
        "gap_share": _gap_shares(profile, calls, lost),
    }
    counts = pd.DataFrame(figures, calls.index).groupby(calls.step).sum()
    many = counts.lost > np.maximum(_FEW, _FEW_SHARE * counts.calls)
    damaged = counts.index[(counts.graphs > 0) | many | (counts.gap_share > _GAP_SHARE)]
    steps = set(tasks.step.tolist()) - {UNKNOWN}
    if steps:
        damaged = damaged.drop(UNKNOWN, errors="ignore")
    if damaged.empty:
        return
    what, among = ("graph launches", graph) if (lost & graph).any() else ("launches", ~graph)
    missing = f"{(lost & among).sum():,} of {among.sum():,} {what} have no kernels in the capture"
    if steps - set(damaged) - profile.left_out_steps:
        profile.left_out_steps |= set(damaged)
        profile.gaps.append(f"{missing}. The steps that lack them are left out of all figures for a step.")
    else:
        profile.kernels_whole = False
        profile.gaps.append(f"{missing}, so the device's free time is unknown.")
