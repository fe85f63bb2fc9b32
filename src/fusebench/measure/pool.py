"""Decides which worker processes start, which are used again, and when they end.

Callers say what they want a process for. Reuse only saves a load, and never gives one measurement the same
process twice, because its interval must include the spread between processes. `screening` is the exception.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fusebench.config.measure import Limits, Measure
from fusebench.files import safe_name
from fusebench.measure.side import Side
from fusebench.measure.statistics import MIN_ROUNDS
from fusebench.measure.worker import SideFault, Worker, start_worker
from fusebench.worker.readings import PEAK_MEMORY

logger = logging.getLogger(__name__)

Layout = Literal["shared", "separate", "in_turn"]

# Of the device's memory: what idle workers may hold, and what all live ones may.
_IDLE_SHARE = 0.3
_USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Footprint:
    """Says whether a side's process can be used again, and how much memory it takes. Zero is unknown."""

    stateless: bool = False
    used_bytes: int = 0
    device_bytes: int = 0


UNKNOWN = Footprint()


@dataclass
class _Process:
    worker: Worker
    side: Side
    cleanup: ExitStack
    measurements: set[object] = field(default_factory=set)
    """The measurements that it has had a round in."""


class Pool:
    def __init__(self, logs: Path, limits: Limits, reuse: bool = True) -> None:
        self._logs = logs
        self._limits = limits
        self._reuse = reuse
        self._idle: list[_Process] = []
        # By the name of a side: how many of its processes may stay idle.
        self._capacity: dict[str, int] = {}
        self._discarded: set[Worker] = set()
        self._resident: Side | None = None

    def __len__(self) -> int:
        return len(self._idle)

    @contextmanager
    def fresh(self, side: Side) -> Iterator[Worker]:
        """Load the side in a new process, which ends with the block."""
        process = self._start(side)
        with process.cleanup:
            process.worker.load(side)
            yield process.worker

    @contextmanager
    def alone(self, side: Side) -> Iterator[Worker]:
        """Load the side, in its idle process if `plan` has left one. The process ends with the block."""
        process = self._take(side, object()) or self._start(side)
        with process.cleanup:
            _load_missing(process.worker, [side])
            yield process.worker

    def holds(self, side: Side) -> bool:
        return any(idle.side == side for idle in self._idle)

    def loaded(self, side: Side) -> AbstractContextManager[Worker]:
        """Load the side for work that is not timed, and that needs no process of its own."""
        return self._resident_with([side]) if self.screens(side) else self.fresh(side)

    @contextmanager
    def for_inspection(self, side: Side) -> Iterator[Worker]:
        """Load the side for its first calls. The process ends with the block, unless `offer` is called."""
        if self.screens(side):
            with self._resident_with([side]) as worker:
                yield worker
            return
        self._limit(side.name, 0)
        with self._using(self._start(side)) as worker:
            worker.load(side)
            yield worker

    def offer(self, side: Side, footprint: Footprint, reference: Footprint) -> None:
        """Keep the process that is being inspected, if a round of timing can use it and there is room."""
        if self._is_timed_at_once(side):
            self._limit(side.name, 1)
        elif not self.screens(side):
            self._limit(side.name, min(1, self._room_for(footprint, reference)))

    def plan(
        self,
        baseline: Side,
        variant: Side,
        settings: Measure,
        footprints: tuple[Footprint, Footprint] = (UNKNOWN, UNKNOWN),
    ) -> Layout:
        """Choose where two sides are timed, and end the idle processes that would be in their way."""
        if self.screens(baseline) and self.screens(variant):
            return "shared"
        reference, other = footprints
        used_bytes = reference.used_bytes + other.used_bytes
        needed = used_bytes / reference.device_bytes if reference.device_bytes else 0
        if baseline.launcher.fills_device(baseline) or variant.launcher.fills_device(variant):
            needed = 1
        layout: Layout = "separate" if needed <= _USABLE_SHARE else "in_turn"
        if settings.layout != "auto":
            layout = settings.layout
        # A process has only one peak of memory.
        elif variant.can_share_process_with(baseline) and settings.metric != PEAK_MEMORY:
            layout = "shared"
        if layout == "in_turn" or needed > _USABLE_SHARE - _IDLE_SHARE:
            if not self._is_timed_at_once(variant):
                self.clear()
        else:
            # Both sides of a step with state must start from their first call.
            room = self._room_for(reference, reference) if other.stateless else 0
            self._limit(baseline.name, min(MIN_ROUNDS, room))
        return layout

    @contextmanager
    def together(self, baseline: Side, variant: Side, measurement: object) -> Iterator[Worker]:
        """Load both sides in one process, for one round of a measurement."""
        if self.screens(baseline) and self.screens(variant):
            with self._resident_with([baseline, variant]) as worker:
                yield worker
            return
        idle = self._take(variant, measurement) or self._take(baseline, measurement)
        process = idle or self._start(variant)
        with process.cleanup:
            _load_missing(process.worker, [baseline, variant])
            yield process.worker

    @contextmanager
    def apart(
        self, baseline: Side, variant: Side, measurement: object, swapped: bool
    ) -> Iterator[tuple[Worker, Worker]]:
        """Load each side in a process of its own, for one round. `swapped` starts the variant's first."""
        order = -1 if swapped else 1
        with ExitStack() as stack:
            processes = []
            for side in [baseline, variant][::order]:
                processes.append(process := self._take(side, measurement) or self._start(side))
                process.measurements.add(measurement)
                stack.enter_context(self._using(process))
            loading = [process for process in processes if not process.worker.loaded]
            for process in loading:
                process.worker.start_loading(process.side)
            for process in loading:
                process.worker.finish_loading(process.side.name)
            first, second = (process.worker for process in processes[::order])
            self.discard(second)
            yield first, second

    @contextmanager
    def screening(self, reference: Side, footprint: Footprint, settings: Measure) -> Iterator[None]:
        """Within the block, one process of `reference` serves every side that can be put on and taken off.

        That is for choosing between candidates. The process ends with the block, so it serves no verdict.
        """
        if self._reuse and footprint.stateless and settings.layout == "auto":
            self._resident = reference
        try:
            yield
        finally:
            self._resident = None
            self.clear()

    def screens(self, side: Side) -> bool:
        """Tell whether the side would run in the one process of `screening`."""
        return self._resident is not None and (
            side == self._resident or side.can_share_process_with(self._resident)
        )

    def discard(self, worker: Worker) -> None:
        """End the worker after its present use, because it is no longer like a new one."""
        self._discarded.add(worker)

    def release(self, name: str) -> None:
        """Free all that is held for the side of this name."""
        self._limit(name, 0)
        for process in [process for process in self._idle if name in process.worker.loaded]:
            try:
                process.worker.unload(name)
            except SideFault:
                self._end(process)

    def clear(self) -> None:
        """End every idle process."""
        self._capacity.clear()
        for process in list(self._idle):
            self._end(process)

    def free_memory_after(self, fault: SideFault) -> bool:
        """End the idle processes if the fault may be for want of their memory. True if any were ended."""
        short = any(words in fault.reason.lower() for words in ("out of memory", "outofmemory", "signal 9"))
        if not (short and self._idle):
            return False
        logger.info("%s: trying again, without the idle workers that hold memory", fault.side)
        self.clear()
        return True

    @contextmanager
    def _resident_with(self, sides: Sequence[Side]) -> Iterator[Worker]:
        resident = self._resident
        assert resident
        self._capacity[resident.name] = max(1, self._capacity.get(resident.name, 0))
        refusal = None
        with self._using(self._take(resident, object()) or self._start(resident)) as worker:
            try:
                _load_missing(worker, [resident, *sides])
                yield worker
            except SideFault as fault:
                # A failed trace or capture of a graph can leave the device's state damaged.
                if fault.verdict != "not_applied" or any(side.captures for side in sides):
                    raise
                refusal = fault
        if refusal:
            raise refusal

    def _is_timed_at_once(self, side: Side) -> bool:
        """A search's candidate that has the device to itself goes first, which saves it a second start."""
        return self._reuse and side.holds_out and side.launcher.fills_device(side)

    def _start(self, side: Side) -> _Process:
        for process in [idle for idle in self._idle if idle.side.launcher.fills_device(idle.side)]:
            self._end(process)
        cleanup = ExitStack()
        started = start_worker(side, self._logs / f"{safe_name(side.name)}.log", self._limits)
        return _Process(cleanup.enter_context(started), side, cleanup)

    def _take(self, side: Side, measurement: object) -> _Process | None:
        """Take an idle process of this side that the measurement has not had."""
        usable = [idle for idle in self._idle if idle.side == side and measurement not in idle.measurements]
        if process := max(usable, key=lambda idle: len(idle.worker.loaded), default=None):
            self._idle.remove(process)
            process.worker.thaw()
        return process

    @contextmanager
    def _using(self, process: _Process) -> Iterator[Worker]:
        """Keep the process after the block if nothing was raised and its side has room. Otherwise end it."""
        name = process.side.name
        with process.cleanup:
            yield process.worker
            has_room = sum(idle.side.name == name for idle in self._idle) < self._capacity.get(name, 0)
            if has_room and process.worker.alive and process.worker not in self._discarded:
                if process.side.device == "cpu":
                    process.worker.freeze()
                process.cleanup = process.cleanup.pop_all()
                self._idle.append(process)
            self._discarded.discard(process.worker)

    def _room_for(self, footprint: Footprint, reference: Footprint) -> int:
        if not (self._reuse and footprint.stateless and reference.stateless and footprint.used_bytes):
            return 0
        return int(_IDLE_SHARE * reference.device_bytes / footprint.used_bytes)

    def _limit(self, name: str, count: int) -> None:
        self._capacity[name] = count
        for process in [idle for idle in self._idle if idle.side.name == name][count:]:
            self._end(process)

    def _end(self, process: _Process) -> None:
        self._idle.remove(process)
        process.cleanup.close()


def _load_missing(worker: Worker, sides: Sequence[Side]) -> None:
    for side in sides:
        if side.name not in worker.loaded:
            worker.load(side, reuse=next(iter(worker.loaded), None))
