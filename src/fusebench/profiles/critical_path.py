"""The chain of host work, launches, kernels and collectives that bounds the steps.

It is found by walking back in time from the last thing to end, and asking of each what held it up. A task
waited for its launch, for the task before it on its stream, or for one that ended on another stream just
before it began. The host was at work, unless it was waiting for the device. The pieces share no instant
and leave none out, so no change can gain more than its time on the path.

`mark_path` writes that time to the column `path_us` of tasks and host calls.
"""

import re
from typing import NamedTuple

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.intervals import Cover, split
from fusebench.profiles.step_time import host_work
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    GAP,
    HOST,
    LAUNCH,
    UNKNOWN,
    Array,
    PathPieces,
    Profile,
    Table,
    contains,
    end_ns,
    is_timed,
    mapped,
    op_keys,
    pick,
    starts_with,
)

# A task that starts within this time of its launch, or of the task before it, needs no other explanation.
_PROMPT_NS = 20_000
# The host's clock and the device's are not quite the same.
_SKEW_NS = 5_000
# A call, or a silence of the host, that is shorter than this did not wait for anything.
_BLOCKED_NS = 100_000
SYNCHRONISES = re.compile(r"(aclrt|cuda|cu|hip)\w*(Synchronize|Free$)|aclrtMemcpy$")


class _Queue(NamedTuple):
    """A device's tasks, in the order of their starts."""

    starts: Array
    ends: Array
    launches: Array
    streams: Array

    def last_ended(self, times: Array) -> Array:
        order = np.argsort(self.ends, kind="stable")
        return pick(order, np.searchsorted(self.ends[order], times, "right") - 1)

    def last_to_end(self) -> Array:
        """Return, for each task, which ends last of it and those that began before it."""
        leads = self.ends == np.maximum.accumulate(self.ends)
        return np.maximum.accumulate(np.where(leads, np.arange(len(leads)), 0))


def device_path(profile: Profile, tasks: Table, steps: Table) -> Table:
    """Find a device's critical path.

    `steps` are the windows of the counted steps. Without any, the path spans the device's work.
    """
    # An NPU's SDMA tasks are the inside of a collective.
    tasks = tasks[(tasks.kind != COPY) | (tasks.name != "SDMA")].sort_values("start_ns", kind="stable")
    if not (work := (tasks.kind != COPY).to_numpy()).any():
        return PathPieces()
    queue = _Queue(
        tasks.start_ns.to_numpy(), end_ns(tasks), tasks.launch_ns.to_numpy(), tasks.stream.to_numpy()
    )
    first, last = queue.starts[work].min(), queue.ends[work].max()
    marked = len(profile.steps) > 0 and len(steps) > 0
    if marked:
        first, last = steps.start_ns.min(), max(queue.ends.max(), end_ns(steps).max())
    woken_ns, woken_by = _waits(profile, tasks, queue)

    def waker(times: Array) -> Array:
        return pick(woken_by, np.searchsorted(woken_ns, times, "right") - 1)

    before, on_host = _causes(queue)
    before = np.where(on_host, waker(queue.launches), before)
    final = queue.last_ended(np.array([last]))[0]
    if queue.ends[final] < last and (queue.launches != UNKNOWN).any():
        final = waker(np.array([last]))[0]
    chain = _walk(np.where(before < np.arange(len(before)), before, UNKNOWN).tolist(), final)

    # Each link is three pieces: the host's work, the launch or a gap, and the task. The host ends the chain.
    starts, on_host = queue.starts[chain], on_host[chain]
    reach = np.concatenate([[first], np.minimum(queue.ends[chain], np.append(starts[1:], last))])
    launches = np.where(on_host, queue.launches[chain], UNKNOWN)
    if marked and len(chain) and not on_host[0]:
        launches[0] = starts[0]
    edges = np.append(np.column_stack([reach[:-1], launches, starts]), [reach[-1], last])
    edges = np.maximum.accumulate(edges).clip(first, last)
    kinds = np.column_stack(
        [np.full(len(chain), HOST), np.where(on_host, LAUNCH, GAP), tasks.kind.iloc[chain]]
    )
    rows = np.column_stack([np.full(len(chain), UNKNOWN), chain, chain])
    return _pieces(edges, np.append(kinds, HOST), np.append(rows, UNKNOWN), tasks, steps)


