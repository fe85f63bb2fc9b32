"""One worker process, and the socket that carries its requests and replies."""

import json
import os
import re
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fusebench import processes
from fusebench.logs import log_tail
from fusebench.worker import start as entry

_SCRIPT = Path(entry.__file__)
_CRASH_DUMP = "Fatal Python error: "
_CRASHED_IN = re.compile(r'Current thread.*\n  File "(?:.*/)?(.*)", line (\d+) in (.*)')


class WorkerLink:
    def __init__(self, process: processes.RunningProgram, ours: socket.socket, log: Path) -> None:
        self.log = log
        self._process = process
        self._socket = ours
        self._line = b""

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: str) -> None:
        # One that has died is found when its reply is awaited.
        with suppress(OSError):
            self._socket.sendall(message.encode(errors="backslashreplace") + b"\n")

    def read(self) -> bool:
        """Take what has arrived. False if the worker has hung up."""
        with suppress(OSError):
            if data := self._socket.recv(1 << 16):
                self._line += data
                return True
        return False

    def reply(self) -> Any:
        """Return the worker's reply, or None until it is whole."""
        if not self._line.endswith(b"\n"):
            return None
        line, self._line = self._line, b""
        return json.loads(line)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def ending(self, doing: str) -> str:
        """Say how the worker died."""
        status = self._process.wait(10)
        printed = log_tail(self.log, lines=2000, limit_bytes=1 << 18)
        return f"{processes.describe_exit(status)} {doing}{_last_words(printed, status)}"


def _last_words(printed: str, status: int | None) -> str:
    """Find a crash in the log. Python's dump of its threads has the place, and the line before the cause."""
    place = ""
    # A side's workers share a log, so a dump may also be that of an earlier one.
    if status and status < 0 and status != -signal.SIGKILL and _CRASH_DUMP in printed:
        printed, _, dump = printed.rpartition(_CRASH_DUMP)
        if found := _CRASHED_IN.search(dump):
            place = ", at {}:{} in {}".format(*found.groups())
    last = printed.strip().rpartition("\n")[2].strip()[:300]
    return place + (f"; its last line: {last}" if last else "")


@contextmanager
def linked(python: Sequence[str], env: Mapping[str, str], log: Path) -> Iterator[WorkerLink]:
    ours, theirs = socket.socketpair()
    env = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **env}
    command = [*python, str(_SCRIPT), str(theirs.fileno())]
    with ours, theirs, processes.spawn(command, log=log, env=env, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        yield WorkerLink(process, ours, log)
