"""A worker process, as the host sees it."""

import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from fusebench import processes
from fusebench.config.measure import Limits
from fusebench.errors import FusebenchError
from fusebench.files import plain, to_json
from fusebench.measure.side import Side

_SCRIPT = Path(__file__).parents[1] / "worker" / "start.py"
_POLL_S = 0.5
_STEP_LIMIT_FACTOR = 20
_LEAST_STEP_LIMIT_S = 30


class SideFault(FusebenchError):
    """A side crashed, hung or ran without its change."""

    def __init__(
        self,
        side: str,
        reason: str,
        log: Path | None = None,
        verdict: Literal["failed", "not_applied"] = "failed",
    ) -> None:
        super().__init__(side, reason, log, verdict)
        self.side, self.reason, self.log, self.verdict = side, reason, log, verdict

    def __str__(self) -> str:
        return f"{self.side}: {self.reason}" + (f" (log: {self.log})" if self.log else "")


class Worker:
    """Requests are the methods of `worker.session.Session`. It can hold several sides, by name."""

    def __init__(
        self, process: "subprocess.Popen[bytes]", link: socket.socket, log: Path, limits: Limits
    ) -> None:
        self.log = log
        self._process = process
        self._link = link
        self._limits = limits
        self._first_call_s: dict[str, float] = {}

    def send(self, do: str, **arguments: object) -> None:
        # A worker that has died is reported by `receive`.
        with suppress(OSError):
            self._link.sendall(to_json({"do": do, **arguments}).encode(errors="backslashreplace") + b"\n")

    def receive(self, side: str, timeout_s: float, doing: str) -> Any:
        """The reply to the last request. Any fault is put down to `side`."""
        deadline = time.monotonic() + timeout_s
        line = b""
        while not line.endswith(b"\n"):
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                self._signal(signal.SIGKILL)
                raise SideFault(side, f"timed out after {timeout_s:g} s {doing}", self.log)
            if select.select([self._link], [], [], min(left_s, _POLL_S))[0]:
                line += self._read(side, doing)
            elif self._process.poll() is not None:
                raise self._death(side, doing)
        reply = json.loads(line)
        if "fault" in reply:
            raise SideFault(side, reply["message"], self.log, reply["fault"])
        return reply["value"]

    def _read(self, side: str, doing: str) -> bytes:
        with suppress(OSError):
            if data := self._link.recv(1 << 16):
                return data
        raise self._death(side, doing)

    def _death(self, side: str, doing: str) -> SideFault:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        last_words = processes.log_tail(self.log, lines=1).strip()[:300]
        reason = f"the worker {processes.describe_exit(self._process.returncode)} {doing}"
        return SideFault(side, reason + (f"; its last line: {last_words}" if last_words else ""), self.log)

    def ask(self, side: str, do: str, **arguments: object) -> Any:
        """Any request that is neither loading nor a step."""
        self.send(do, **arguments)
        return self.receive(side, self._limits.stage_s, f"in '{do}' (limits.stage_s)")

    def start_loading(self, side: Side, reuse: str | None = None) -> None:
        # The environment is already set, and may hold secrets.
        self.send("load", side=plain(side) | {"env": {}}, reuse=reuse)

    def finish_loading(self, name: str) -> dict[str, Any]:
        loaded: dict[str, Any] = self.receive(name, self._limits.load_s, "while loading (limits.load_s)")
        return loaded

    def load(self, side: Side, reuse: str | None = None) -> dict[str, Any]:
        self.start_loading(side, reuse)
        return self.finish_loading(side.name)

    def first_call(self, name: str, do: str = "time", **arguments: object) -> Any:
        """A request that makes a side's first call, which may compile."""
        self.send(do, name=name, **arguments)
        start = time.monotonic()
        value = self.receive(name, self._limits.load_s, "in its first call (limits.load_s)")
        self._first_call_s[name] = time.monotonic() - start
        return value

    def step(self, name: str, loops: int = 1) -> float:
        """Seconds a step."""
        if name not in self._first_call_s:
            return float(self.first_call(name, loops=loops))
        usual_s = max(_LEAST_STEP_LIMIT_S, round(_STEP_LIMIT_FACTOR * self._first_call_s[name]))
        self.send("time", name=name, loops=loops)
        return float(self.receive(name, self._limits.step_s or usual_s, "in a step (limits.step_s)"))

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@contextmanager
def start_worker(side: Side, log: Path, limits: Limits) -> Iterator[Worker]:
    """A fresh process with `side`'s interpreter and environment. Nothing is loaded yet."""
    log.parent.mkdir(parents=True, exist_ok=True)
    ours, theirs = socket.socketpair()
    env = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **side.env}
    command = [side.python, str(_SCRIPT), str(theirs.fileno())]
    with (
        ours,
        theirs,
        log.open("ab") as output,
        processes.spawn(command, output=output, env=env, pass_fds=[theirs.fileno()]) as process,
    ):
        theirs.close()
        yield Worker(process, ours, log, limits)