def _causes(queue: _Queue) -> tuple[Array, Array]:
    """Find the task that each task waited for, and whether it waited for its launch instead."""
    starts, ends, launches, streams = queue
    rows = np.arange(len(starts))
    order = np.argsort(streams, kind="stable")
    own = np.full(len(starts), UNKNOWN)
    own[order[1:]] = np.where(np.diff(streams[order]) == 0, order[:-1], UNKNOWN)
    # Where streams are not recorded, all tasks seem to share one.
    own[(streams == UNKNOWN) & (pick(ends, own) > starts + _SKEW_NS)] = UNKNOWN
    ready = np.maximum(pick(ends, own), launches)
    other = queue.last_ended(np.minimum(starts + _SKEW_NS, ends - 1))
    other = np.where(other < rows, other, queue.last_ended(starts - 1))
    unexplained = (starts - ready > _PROMPT_NS) & (pick(ends, other) > ready)
    # With no launch to go by, the time until a task starts belongs to whatever is still running.
    running = np.append(UNKNOWN, queue.last_to_end()[:-1])
    blind = (launches == UNKNOWN) & (starts - ready > _PROMPT_NS)
    prompt = starts - pick(ends, other) <= _PROMPT_NS
    before = np.where(blind & ~(unexplained & prompt), running, np.where(unexplained, other, own))
    return before, (launches != UNKNOWN) & ~unexplained & (launches > pick(ends, own))


def _waits(profile: Profile, tasks: Table, queue: _Queue) -> tuple[Array, Array]:
    """Find when each wait of the host for the device ended, in order, and the task that ended it."""
    api = profile.api if is_timed(profile.api) else profile.api.iloc[:0]
    api = api[_on_launching_threads(api, tasks)]
    starts, ends = api.start_ns.to_numpy(), end_ns(api)
    synchronises = mapped(api.name, SYNCHRONISES.match, bool)
    last = queue.last_ended(ends + _SKEW_NS)
    # A copy, or a launch in blocking mode, waits for the very task that it starts.
    may_block = (ends - starts >= _BLOCKED_NS) | contains(api.name, "Memcpy")
    by_launch = np.argsort(queue.launches, kind="stable")
    own = pick(by_launch, np.searchsorted(queue.launches[by_launch], starts, "right") - 1)
    blocks = may_block & (pick(queue.launches, own) == starts) & (pick(queue.ends, own) <= ends)
    task = np.where(blocks, own, last)
    waited = (blocks | synchronises) & (pick(queue.ends, task) > starts) & (pick(queue.starts, task) < ends)
    times, task = ends[waited], task[waited]
    if not synchronises.any():
        drained = _unrecorded_waits(profile, queue)
        times, task = np.append(times, queue.ends[drained]), np.append(task, drained)
    order = np.argsort(times, kind="stable")
    return times[order], task[order]


def _unrecorded_waits(profile: Profile, queue: _Queue) -> Array:
    """Infer unrecorded waits from the tasks with which the device ran dry under a silent host."""
    linked = queue.launches != UNKNOWN
    launches, reach = np.sort(queue.launches[linked]), np.maximum.accumulate(queue.ends)
    dry = np.flatnonzero(np.append(queue.starts[1:], reach[-1]) >= reach)
    ends = reach[dry]
    # All that was launched has run, and nothing was launched for a while.
    begun = np.searchsorted(launches, ends)
    silent = (begun <= np.cumsum(linked)[dry]) & (ends - pick(launches, begun - 1) >= _BLOCKED_NS)
    if is_timed(profile.operators):
        working = host_calls(profile.operators)
        working = working[~mapped(working.name, re.compile(r"aten::(item|to|copy_|is_nonzero)$").match, bool)]
        silent &= ~Cover.of(working).covers(ends)
    drained: Array = queue.last_to_end()[dry[silent]]
    return drained


