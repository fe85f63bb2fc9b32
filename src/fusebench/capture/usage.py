"""Running any program while watching what it uses of the host: time, cores and memory."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from fusebench import processes

_FIRST_INTERVAL_S = 0.02
_MAX_SAMPLES = 2000
_MAX_PROCESSES = 50


@dataclass
class ProcessUsage:
    pid: int
    name: str
    cpu_s: float = 0.0
    peak_rss_bytes: int = 0


@dataclass(frozen=True)
class Usage:
    returncode: int | None
    """None when the time limit ended it."""
    wall_s: float
    user_s: float | None
    system_s: float | None
    busy_cores: float | None
    peak_rss_bytes: int | None
    """The largest sample of the sum over its processes; None if it ended before the first."""
    sample_times_s: list[float] = field(default_factory=list)
    sample_rss_bytes: list[int] = field(default_factory=list)
    processes: list[ProcessUsage] = field(default_factory=list)


class _Sampler:
    """Thins its samples as they grow, so that a long run costs no more than a short one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.interval_s = _FIRST_INTERVAL_S
        self.samples: list[tuple[float, int]] = []
        self.seen: dict[int, ProcessUsage] = {}

    def sample(self, at_s: float) -> None:
        total = 0
        with suppress(psutil.Error):
            root = psutil.Process(self.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error), process.oneshot():
                    name, rss, times = process.name(), process.memory_info().rss, process.cpu_times()
                    usage = self.seen.setdefault(process.pid, ProcessUsage(process.pid, name))
                    usage.name, usage.cpu_s = name, times.user + times.system
                    usage.peak_rss_bytes = max(usage.peak_rss_bytes, rss)
                    total += rss
        if total:
            self.samples.append((at_s, total))
        if len(self.samples) >= _MAX_SAMPLES:
            pairs = zip(self.samples[::2], self.samples[1::2], strict=True)
            self.samples = [max(pair, key=lambda sample: sample[1]) for pair in pairs]
        self.interval_s = min(0.5, max(_FIRST_INTERVAL_S, at_s / 50))


def run_watched(
    command: list[str], *, env: Mapping[str, str], cwd: Path, log: Path, timeout_s: float
) -> Usage:
    user_s = system_s = busy_cores = None
    with processes.spawn(command, log=log, env=env, cwd=cwd) as program:
        start, sampler = time.perf_counter(), _Sampler(program.pid)
        while (
            returncode := program.wait(sampler.interval_s)
        ) is None and time.perf_counter() - start < timeout_s:
            sampler.sample(time.perf_counter() - start)
        wall_s = time.perf_counter() - start
        if returncode is not None and program.spent:
            # Its peak memory is not taken from the kernel, which counts its parent's, at the fork, too.
            wall_s, user_s, system_s = program.spent
            busy_cores = (user_s + system_s) / wall_s
    return Usage(
        returncode,
        wall_s,
        user_s,
        system_s,
        busy_cores,
        max((rss for _, rss in sampler.samples), default=None),
        [at_s for at_s, _ in sampler.samples],
        [rss for _, rss in sampler.samples],
        sorted(sampler.seen.values(), key=lambda usage: -usage.cpu_s)[:_MAX_PROCESSES],
    )
