"""The parts of a step, such as prefill and decode: each is timed, and is a range under the profiler."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

PHASE = "fusebench::phase::"


class _HostEvent:
    """The CPU's counterpart of a device's event."""

    def record(self) -> None:
        self._time_s = time.perf_counter()

    def synchronize(self) -> None:
        """Does nothing, since the CPU has no queue."""

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time_s - self._time_s)


class Stopwatch:
    """Times phases with events in the device's queue, so that the host never waits inside a step."""

    def __init__(self, device: str) -> None:
        self.phase: str | None = None
        self._kind = device.partition(":")[0]
        self._starts: list[tuple[str | None, Any]] = []
        # Kept from step to step, since a device has a limited number of events and is slow to make one.
        self._events: list[Any] = []
        self._range = ExitStack()

    @contextmanager
    def step(self, first: str | None = None) -> Iterator[None]:
        self._starts.clear()
        self.switch(first)
        try:
            yield
        finally:
            self.switch(None)

    def switch(self, phase: str | None) -> None:
        import torch

        if len(self._events) == len(self._starts):
            on_host = self._kind == "cpu"
            self._events.append(
                _HostEvent() if on_host else getattr(torch, self._kind).Event(enable_timing=True)
            )
        event = self._events[len(self._starts)]
        event.record()
        self._starts.append((phase, event))
        self._range.close()
        self.phase = phase
        if phase:
            self._range.enter_context(torch.profiler.record_function(PHASE + phase))

    def spent_s(self) -> dict[str, float]:
        """Returns the seconds of each phase in the last step. It waits for that step's end."""
        spent_s: defaultdict[str, float] = defaultdict(float)
        if self._starts:
            self._starts[-1][1].synchronize()
        for (phase, start), (_, end) in pairwise(self._starts):
            if phase:
                spent_s[phase] += start.elapsed_time(end) / 1000
        return spent_s

    def metrics(self) -> dict[str, float]:
        return {f"{phase}_s": seconds for phase, seconds in self.spent_s().items()}
