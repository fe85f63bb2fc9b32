"""Advice on the time in which the device computes nothing, by what the host was doing then."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fusebench.profiles import names
from fusebench.profiles.advice.budget import at_least
from fusebench.profiles.advice.evidence import Evidence, named
from fusebench.profiles.intervals import Cover
from fusebench.profiles.results import Advice
from fusebench.profiles.tables import COPY, GAP, UNKNOWN, Spans, Table, end_ns, is_timed
from fusebench.render.units import plural

_SYNCHRONISES = r"^(aclrt|cuda|hip).*Synchronize"
# A copy to or from pageable memory waits for the stream, even if it is called asynchronous.
_COPIES = r"^(aclrt|cuda|hip)Memcpy"
# No launch takes this long, so a longer gap has another cause.
_LONG_GAP_US = 1000
_LEAST_WAIT_US = 20
# Kernels this long hide their own launches.
_LONG_KERNEL_US = 500
_DATA_US, _DATA_SHARE = 10_000, 0.05


def data_loading(facts: Evidence) -> Iterator[Advice]:
    calls = named(facts.operators, r"^enumerate\(DataLoader")
    # A loader within another's call is part of it.
    calls = calls[~calls.reentrant]
    if (limit_us := facts.limits.dataloader_us) is None:
        limit_us = min(_DATA_US, _DATA_SHARE * facts.whole_us / facts.steps or np.inf)
    if calls.empty or calls.duration_us.sum() < limit_us * facts.steps:
        return
    if len(named(calls, "SingleProcess")):
        change = "It loads in the training process: set num_workers above 0, and pin_memory=True."
    else:
        change = "Raise num_workers and prefetch_factor, decode less for each sample, and use a local disk."
    yield from _stall(facts, "dataloader", "The step waits for its data", calls, change)


def stalls(facts: Evidence) -> Iterator[Advice]:
    limits, steps, pauses = facts.limits, facts.steps, facts.counted(facts.profile.pauses)
    if len(pauses) and pauses.duration_us.sum() >= limits.gc_us * steps:
        change = "Call gc.freeze() after loading, or collect between steps."
        yield from _stall(facts, "gc", "Python's garbage collector runs", pauses, change + facts.remedy("gc"))
    calls = named(facts.api, r"^aclopCompile")
    if calls["count"].sum() >= limits.compile_calls * steps:
        change = (
            "Use prebuilt kernels: torch_npu.npu.set_compile_mode(jit_compile=False) and "
            f"torch.npu.config.allow_internal_format = False.{facts.remedy('compilation')}"
        )
        yield from _stall(
            facts, "compilation", "Operators go through the compiler at run time", calls, change
        )
    if len(calls := named(facts.operators, r"^(_compile\.compile_inner|entire_frame_compile)")):
        change = "Warm up before profiling. If it recurs, TORCH_LOGS=recompiles names the cause."
        yield from _stall(facts, "compilation", "torch.compile compiles during the capture", calls, change)
    calls = named(facts.api, r"^(aclrt|cuda|hip)(Malloc|Free|HostAlloc)")
    if len(calls) and calls.duration_us.sum() >= limits.allocation_us * steps:
        change = (
            "Warm up before profiling: libraries also load within the first of these calls. "
            "If it recurs, call no empty_cache(), and set the allocator's expandable_segments:True."
        )
        yield from _stall(
            facts, "allocation", "Memory is taken from the driver within the step", calls, change
        )
    if len(calls := named(facts.operators, r"^SyncBatchNorm$")):
        change = "Each call makes the ranks meet. Use plain BatchNorm if each rank's batch is large enough."
        yield from _stall(facts, "sync_batch_norm", "SyncBatchNorm", calls, change, even_if_hidden=True)


def _stall(
    facts: Evidence, rule: str, title: str, calls: Table, change: str, even_if_hidden: bool = False
) -> Iterator[Advice]:
    spent, budget = float(calls.duration_us.sum()), facts.budget
    evidence = f"The host spends {spent:,.0f} us in {plural(calls['count'].sum(), 'call')}."
    if not facts.device.all_steps:
        yield Advice(rule, title, evidence, change, spent)
        return
    placed = facts.gaps is not None and is_timed(calls)
    if placed and not facts.on_host:
        free_us = budget.idle_during(Cover.of(calls))
        # What the host does behind a busy device costs nothing.
        if free_us < min(spent / 20, facts.whole_us / 100) and not even_if_hidden:
            return
        evidence += f" The device is idle for {free_us:,.0f} us of that."
    if not placed:
        gain = budget.take_free(spent)
    elif facts.linked:
        # A call on a thread that holds nothing up only happens to coincide with the gap.
        gain = budget.take_idle(Cover.of(calls[calls.path_us > 0]), float(calls.path_us.sum()))
    else:
        gain = budget.take_idle(Cover.of(calls))
    if placed and facts.on_host:
        starts = facts.kernels.start_ns.to_numpy()
        within = Cover.of(calls).covers(starts) & np.isin(facts.kernels.stream, calls.thread)
        gain += budget.take_kernels(np.flatnonzero(within))
    yield Advice(rule, title, evidence, change, spent, gain)


def _waits(facts: Evidence, pattern: str) -> Table:
    calls = named(facts.api, pattern)
    return calls[(calls.start_ns != UNKNOWN) & (calls.duration_us >= _LEAST_WAIT_US)]


def _sync_limit_us(facts: Evidence) -> float:
    return max(facts.limits.sync_pct / 100 * facts.whole_us, np.finfo(float).tiny)


def copies(facts: Evidence) -> Iterator[Advice]:
    """Advise on the copies on the device, and the host's waits for them."""
    if facts.gaps is None or facts.on_host:
        return
    tasks, waits = facts.counted(facts.profile.tasks), _waits(facts, _SYNCHRONISES)
    moves = named(tasks[tasks.kind == COPY], r"HtoD|DtoH|Host ?(To|->) ?Device|Device ?(To|->) ?Host")
    copying = named(facts.operators, r"^aten::copy_$")
    copying = copying[copying.start_ns != UNKNOWN]
    waits = waits[Cover.of(copying).overlap(waits) > 0]
    parts = [part[["start_ns", "duration_us"]] for part in (moves, waits, _waits(facts, _COPIES))]
    spans = Cover.of(pd.concat(parts))
    if facts.budget.idle_during(spans) >= _sync_limit_us(facts):
        gain = facts.budget.take_idle(spans)
        pinned = len(moves) and len(named(moves, "Pinned")) == len(moves)
        yield Advice(
            "copies",
            "Copies between host and device are not hidden",
            f"Nothing is computed for {gain:,.0f} us while data is copied, or the host waits for a copy.",
            f"{'Copy' if pinned else 'Pin the memory on the host (pin_memory=True), copy'} with "
            "non_blocking=True on a stream of its own, and keep on the device what is used again.",
            gain,
            gain,
        )


