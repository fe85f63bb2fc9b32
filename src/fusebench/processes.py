"""Starting other programs: never through a shell, with a time limit, and never outliving this process."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fusebench.errors import FusebenchError

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_GUARDIAN = Path(__file__).with_name("_guardian.py")
_LASTING_GUARDIANS: list["subprocess.Popen[bytes]"] = []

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


def _start_guardian() -> tuple[str, "subprocess.Popen[bytes]"]:
    """It acts when its standard input is closed, as leaving its `with` block does."""
    mark = f"FUSEBENCH_GUARD_{os.urandom(8).hex()}"
    return mark, subprocess.Popen(
        [sys.executable, "-I", "-S", _GUARDIAN, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Without the marks of outer guardians, which would kill it before it has acted.
        env={key: value for key, value in os.environ.items() if key == "LD_LIBRARY_PATH"},
        start_new_session=True,
        bufsize=0,
    )


@contextmanager
def guarded_descendants(until_exit: bool = False) -> Iterator[None]:
    """Programs that libraries start inside this block are killed when it ends or this process dies.

    With `until_exit` they outlast the block.
    """
    mark, guardian = _start_guardian()
    if until_exit:
        _LASTING_GUARDIANS.append(guardian)
    with nullcontext() if until_exit else guardian:
        os.environ[mark] = "1"
        try:
            yield
        finally:
            del os.environ[mark]


@contextmanager
def spawn(
    command: Command,
    *,
    output: IO[bytes] | int | None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
    grace_s: float = 0,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a program with `env` added to ours. It and all its descendants end with the block.

    With `grace_s` it first gets SIGTERM and that long to leave.
    """
    mark, guardian = _start_guardian()
    assert guardian.stdin is not None
    with guardian:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=None if output is None else subprocess.STDOUT,
                env={**os.environ, **TELEMETRY_OFF, **(env or {}), mark: "1"},
                cwd=cwd,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise StartError(f"Cannot start {command[0]}: {error.strerror}.") from None
        try:
            guardian.stdin.write(f"{process.pid}\n".encode())
            yield process
        finally:
            if grace_s and process.poll() is None:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace_s)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run(
    command: Command,
    *,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    log: Path | None = None,
) -> Finished:
    """Run a program to its end. Its output is appended to `log` if one is given."""
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") if log else tempfile.TemporaryFile() as output:
        returncode = None
        with spawn(command, output=output, env=env, cwd=cwd) as process, suppress(subprocess.TimeoutExpired):
            returncode = process.wait(timeout_s)
        if log:
            return Finished(returncode, log_tail(log))
        output.seek(0)
        return Finished(returncode, output.read().decode(errors="replace"))


def log_tail(log: Path, lines: int = 20) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
