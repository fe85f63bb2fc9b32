"""`fusebench.Profiler`: a block of a script or notebook, profiled in its own process, with no server."""

import gzip
import json
import os
import re
import sys
import tempfile
import threading
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, get_args
from urllib.parse import quote, unquote

from fusebench.errors import FusebenchError, InputError, suggest
from fusebench.files import atomic, write_json
from fusebench.profiler import views
from fusebench.profiler.findings import MarkerInterval, SessionResult, compare, read_recording
from fusebench.profiler.footprint import HostMemory, ModuleCalls
from fusebench.profiler.recording import Mode, Recording
from fusebench.profiles.tables import MB
from fusebench.render.html import to_fragment
from fusebench.render.terminal import print_document

_MARK = "fusebench::mark::"
_QUOTED_MARK = re.compile(rf'"({_MARK}[\w%./~-]*)"'.encode())


class _Marker(NamedTuple):
    label: str
    at_s: float
    rss_bytes: int


class _Printed(dict[str, Any]):
    """A result that is on the screen already, so a notebook need not show it again."""

    def _ipython_display_(self) -> None:
        pass


class Profiler:
    """Profiles the code between `start()` and `stop()`, or in a `with` block, on a CPU, CUDA or an NPU.

    `mode` is "operator" (the least overhead), "timeline" (also shapes, Python calls and modules) or
    "memory" (also allocations). Operators are recorded if torch was imported before the start.
    """

    _running: ClassVar["Profiler | None"] = None

    def __init__(self, name: str = "profile", mode: Mode = "operator") -> None:
        if mode not in get_args(Mode):
            raise InputError(f"mode: '{mode}' is not valid. {suggest(str(mode), get_args(Mode))}")
        self.name = str(name)
        self.mode = mode
        self._markers: list[_Marker] = []
        self._recording: Recording | None = None
        self._calls: ModuleCalls | None = None
        self._cached_result: SessionResult | None = None
        self._in_with_block = False

    def __enter__(self) -> "Profiler":
        self.start()
        self._in_with_block = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._in_with_block = False
        if Profiler._running is self:
            self.stop()

    def start(self) -> None:
        """Begin recording. Starting again after `stop()` discards the earlier result."""
        if running := Profiler._running:
            if running._in_with_block:
                raise FusebenchError(
                    f"Profiler '{running.name}' is running. Use its mark() for a part of it."
                )
            # A notebook cell that failed before its stop() and is run again has lost the old object.
            running.stop()
            warnings.warn(f"Profiler '{running.name}' was still running, and is now stopped.", stacklevel=2)
        torch = sys.modules.get("torch")
        recording = Recording(torch, self.mode) if torch else None
        if recording:
            recording.start()
        self._recording, self._cached_result, self._thread = recording, None, threading.get_ident()
        self._calls = ModuleCalls(torch) if torch and self.mode == "memory" else None
        self._memory = HostMemory(0.005 if self.mode == "memory" else 0.05)
        self._markers = [_Marker("start", 0.0, self._memory.start_bytes)]
        Profiler._running = self
        self._cpu_s, self._start_s = time.process_time(), time.perf_counter()

    def mark(self, label: str) -> None:
        """Note this moment under `label`, once the device has finished what is queued."""
        if Profiler._running is not self:
            raise FusebenchError(f"Profiler '{self.name}' is not running, so there is nothing to mark.")
        if self._recording:
            self._recording.synchronize()
        at_s = time.perf_counter() - self._start_s
        if self._recording:
            # torch writes "unknown" for a name that is not plain ASCII.
            with self._recording.range(_MARK + quote(str(label), errors="replace")):
                pass
        self._markers.append(_Marker(str(label), at_s, self._memory.sample()))

    def stop(self) -> None:
        """End the recording, once the device has finished what is queued."""
        if Profiler._running is not self:
            raise FusebenchError(f"Profiler '{self.name}' is not running. Call start() first.")
        if self._recording and threading.get_ident() != self._thread:
            raise FusebenchError(f"Profiler '{self.name}' must be stopped in the thread that started it.")
        try:
            if self._recording:
                self._recording.synchronize()
        finally:
            total_s, self._cpu_s = time.perf_counter() - self._start_s, time.process_time() - self._cpu_s
            Profiler._running = None
            if self._recording:
                self._recording.end_step()
            # Before the profiler gathers its events, which takes memory too.
            self._memory.stop()
            self._markers.append(_Marker("stop", total_s, self._memory.end_bytes))
            self._missed_torch = not self._recording and "torch" in sys.modules
            if self._calls:
                self._calls.stop()
            if self._recording:
                self._recording.stop()

    def get_total_time(self) -> float:
        """Return the seconds from start to stop, the profiler's overhead on each operator included."""
        self._require_result()
        return self._markers[-1].at_s

    def get_recommendations(self) -> list[str]:
        """Return what to change, with the evidence. The most time at stake comes first."""
        return self._result().recommendations

    def report(self) -> None:
        """Print the time, the bottleneck, the markers, the top operators, memory and advice."""
        print_document(views.report(self._result()))

    def print_operator_summary(self, top: int = 20) -> None:
        """Print the `top` operators by time."""
        print_document(views.operator_summary(self._result(), top))

    def print_memory_summary(self, top: int = 10) -> None:
        """Print the process's memory; in memory mode also the tensors', and the `top` operators by it."""
        print_document(views.memory_summary(self._result(), top))

    def compare_with(self, other: "Profiler") -> dict[str, Any]:
        """Print and return how `other`, the variant, differs from this one, the baseline."""
        if not isinstance(other, Profiler):
            raise InputError(f"compare_with takes another Profiler, not {type(other).__name__}.")
        difference = compare(self._result(), other._result())
        print_document(views.comparison(difference))
        return _Printed(difference.summary())

    def save_timeline(self, path: str | os.PathLike[str]) -> Path:
        """Write a trace for ui.perfetto.dev or chrome://tracing, gzipped if `path` ends in .gz."""
        self._require_result()
        target = Path(path).expanduser()
        if target.is_dir():
            raise InputError(f"{target}: is a folder. Name a file, such as {target / 'timeline.json'}.")
        with tempfile.TemporaryDirectory(prefix="fusebench-timeline-") as folder:
            trace = self._recording.trace() if self._recording else None
            if trace is None:
                write_json(trace := Path(folder, "trace.json"), {"traceEvents": self._own_events()})
            opener: Any = gzip.open if target.suffix == ".gz" else open
            with atomic(target) as partial, trace.open("rb") as source, opener(partial, "wb") as copy:
                copy.writelines(map(_with_plain_labels, source))
        return target

    def __repr__(self) -> str:
        state = "running" if Profiler._running is self else "not started"
        state = f"{self._markers[-1].at_s:.4g} s" if self._has_result() else state
        return f"<Profiler {self.name!r}, {self.mode} mode, {state}>"

    def _repr_html_(self) -> str | None:
        return to_fragment(views.report(self._result())) if self._has_result() else None

    def _has_result(self) -> bool:
        return bool(self._markers) and Profiler._running is not self

    def _require_result(self) -> None:
        if not self._has_result():
            fix = "Call stop() or leave the with block" if self._markers else "Run code under it"
            raise FusebenchError(f"Profiler '{self.name}' has no result yet. {fix} first.")

    def _own_events(self) -> list[dict[str, Any]]:
        where = {"pid": os.getpid(), "tid": 0}
        events = [{"ph": "X", "name": self.name, "ts": 0, "dur": 1e6 * self._markers[-1].at_s, **where}]
        for label, at_s, rss_bytes in self._markers:
            events.append({"ph": "i", "s": "p", "name": label, "ts": 1e6 * at_s, **where})
            events.append(
                {"ph": "C", "name": "Memory", "ts": 1e6 * at_s, "args": {"MB": rss_bytes / MB}, **where}
            )
        return events

    def _intervals(self) -> list[MarkerInterval]:
        total_s = self._markers[-1].at_s
        return [
            MarkerInterval(
                begin.label,
                end.label,
                begin.at_s,
                end.at_s - begin.at_s,
                (end.at_s - begin.at_s) / total_s,
                end.rss_bytes / MB,
            )
            for begin, end in pairwise(self._markers)
        ]

    def _result(self) -> SessionResult:
        total_s = self.get_total_time()
        if self._cached_result:
            return self._cached_result
        memory, recording = self._memory, self._recording
        rss_mb = memory.start_bytes / MB, memory.peak_bytes / MB, memory.end_bytes / MB
        found = SessionResult(self.name, self.mode, total_s, self._cpu_s, self._intervals(), rss_mb)
        if self._missed_torch:
            found.notes.append(
                "torch was imported after the start, so no operator was recorded. Import it first."
            )
        elif recording and recording.lost:
            found.notes.append(recording.lost)
        elif recording:
            try:
                found.analysis, found.tensors = read_recording(recording.files(), self._calls, recording.kind)
            except InputError as error:
                found.notes.append(f"The profiler left no operators to read: {error}")
        self._cached_result = found
        return found


def _with_plain_labels(line: bytes) -> bytes:
    return _QUOTED_MARK.sub(lambda found: json.dumps(unquote(found[1].decode())).encode(), line)
