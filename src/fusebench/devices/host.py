"""The host's load, and which part of it is our own."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from fusebench.devices.readings import Reading

_PREFECT_SERVER = ("prefect.server.api.server", "prefect server start")
_CPU_SENSORS = ("coretemp", "k10temp", "cpu_thermal", "cpu-thermal")
# The kernel counts in ticks of 10 ms, so a shorter span is mostly rounding.
_MIN_SPAN_S = 0.2


def family() -> list[psutil.Process]:
    """This process and its descendants."""
    process = psutil.Process()
    return [process, *process.children(recursive=True)]


def has_open(pid: int, prefix: str) -> bool:
    """Whether a process has a file open whose path begins so."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if str(descriptor.readlink()).startswith(prefix):
                    return True
    return False


def _cpu_s(processes: Iterable[psutil.Process]) -> float:
    """With the children that they have reaped, so that a worker's time outlasts the worker."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class HostLoad:
    """Reads the cores that this process may use. Each reading covers the time since the last."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._servers = set()
        self._at_start = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                self._at_start[process] = sum(process.cpu_times()[:2])
                if any(mark in " ".join(process.cmdline()) for mark in _PREFECT_SERVER):
                    self._servers.add(process)
        self._first = self._last = self._clocks()

    def _ours(self) -> set[psutil.Process]:
        return {*family(), *self._servers}

    def _clocks(self) -> tuple[float, float, float, int]:
        """Core-seconds in all, those that were busy, those that were ours, and the number of cores."""
        each = psutil.cpu_times(percpu=True)
        each = [times for at, times in enumerate(each) if self._cores is None or at in self._cores] or each
        # Guest time is already part of user time.
        total = sum(sum(times[:8]) for times in each)
        idle = sum(times.idle + getattr(times, "iowait", 0) for times in each)
        return total, total - idle, _cpu_s(self._ours()), len(each)

    def read(self) -> tuple[Reading, float | None]:
        """The host's state, and the percentage of our cores that others used."""
        now = self._clocks()
        busy_pct, others_pct = _shares(self._last, now)
        if busy_pct is not None:
            self._last = now
        memory = psutil.virtual_memory()
        used_mb = round((memory.total - memory.available) / 2**20)
        return Reading(busy_pct, used_mb, round(memory.total / 2**20), _temperature_c()), others_pct

    def others_pct(self) -> float | None:
        """Over all readings so far."""
        return _shares(self._first, self._last)[1]

    def busiest_others(self) -> list[tuple[int, str]]:
        """Ids and names of those still alive, leaving out any that used under 5% of a core."""
        least_s = 0.05 * (self._last[0] - self._first[0]) / self._last[3]
        ours = self._ours()
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                used_s = sum(process.cpu_times()[:2]) - self._at_start.get(process, 0)
                if used_s > least_s and process not in ours:
                    found.append((used_s, process.pid, process.name()))
        return [(pid, name) for _, pid, name in sorted(found, reverse=True)[:5]]


def _shares(
    before: tuple[float, float, float, int], after: tuple[float, float, float, int]
) -> tuple[float | None, float | None]:
    total, busy, ours = (after[at] - before[at] for at in range(3))
    if total < _MIN_SPAN_S * after[3]:
        return None, None
    return _percent(busy / total), _percent((busy - max(ours, 0)) / total)


def _percent(share: float) -> float:
    return round(100 * min(max(share, 0), 1), 1)


def _temperature_c() -> float | None:
    try:
        sensors = psutil.sensors_temperatures()
    except (AttributeError, OSError):
        return None
    return max((sensor.current for name in _CPU_SENSORS for sensor in sensors.get(name, ())), default=None)