def unrecorded_work(facts: Evidence) -> Iterator[Advice]:
    """Report idle time that is not the host's doing.

    A host that waits for the device, or has filled its queue, is not what the device waits for.
    """
    budget = facts.budget
    if budget.idle is None or facts.on_host:
        return
    blind = budget.idle.partition(Cover.of(_waits(facts, _SYNCHRONISES)))[0].cover
    # torch_npu's launches pass through a second queue on the host, so there a gap may still be the host's.
    if facts.device.kind == "cuda" and facts.linked:
        queued = budget.idle.select(budget.idle.kinds == GAP)
        blind = Cover(np.append(blind.starts, queued.starts), np.append(blind.ends, queued.ends))
    long_us = budget.idle_during(at_least(blind, _LONG_GAP_US))
    budget.take_idle(blind)
    if long_us >= _sync_limit_us(facts):
        yield Advice(
            "unrecorded_work",
            "The device is behind, yet shows no work",
            f"For {long_us:,.0f} us no kernel is recorded, though work is queued or the host waits for it.",
            "The device may be busy with work from before the capture, with another process, or with a graph "
            "whose kernels were not recorded. Do not read this time as the host's.",
            long_us,
        )


def synchronisation(facts: Evidence) -> Iterator[Advice]:
    """Advise on the gaps in which a wait of the host ended.

    Without it the host would be ahead by that much.
    """
    waits, tasks = _waits(facts, f"{_SYNCHRONISES}|{_COPIES}"), facts.profile.tasks
    if facts.gaps is None or facts.on_host or waits.empty:
        return
    tasks = tasks.loc[tasks.kind != COPY, ["start_ns", "duration_us", "step"]].sort_values("start_ns")
    starts, steps = tasks.start_ns.to_numpy(), tasks.step.to_numpy()
    busy_until = np.maximum.accumulate(end_ns(tasks))
    after = np.searchsorted(starts, end_ns(waits))
    before = (after - 1).clip(0)
    # A wait on a device that was idle already held nothing up. One at the end of a step is how it is timed.
    rows = (after > 0) & (after < len(tasks)) & (busy_until[before] > waits.start_ns.to_numpy())
    after = after.clip(0, len(tasks) - 1)
    rows &= (busy_until[before] < starts[after]) & (
        (steps[after] == steps[before]) | (steps[after] == UNKNOWN)
    )
    waits, resumed, ran_dry = waits[rows], starts[after[rows]], busy_until[before[rows]]
    lost = Cover(np.maximum(ran_dry, resumed - (end_ns(waits) - waits.start_ns.to_numpy())), resumed)
    if facts.budget.idle_during(lost) >= _sync_limit_us(facts):
        idle = facts.budget.take_idle(lost)
        yield Advice(
            "synchronisation",
            "The host synchronises within the step",
            f"The device runs dry after {plural(len(waits), 'wait')} of the host, "
            f"and that costs {idle:,.0f} us.",
            "Remove .item(), .cpu(), printing and tests of tensor values from the step, "
            "and copy with non_blocking=True.",
            idle,
            idle,
        )


