"""The logs of other programs: masked before they reach the disk, and limited in size."""

import fcntl
import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fusebench import secrets

MAX_LOG_BYTES = 64 << 20
_MAX_KEPT_END_BYTES = 8 << 20
_CUT = b"\n[fusebench: this log reached its size limit, and lines were left out here.]\n"
_PIPE_BYTES = 1 << 20
_LONG_LINE_BYTES = 1 << 16
_LONGEST_SECRET_BYTES = 1 << 13
_PAUSE_S = 0.05
_TAIL_BYTES = 8192


class _Copier:
    """Copies a pipe to a log in whole lines, since half a secret would not be recognised."""

    def __init__(self, pipe: int, path: Path, file: IO[bytes], limit_bytes: int) -> None:
        self.path, self._pipe, self._file, self._limit_bytes = path, pipe, file, limit_bytes
        self._pending = b""
        self._lock = threading.Lock()
        self.ending = threading.Event()

    def follow(self, wake_read: int) -> None:
        """Sleep until the program prints or `wake_read` is written to, so a silent step is not disturbed."""
        waiting = select.poll()
        for descriptor in (self._pipe, wake_read):
            waiting.register(descriptor, select.POLLIN)
        while waiting.poll() and not self.ending.is_set():
            # A program that prints a line at a time would otherwise wake this thread for each.
            if self.copy() < _LONG_LINE_BYTES:
                self.ending.wait(_PAUSE_S)

    def copy(self, last: bool = False) -> int:
        with self._lock:
            try:
                data = os.read(self._pipe, _PIPE_BYTES)
            except BlockingIOError:
                data = b""
            pending = self._pending + data
            end = len(pending) if last else _safe_end(pending)
            self._pending = pending[end:]
            # On a full disk the lines are lost, but the program is not left waiting at the pipe.
            with suppress(OSError):
                self._append(_masked(pending[:end]))
            return len(data)

    def _append(self, lines: bytes) -> None:
        file = self._file
        file.write(lines)
        if os.fstat(file.fileno()).st_size > self._limit_bytes:
            file.seek(-min(self._limit_bytes // 8, _MAX_KEPT_END_BYTES), os.SEEK_END)
            end = file.read()
            file.truncate(self._limit_bytes // 2)
            file.write(_CUT + end)


_COPIERS: set[_Copier] = set()
_OPENING = threading.Lock()


@contextmanager
def pipe_to(path: Path, limit_bytes: int = MAX_LOG_BYTES) -> Iterator[int]:
    """Yield a descriptor whose text is appended to `path`. Past the limit, the log loses its middle."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        path.open("a+b", buffering=0) as file,
        _pipe() as (readable, writable),
        _pipe() as (wake_read, wake_write),
    ):
        os.set_blocking(readable, False)
        with suppress(AttributeError, OSError):
            fcntl.fcntl(readable, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        copier = _Copier(readable, path, file, limit_bytes)
        thread = threading.Thread(target=copier.follow, args=[wake_read], daemon=True)
        thread.start()
        with _OPENING:
            _COPIERS.add(copier)
        try:
            yield writable
        finally:
            with _OPENING:
                _COPIERS.remove(copier)
            copier.ending.set()
            os.write(wake_write, b".")
            thread.join()
            copier.copy(last=True)


def log_tail(log: Path, lines: int = 20, limit_bytes: int = _TAIL_BYTES) -> str:
    """Return a log's last lines, with all that running programs have printed so far."""
    with _OPENING:
        for copier in _COPIERS:
            if copier.path == log:
                copier.copy()
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - limit_bytes))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])


@contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    ends = os.pipe()
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


def _masked(text: bytes) -> bytes:
    return os.fsencode(secrets.mask(os.fsdecode(text)))


def _safe_end(pending: bytes) -> int:
    """Find the end of the last whole line or, in a line without end, a place that cuts no secret."""
    end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
    if len(pending) - end <= _LONG_LINE_BYTES:
        return end
    rest = pending[-_LONG_LINE_BYTES:]
    places = range(_LONG_LINE_BYTES - _LONGEST_SECRET_BYTES, _LONGEST_SECRET_BYTES, -997)
    whole = _masked(rest)
    place = next((at for at in places if _masked(rest[:at]) + _masked(rest[at:]) == whole), places[0])
    return len(pending) - _LONG_LINE_BYTES + place
