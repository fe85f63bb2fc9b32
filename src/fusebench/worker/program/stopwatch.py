"""Adding up the time of calls, without ever making the program wait for its accelerator."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Stopwatch:
    """On an accelerator a call lasts from an event before its kernels to one after them."""

    def __init__(self) -> None:
        self.calls = 0
        self._total_s = 0.0
        self._pending: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def timing(self, device: Any) -> Iterator[None]:
        self.calls += 1
        backend = getattr(sys.modules["torch"], device.type) if device.type in ("cuda", "npu") else None
        if backend is None or backend.is_current_stream_capturing():
            start_s = time.perf_counter()
            try:
                yield
            finally:
                self._total_s += time.perf_counter() - start_s
            return
        start, end = backend.Event(enable_timing=True), backend.Event(enable_timing=True)
        start.record(backend.current_stream(device))
        try:
            yield
        finally:
            end.record(backend.current_stream(device))
            self._pending.append((start, end))
            self._collect(wait=False)

    def total_s(self) -> float:
        """Return the time of all calls, once the device has finished them."""
        self._collect(wait=True)
        return self._total_s

    def _collect(self, wait: bool) -> None:
        # A copy, since another thread may collect too.
        for pair in list(self._pending):
            start, end = pair
            if not (wait or end.query()):
                return
            end.synchronize()
            try:
                self._pending.remove(pair)
            except ValueError:
                continue
            self._total_s += start.elapsed_time(end) / 1000
