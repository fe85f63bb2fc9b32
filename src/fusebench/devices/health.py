"""Sampling a device during a run, and flagging a run that shared it or ran hot."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from fusebench.config.device import DeviceOptions
from fusebench.devices import host
from fusebench.devices.discovery import VENDORS, Device
from fusebench.devices.readings import DeviceProcess, Reading
from fusebench.errors import FusebenchError

MAX_SAMPLES = 1000
SHARED_CPU_PCT = 25
"""Others' use of our cores, averaged over the run, from which a CPU counts as shared."""

_MEASURES = ("utilization_pct", "memory_used_mb", "temperature_c", "power_w")
# Sampling slows down rather than use more than this part of one core.
_MAX_DUTY = 0.01


class _ForeignProcesses:
    """Tells the processes on an accelerator that are not ours.

    In a container the driver lists the host's ids, which match nothing that we can see. Each process of
    ours that has the device open but is not listed then accounts for one id that came after we began.
    """

    def __init__(self) -> None:
        self._ours: set[int] = set()
        self._before_us: set[int] | None = None
        self._listed: Counter[int] = Counter()
        self._unexplained: Counter[int] = Counter()
        self._names: dict[int, str | None] = {}

    def count(self, listed: tuple[DeviceProcess, ...], family: set[int], on_device: set[int]) -> int:
        # Kept, since a driver goes on listing a process while it frees its memory.
        self._ours |= family
        others = {user.pid: user for user in listed if not self._ours & {user.pid, user.container_pid}}
        if self._before_us is None:
            self._before_us = set(others)
        unlisted = on_device - {pid for user in listed for pid in (user.pid, user.container_pid)}
        # An id that was taken for ours before is taken for ours again.
        likeliest = sorted(
            set(others) - self._before_us, key=lambda pid: (self._unexplained[pid], -self._listed[pid], pid)
        )
        unexplained = set(others) - set(likeliest[: len(unlisted)])
        self._listed.update(set(others))
        self._unexplained.update(unexplained)
        self._names |= {pid: user.name for pid, user in others.items()}
        return len(unexplained)

    def found(self) -> list[tuple[int, str | None]]:
        """Returns the processes that were seen twice. One sighting may be a worker of ours as it ends."""
        return [
            (pid, self._names[pid])
            for pid, times in sorted(self._unexplained.items())
            if times >= 2 and times > self._listed[pid] / 2
        ]


