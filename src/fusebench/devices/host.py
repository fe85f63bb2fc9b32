"""The host's load, and which part of it is our own."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from fusebench.devices.readings import Reading

SERVER_MARK = "fusebench-server"
"""On the command line of our server, whose load is not somebody else's."""
_PREFECT_SERVER = ("prefect.server.api.server", "prefect server start", SERVER_MARK)
_CPU_SENSORS = ("coretemp", "k10temp", "cpu_thermal", "cpu-thermal")
# The kernel counts in ticks of 10 ms, so a shorter span is mostly rounding.
_MIN_SPAN_S = 0.2


def family() -> list[psutil.Process]:
    """Returns this process and its descendants."""
    process = psutil.Process()
    return [process, *process.children(recursive=True)]


def has_open(pid: int, prefix: str) -> bool:
    """Tells whether a process has a file open whose path has this beginning."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if str(descriptor.readlink()).startswith(prefix):
                    return True
    return False


def _cpu_s(processes: Iterable[psutil.Process]) -> float:
    """Returns the processes' CPU time, with that of reaped children, so that it outlasts a worker."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class _Clocks(NamedTuple):
    """Core-seconds."""

    total_s: float
    busy_s: float
    ours_s: float


class HostLoad:
    """Reads the cores that this process may use. Each reading covers the time since the last."""

    def __init__(self) -> None:
        allowed = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
        self._cores = set(allowed(0))
        self._servers = set()
        self._at_start = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                self._at_start[process] = sum(process.cpu_times()[:2])
                if any(mark in " ".join(process.cmdline()) for mark in _PREFECT_SERVER):
                    self._servers.add(process)
        self._last = self._clocks()
        self._total_s = self._others_s = 0.0

    def _ours(self) -> set[psutil.Process]:
        return {*family(), *self._servers}

    def _clocks(self) -> _Clocks:
        each = psutil.cpu_times(percpu=True)
        # A container may show only its own cores, numbered from 0.
        if len(each) > len(self._cores):
            each = [times for at, times in enumerate(each) if at in self._cores]
        # The fields after the eighth, guest time, are already part of user time.
        total_s = sum(sum(times[:8]) for times in each)
        idle_s = sum(times.idle + getattr(times, "iowait", 0) for times in each)
        return _Clocks(total_s, total_s - idle_s, _cpu_s(self._ours()))

    def read(self) -> tuple[Reading, float | None]:
        """Returns the host's state, and the percentage of our cores that others used."""
        now = self._clocks()
        total_s, busy_s, ours_s = (after - before for after, before in zip(now, self._last, strict=True))
        busy_pct = others_pct = None
        if total_s >= _MIN_SPAN_S * len(self._cores):
            self._last = now
            busy_pct = _percent(busy_s / total_s)
            # Our time falls when a descendant is orphaned and takes its own along. That span tells nothing.
            if ours_s > -_MIN_SPAN_S:
                others_pct = _percent((busy_s - ours_s) / total_s)
                self._total_s += total_s
                self._others_s += busy_s - ours_s
        return Reading(busy_pct, *memory_mb(), _temperature_c()), others_pct

    def others_pct(self) -> float | None:
        """Returns the percentage of our cores that others used, over all readings so far."""
        return _percent(self._others_s / self._total_s) if self._total_s else None

    def busiest_others(self) -> list[tuple[int, str]]:
        """Return the ids and names of other live processes that used at least 5% of a core."""
        least_s = 0.05 * self._total_s / len(self._cores)
        ours = self._ours()
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                used_s = sum(process.cpu_times()[:2]) - self._at_start.get(process, 0)
                if used_s > least_s and process not in ours:
                    found.append((used_s, process.pid, process.name()))
        return [(pid, name) for _, pid, name in sorted(found, reverse=True)[:5]]


def memory_mb() -> tuple[int, int]:
    """Return the memory that is in use, and all there is."""
    memory = psutil.virtual_memory()
    return (memory.total - memory.available) >> 20, memory.total >> 20


def _percent(share: float) -> float:
    return round(100 * min(max(share, 0), 1), 1)


def _temperature_c() -> float | None:
    try:
        sensors = psutil.sensors_temperatures()
    except (AttributeError, OSError):
        return None
    return max((sensor.current for name in _CPU_SENSORS for sensor in sensors.get(name, ())), default=None)
