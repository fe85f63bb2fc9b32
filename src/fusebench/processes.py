"""Starting other programs: never through a shell, with a time limit, and never outliving this process."""

import logging
import marshal
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from fusebench import logs, secrets
from fusebench.errors import FusebenchError

logger = logging.getLogger(__name__)

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_REAPER = Path(__file__).with_name("_reaper.py")

Command = Sequence[str | Path]


class StartError(FusebenchError):
    """The program is missing or may not be executed."""


@dataclass(frozen=True)
class Finished:
    returncode: int | None
    """None when the time limit ended it."""
    output: str
    """Standard output and error together; with a log file, only its end."""

    @property
    def ok(self) -> bool:
        return self.returncode == 0

    def checked_output(self, program: str) -> str:
        """Return the output, or raise FusebenchError with its end if `program` failed."""
        if not self.ok:
            raise FusebenchError(f"{program} {self.ending}. {' '.join(self.output.split())[-300:]}".strip())
        return self.output

    @property
    def ending(self) -> str:
        return describe_exit(self.returncode)


def describe_exit(returncode: int | None) -> str:
    if returncode is None:
        return "timed out"
    if returncode == -signal.SIGKILL:
        return "was killed by SIGKILL (often the kernel's answer to running out of memory)"
    if returncode < 0:
        return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    return f"exited with status {returncode}"


class Spent(NamedTuple):
    wall_s: float
    user_s: float
    system_s: float


class RunningProgram:
    """It leads a process group of its own. It counts as ended once its descendants have too."""

    def __init__(self, pid: int, answers: IO[bytes], finish: Callable[[], object]) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self.spent: Spent | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._await_end, args=[answers, finish], daemon=True).start()

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout_s: float | None = None) -> int | None:
        """The exit status, or None if the time ran out first."""
        self._ended.wait(None if timeout_s is None else min(timeout_s, threading.TIMEOUT_MAX))
        return self.returncode

    def _await_end(self, answers: IO[bytes], finish: Callable[[], object]) -> None:
        try:
            status, *times = marshal.load(answers)
            self.spent = Spent(*times)
        except (EOFError, OSError):
            # Someone killed the reaper.
            status = -signal.SIGKILL
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        try:
            finish()
        finally:
            self.returncode = status
            self._ended.set()


@contextmanager
def spawn(
    command: Command,
    *,
    log: Path | None = None,
    output: IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
    grace_s: float = 0,
    log_limit_bytes: int = logs.MAX_LOG_BYTES,
) -> Iterator[RunningProgram]:
    """Start a program with `env` added to ours. It and all its descendants end with the block.

    What it prints is masked and appended to `log`, or else goes unchanged to `output`, as data.
    With `grace_s` it first gets SIGTERM and that long to leave.
    """
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug(
            "%s", secrets.mask(shlex.join("<script>" if "\n" in str(part) else str(part) for part in command))
        )
    environment = {**os.environ, **TELEMETRY_OFF, **(env or {})}
    variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
    order = list(map(os.fsencode, command)), variables, cwd and os.fsencode(cwd), list(pass_fds)
    link, theirs = socket.socketpair()
    with link, theirs, link.makefile("rb") as answers, ExitStack() as copying:
        printed = copying.enter_context(logs.pipe_to(log, log_limit_bytes)) if log else output
        with subprocess.Popen(
            [sys.executable, "-I", "-S", str(_REAPER)],
            # The user's variables, such as LD_PRELOAD, are for the program.
            env={key: value for key, value in os.environ.items() if key == "LD_LIBRARY_PATH"},
            stdin=theirs.fileno(),
            stdout=printed,
            stderr=printed,
            pass_fds=pass_fds,
            start_new_session=True,
        ):
            theirs.close()
            program = None
            try:
                program = RunningProgram(_order(link, answers, order), answers, copying.close)
                yield program
            finally:
                _stop(program, link, grace_s)


def _order(link: socket.socket, answers: IO[bytes], order: tuple[Any, ...]) -> int:
    """The environment goes by a socket, since anyone can read a process's arguments."""
    try:
        link.sendall(marshal.dumps(order))
        pid, fault = marshal.load(answers)
    except (EOFError, OSError):
        pid, fault = 0, "its parent process ended at once"
    if not pid:
        raise StartError(f"Cannot start {os.fsdecode(order[0][0])}: {fault}.")
    return int(pid)


def _stop(program: RunningProgram | None, link: socket.socket, grace_s: float) -> None:
    try:
        if program and grace_s and program.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(program.pid, signal.SIGTERM)
            program.wait(grace_s)
    finally:
        with suppress(OSError):
            link.shutdown(socket.SHUT_WR)
        if program:
            program.wait()


def run(
    command: Command,
    *,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    log: Path | None = None,
    log_limit_bytes: int = logs.MAX_LOG_BYTES,
) -> Finished:
    """Run a program to its end. Its output is appended to `log` if one is given."""
    with tempfile.TemporaryFile() as output:
        with spawn(
            command, log=log, output=output, env=env, cwd=cwd, log_limit_bytes=log_limit_bytes
        ) as program:
            returncode = program.wait(timeout_s)
        output.seek(0)
        return Finished(returncode, logs.log_tail(log) if log else output.read().decode(errors="replace"))
