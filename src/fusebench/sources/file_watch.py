"""Which of some files are opened for a while, by any process and in any language. It needs Linux."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000
# An event of a watched file has no name after it.
_EVENT = struct.Struct("iIII")


class FileWatch:
    def __init__(self, descriptor: int, watched: dict[int, Path], is_complete: bool) -> None:
        self._descriptor, self._watched = descriptor, watched
        self.is_complete = is_complete
        """False if the system could not watch every file."""

    def opened(self) -> list[Path]:
        """Return the files that were opened since the last call, in order."""
        data = b""
        with suppress(OSError):
            while True:
                data += os.read(self._descriptor, 1 << 16)
        return [self._watched[watch] for watch, mask, _, _ in _EVENT.iter_unpack(data) if mask & _IN_OPEN]


@contextmanager
def watching_files(paths: Iterable[Path]) -> Iterator[FileWatch]:
    files, libc = [path for path in paths if path.is_file()], ctypes.CDLL(None)
    can_watch = files and hasattr(libc, "inotify_init1")
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if can_watch else -1
    if descriptor < 0:
        yield FileWatch(descriptor, {}, is_complete=not files)
        return
    try:
        mask = ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
        watched = {libc.inotify_add_watch(descriptor, os.fsencode(path), mask): path for path in files}
        yield FileWatch(descriptor, watched, is_complete=-1 not in watched)
    finally:
        os.close(descriptor)