def dispatch(facts: Evidence) -> Iterator[Advice]:
    """Advise on the free time that has no more particular cause."""
    free_us, idle, time = facts.budget.free_us, facts.budget.idle, facts.device.all_steps
    if not time or not free_us or 100 * free_us < facts.limits.free_pct * facts.whole_us:
        return
    share = f"{free_us:,.0f} us, {free_us / facts.whole_us:.1%} of the step"
    if round(free_us) < round(time.idle_us):
        share = f"{time.idle_us:,.0f} us. No other cause is found for {share}"
    if facts.on_host:
        title, evidence = "Time between operators", f"No operator runs for {share}."
        change = f"Make fewer, larger calls, or remove the Python between them.{facts.remedy('compile')}"
    else:
        count = facts.kernels["count"].sum() * facts.device.ops_whole
        mean_us = facts.kernel_us / count if count else 0
        title, evidence = "The device waits for the host", f"It is idle for {share}."
        evidence += f" The mean kernel lasts {mean_us:,.1f} us." * bool(mean_us)
        change = _fewer_launches(facts, mean_us)
    if idle is not None:
        gaps = idle.cover
        evidence += _host_doing(facts, gaps)
        if (long := at_least(gaps, _LONG_GAP_US)).length_us > gaps.length_us / 2:
            count = plural(len(long.starts), "gap")
            evidence += f" Most of it is in {count} of over 1 ms. {_longest_gap(facts, long)}"
            change = (
                "Such gaps are more than the cost of a call. See on the timeline what the host does in them, "
                "and take it out of the step. If it is start-up, warm up before profiling."
            )
    caveat = " Profiling with stacks or shapes adds to this."
    yield Advice("dispatch", title, evidence + caveat, change, free_us, facts.budget.take_free(free_us))


def _fewer_launches(facts: Evidence, mean_us: float) -> str:
    kernels = facts.kernels
    if facts.mostly_replayed:
        return "Graph replay is on, so shorten the host's work between replays, or move it into the graph."
    if mean_us >= _LONG_KERNEL_US:
        return "Such kernels hide their launches, so look for the host's own work or waits between them."
    static, generated = (kernels.state == "static").sum(), len(named(kernels, "^triton_"))
    if static > len(kernels) / 2 or generated > len(kernels) / 10:
        change = "The model is compiled already. If shapes are fixed, replay it as a graph."
        return change + facts.remedy("replay")
    return (
        "Launch fewer, larger kernels (fuse, batch, or use graph mode), and bind the process to near cores."
        + facts.remedy("replay", "compile", "launches")
    )


def _host_doing(facts: Evidence, gaps: Cover) -> str:
    calls = facts.operators[facts.operators.outermost]
    if facts.on_host or not is_timed(calls):
        return ""
    spent = pd.Series(gaps.overlap(calls) / 1000, calls.index)
    top = spent.groupby(calls.name, observed=True).sum().nlargest(2)
    top = top[top >= gaps.length_us / 10]
    listed = " and ".join(f"{names.shortened(name, 50)} for {us:,.0f} us" for name, us in top.items())
    return f" Meanwhile the host is in {listed}." if listed else ""


def _longest_gap(facts: Evidence, gaps: Cover) -> str:
    at = int((gaps.ends - gaps.starts).argmax())
    start, end = gaps.starts[at], gaps.ends[at]
    sentence = f"The longest lasts {(end - start) / 1000:,.0f} us"
    if not is_timed(facts.operators):
        return f"{sentence}."
    tables = (table[table.start_ns != UNKNOWN] for table in (facts.operators, facts.api))
    calls = Spans.join(
        table[np.minimum(end_ns(table), end) - np.maximum(table.start_ns, start) > (end - start) / 2]
        for table in tables
    )
    if calls.empty:
        return f"{sentence}, and no one call of the host fills it."
    return f"{sentence}, with the host in {names.shortened(calls.name[calls.duration_us.idxmin()])}."
