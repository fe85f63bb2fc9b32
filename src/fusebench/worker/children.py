"""What the processes that a step or a command starts use. Their memory can be seen only on Linux."""

import os
import resource
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_PROC = Path("/proc")


def cpu_time_s() -> float:
    """Return the CPU time of this process, and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@dataclass
class Usage:
    peak_bytes: int = 0


@contextmanager
def watched_children(pause_s: float, time_share: float = 1) -> Iterator[Usage]:
    """Sample the memory that this process's descendants hold together, in at most that share of time."""
    usage, ended = Usage(), threading.Event()
    for pid in _descendants():
        with suppress(OSError):
            (_PROC / str(pid) / "clear_refs").write_text("5")

    def sample() -> float:
        start = time.thread_time()
        usage.peak_bytes = max(usage.peak_bytes, sum(map(_own_bytes, _descendants())))
        return time.thread_time() - start

    def watch() -> None:
        spent_s = 0.0
        while not ended.wait(max(pause_s, spent_s / time_share)):
            spent_s = sample()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield usage
    finally:
        ended.set()
        watcher.join()
    sample()


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    sizes = {}
    for stat in _PROC.glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            pid = int(stat.parent.name)
            children.setdefault(int(fields[1]), []).append(pid)
            sizes[pid] = fields[20:22]
    found = [os.getpid()]
    for parent in found:
        # Between vfork and exec a child shows its parent's very memory.
        found += [pid for pid in children.get(parent, ()) if sizes.get(pid) != sizes.get(parent)]
    return found[1:]


def _own_bytes(pid: int) -> int:
    """Return what a process shares with no other, at its peak. A fork shares most with its parent."""
    try:
        text = "".join(
            (_PROC / str(pid) / name).read_text(errors="replace") for name in ("smaps_rollup", "status")
        )
    except OSError:
        return 0
    rows = (line.split() for line in text.splitlines() if line.endswith(" kB"))
    kb = {row[0].rstrip(":"): int(row[-2]) for row in rows}
    freed = kb.get("VmHWM", 0) - kb.get("VmRSS", 0)
    return 1024 * (kb.get("Private_Clean", 0) + kb.get("Private_Dirty", 0) + freed)
