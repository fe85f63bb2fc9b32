"""The CPU. Its memory figures are the process's resident set, and need Linux."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .base import Backend
from .kineto import profile_steps

_MOST_RESERVED_BYTES = 2**30


def _proc_value(file: str, key: str) -> str | None:
    with suppress(OSError):
        for line in Path(file).read_text().splitlines():
            name, _, value = line.partition(":")
            if name.strip() == key:
                return value.strip()
    return None


def _proc_bytes(file: str, key: str) -> int | None:
    kilobytes = _proc_value(file, key)
    return int(kilobytes.split()[0]) * 1024 if kilobytes else None


class Cpu(Backend):
    _reserved = False

    def synchronize(self) -> None:
        """Does nothing, since a CPU has no queue."""

    def reset_peak_memory(self) -> None:
        with suppress(AttributeError, OSError):
            # What loading freed would otherwise still count as resident.
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory_bytes(self) -> int | None:
        return _proc_bytes("/proc/self/status", "VmHWM")

    def memory_headroom(self) -> tuple[int, int] | None:
        held, free = _proc_bytes("/proc/self/status", "VmRSS"), _proc_bytes("/proc/meminfo", "MemAvailable")
        return None if held is None or free is None else (held, free)

    def describe(self) -> dict[str, str | None]:
        return {"device_name": _proc_value("/proc/cpuinfo", "model name") or platform.machine()}

    def profile(self, step: Callable[[], object], folder: Path, options: dict[str, Any]) -> None:
        if not self._reserved:
            self._reserve_heap()
        self._reserved = True
        profile_steps(step, self.synchronize, folder, options, cuda=False)

    def _reserve_heap(self) -> None:
        """Touch spare memory now, which the steady allocator then keeps.

        The profiler's small records split the heap's free blocks, so it grows with each recorded step, and
        the page faults would be charged to whichever operators came next.
        """
        if "mmap_max=0" in os.environ.get("GLIBC_TUNABLES", "") and (headroom := self.memory_headroom()):
            held, free = headroom
            _ = b"\1" * min(2 * held, free // 4, _MOST_RESERVED_BYTES)


def create(device: str) -> Backend:
    return Cpu(device)