class HealthMonitor:
    def __init__(self, device: Device, options: DeviceOptions) -> None:
        self._device = device
        self._hot_c = options.hot_c
        self._host = host.HostLoad() if device.kind == "cpu" else None
        self._foreign = _ForeignProcesses()
        self._started = time.monotonic()
        self._guard = threading.Lock()
        self._samples: list[dict[str, float | None]] = []
        self._taken = 0
        self._keep_every = 1
        self._peaks: dict[str, float] = {}
        self._memory_total_mb: float | None = None
        self._faults: set[str] = set()
        self._errors: Counter[str] = Counter()
        self._busiest: list[tuple[int, str]] | None = None

    def sample(self) -> None:
        """Takes one reading. It never raises, since a run must not fail because it could not be watched."""
        try:
            reading, extra = self._read()
        except (FusebenchError, OSError, psutil.Error) as error:
            with self._guard:
                self._errors[str(error)] += 1
            return
        values = {name: getattr(reading, name) for name in _MEASURES} | extra
        with self._guard:
            for name, value in values.items():
                if value is not None:
                    self._peaks[name] = max(value, self._peaks.get(name, value))
            self._memory_total_mb = reading.memory_total_mb or self._memory_total_mb
            if reading.health and reading.health.upper() not in ("OK", "NA"):
                self._faults.add(reading.health)
            if self._taken % self._keep_every == 0:
                self._samples.append({"time_s": round(time.monotonic() - self._started, 2), **values})
            self._taken += 1
            if len(self._samples) > MAX_SAMPLES:
                self._samples, self._keep_every = self._samples[::2], self._keep_every * 2

    def _read(self) -> tuple[Reading, dict[str, float | None]]:
        if self._host:
            reading, others_pct = self._host.read()
            return reading, {"others_pct": others_pct}
        vendor = VENDORS[self._device.kind]
        # Before and after, since the tool takes a second or more and workers come and go meanwhile.
        family = {process.pid for process in host.family()}
        on_device = {pid for pid in family if host.has_open(pid, vendor.DEVICE_FILES)}
        reading = vendor.read(self._device.address, self._device.env)
        family |= {process.pid for process in host.family()}
        on_device |= {pid for pid in family if host.has_open(pid, vendor.DEVICE_FILES)}
        if reading.processes is None:
            return reading, {"other_processes": None}
        with self._guard:
            return reading, {"other_processes": self._foreign.count(reading.processes, family, on_device)}

    def finish(self) -> None:
        self.sample()
        self._busiest = self._host.busiest_others() if self._host else None

    def summary(self) -> dict[str, Any]:
        """Returns the readings so far as plain data. `shared` and `hot` are None where nothing tells."""
        with self._guard:
            others_pct = self._host.others_pct() if self._host else None
            others = [] if self._host else self._foreign.found()
            shared = bool(others) if "other_processes" in self._peaks else None
            if self._host and others_pct is not None and (shared := others_pct >= SHARED_CPU_PCT):
                others += self._host.busiest_others() if self._busiest is None else self._busiest
            peak_c = self._peaks.get("temperature_c")
            health = {
                "device": self._device.name,
                "sample_count": self._taken,
                "samples": list(self._samples),
                "peaks": dict(self._peaks),
                "memory_total_mb": self._memory_total_mb,
                "shared": shared,
                "others_pct": others_pct,
                "other_processes": [{"pid": pid, "name": name} for pid, name in others],
                "hot": None if peak_c is None else peak_c >= self._hot_c,
                "hot_c": self._hot_c,
            }
            return health | {"warnings": self._warnings(health)}

    def _warnings(self, health: dict[str, Any]) -> list[str]:
        name = self._device.name
        warnings = []
        if health["shared"]:
            others = health["other_processes"][:5]
            who = ", ".join(f"{other['name'] or 'a process'} (id {other['pid']})" for other in others)
            load = f", which used {health['others_pct']:.0f}% of its cores" if self._host else ""
            warnings.append(
                f"{name} was shared with other work{load}{f': {who}' if who else ''}. "
                "Timings may be off. Run again when it is idle."
            )
        if health["hot"]:
            warnings.append(
                f"{name} reached {self._peaks['temperature_c']:g} °C and may have slowed its clock. "
                "Check its cooling and run again."
            )
        if self._faults:
            warnings.append(
                f"{name} reported its health as {' and '.join(sorted(self._faults))}. "
                f"See `npu-smi info -t health -i {self._device.address[0]} -c {self._device.address[-1]}`."
            )
        if (failed := self._errors.total()) > self._taken:
            warnings.append(
                f"{name} could not be watched ({failed} of {failed + self._taken} samples failed), so "
                f"sharing or heat may have gone unseen. {self._errors.most_common(1)[0][0]}"
            )
        return warnings


@contextmanager
def watch(device: Device, options: DeviceOptions) -> Iterator[HealthMonitor]:
    """Sample in the background. Enter it with the device locked and before any worker starts."""
    watcher = HealthMonitor(device, options)
    interval_s = options.sample_s or (1 if device.kind == "cpu" else 5)
    stopped = threading.Event()

    def keep_sampling() -> None:
        cost_s = 0.0
        while not stopped.wait(options.sample_s or max(interval_s, cost_s / _MAX_DUTY)):
            before_s = time.thread_time()
            watcher.sample()
            cost_s = time.thread_time() - before_s

    watcher.sample()
    thread = threading.Thread(target=keep_sampling, name="fusebench-health", daemon=True)
    thread.start()
    try:
        yield watcher
    finally:
        stopped.set()
    # Not reached after an error or an interrupt, which should not wait for a slow tool.
    thread.join()
    watcher.finish()