def _walk(before: list[int], last: int) -> Array:
    chain = []
    while last != UNKNOWN:
        chain.append(last)
        last = before[last]
    return np.array(chain[::-1], np.int64)


def _pieces(edges: Array, kinds: Array, rows: Array, tasks: Table, steps: Table) -> Table:
    """Make the table of the path.

    A task's pieces belong to its step, and the host's to the step in which they lie.
    """
    ended = steps[steps.duration_us.notna()]
    cuts = np.concatenate([ended.start_ns, end_ns(ended)])
    cuts = cuts[pick(kinds, np.searchsorted(edges[:-1], cuts, "right") - 1) == HOST]
    source, starts, ends = split(edges[:-1], edges[1:], cuts)
    kinds, rows = kinds[source], rows[source]
    step = pick(tasks.step, rows)
    if len(steps):
        at = np.searchsorted(steps.start_ns, starts, "right") - 1
        over = (starts - pick(steps.start_ns, at)) / 1000 >= pick(steps.duration_us, at, np.nan)
        step = np.where(kinds == HOST, np.where(over, UNKNOWN, pick(steps.step, at)), step)
    pieces = PathPieces(
        kind=kinds,
        step=step,
        start_ns=starts,
        duration_us=(ends - starts) / 1000,
        task=pick(tasks.index, rows),
        name=pick(op_keys(tasks), rows, ""),
    )
    return pieces[pieces.step.isin(steps.step)] if len(steps) else pieces


def host_path(profile: Profile, steps: Table) -> Table:
    """Find the path without a device: the host's work, and collectives where no operator runs beside them."""
    tasks, work = profile.tasks, Cover.of(host_work(profile))
    whole = Cover.of(steps if len(steps) else profile.operators)
    calls = tasks.sort_values("start_ns")
    bounds = np.concatenate(
        [whole.starts, whole.ends, *(() if len(steps) else (calls.start_ns, end_ns(calls)))]
    )
    cuts = np.concatenate([calls.start_ns, end_ns(calls), *((work.starts, work.ends) if len(calls) else ())])
    edges = np.unique(np.concatenate([[bounds.min(), bounds.max()], cuts.clip(bounds.min(), bounds.max())]))
    starts, reach = edges[:-1], np.maximum.accumulate(end_ns(calls))
    # The earliest collective that is still running.
    running = np.searchsorted(reach, starts, "right")
    exposed = (pick(calls.start_ns, running, bounds.max()) <= starts) & (work.within(starts, edges[1:]) == 0)
    return _pieces(
        edges, np.where(exposed, COLLECTIVE, HOST), np.where(exposed, running, UNKNOWN), calls, steps
    )


def _on_launching_threads(spans: Table, tasks: Table) -> Array:
    """Tell which calls are on a thread that launches tasks.

    A thread that launches nothing, such as a watchdog or one that pins memory, holds nothing up.
    """
    found: Array = spans.thread.isin(tasks.launch_thread.unique()).to_numpy()
    return found if found.any() else np.ones(len(spans), bool)


def host_calls(operators: Table) -> Table:
    """Return the calls that say what the host is doing: the outermost operators, and the data loader."""
    loader = starts_with(operators.name, names.DATA_LOADER)
    return operators[operators.outermost | loader]


def mark_path(profile: Profile) -> None:
    """Give each task and host call its time on the path.

    A host call's `path_us` includes that of the calls within it.
    """
    path, tasks = profile.path, profile.tasks
    spent = path[path.kind <= COPY].groupby("task").duration_us.sum()
    tasks["path_us"] = spent.reindex(tasks.index, fill_value=0.0)
    host, launching = Cover.of(path[path.kind == HOST]), Cover.of(path[path.kind.isin((LAUNCH, GAP))])
    for spans in profile.host_tables:
        if not is_timed(spans):
            continue
        # A collection stops every thread.
        leads = True if spans is profile.pauses else _on_launching_threads(spans, tasks)
        on_path = host.overlap(spans) * leads
        if spans is profile.api and profile.platform == "npu":
            # torch_npu hands its launches to a thread of its own.
            on_path += launching.overlap(spans)
        spans["path_us"] = on_path / 1000
