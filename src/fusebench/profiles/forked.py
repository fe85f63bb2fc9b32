"""Work on a second core. A fork shares what is imported, which a fresh interpreter would pay for again."""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from fusebench.errors import FusebenchError

T = TypeVar("T")


def _can_fork() -> bool:
    """A fork copies one thread, and with it the locks that the others hold. Flows have several."""
    return sys.platform == "linux" and threading.active_count() == 1 and len(os.sched_getaffinity(0)) > 1


@contextmanager
def meanwhile(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start `work`, and yield a function that waits for its result. Without a fork, that call does it."""
    if not _can_fork():
        yield work
        return
    readable, writable = os.pipe()
    pid = os.fork()
    if not pid:
        os.close(readable)
        _answer(work, writable)
    os.close(writable)
    with os.fdopen(readable, "rb") as pipe:

        def result() -> T:
            try:
                value, error = pickle.load(pipe)
            except (EOFError, pickle.UnpicklingError):
                raise FusebenchError("A helper process ended without a result. Is memory short?") from None
            if error:
                raise error
            return value  # type: ignore[no-any-return]

        try:
            yield result
        finally:
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)


def _answer(work: Callable[[], object], writable: int) -> NoReturn:
    try:
        # So that a helper which is told to stop also stops its own.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            answer: tuple[object, Exception | None] = work(), None
        except (FusebenchError, OSError) as error:
            answer = None, error
        except Exception:
            answer = None, RuntimeError(traceback.format_exc())
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with os.fdopen(writable, "wb") as pipe:
            pickle.dump(answer, pipe, pickle.HIGHEST_PROTOCOL)
    finally:
        os._exit(0)
