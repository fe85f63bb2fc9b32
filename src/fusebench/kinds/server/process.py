"""A server that the worker starts. It stays in the worker's process group, and so ends and pauses with it."""

import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from ...worker.errors import WorkloadError
from ...worker.invocation import Invocation

PORT = "{port}"
_POLL_S = 0.05
_ANSWER_S = 5
_KEPT_LINES = 200
_CAUSE = re.compile(r"error|exception|already in use|couldn't bind|failed|no such|not found|killed", re.I)
# It listens, but has no such page. The warm-up then shows whether it is ready.
_NO_SUCH_PAGE = (404, 405, 501)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class ServerProcess:
    def __init__(self, launch: Invocation) -> None:
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [word.replace(PORT, str(port)) for word in launch.command]
        print(f"{launch.cwd}$ {shlex.join(command)}", flush=True)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=launch.cwd,
                env={**os.environ, **launch.env},
            )
        except OSError as error:
            raise WorkloadError(f"Cannot start {command[0]} in {launch.cwd}: {error.strerror}.") from None
        self._name = Path(command[0]).name
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._copying = threading.Thread(target=self._copy_log, daemon=True)
        self._copying.start()

    def _copy_log(self) -> None:
        assert self._process.stdout
        for data in self._process.stdout:
            print(line := data.decode(errors="replace").rstrip(), flush=True)
            self._lines.append(line)

    def last_words(self) -> str:
        """Quote the last line of its log that looks like a cause, or else its last line."""
        lines = [line.strip() for line in self._lines.copy() if line.strip()]
        said = [line for line in lines[-30:] if _CAUSE.search(line)][-2:] or lines[-1:]
        return f"Its log says: {' / '.join(said)}" if said else "It has printed nothing."

    def check(self, patience_s: float = 0) -> None:
        """Raise if it has ended, or does within `patience_s`."""
        if patience_s:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience_s)
        if (status := self._process.poll()) is None:
            return
        self._copying.join(1)
        ending = f"exited with status {status}"
        if status < 0:
            ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        raise WorkloadError(f"The server ({self._name}) {ending}. {self.last_words()}")

    def wait_until_ready(self, client: httpx.Client, path: str, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while True:
            try:
                timeout_s = min(_ANSWER_S, max(_POLL_S, deadline - time.monotonic()))
                answer = client.get(self.url + path, timeout=timeout_s)
                state = f"answers with HTTP {answer.status_code}"
                is_ready = answer.is_success or answer.status_code in _NO_SUCH_PAGE
            except httpx.HTTPError as error:
                is_ready = False
                state = "takes no connection" if isinstance(error, httpx.ConnectError) else "does not answer"
            self.check()
            if is_ready:
                return
            if time.monotonic() > deadline:
                raise WorkloadError(
                    f"The server was not ready after {limit_s:g} s (ready_s): {self.url}{path} {state}. "
                    + self.last_words()
                )
            time.sleep(_POLL_S)


def host_memory() -> tuple[int, int]:
    """Return the bytes that this process and its descendants hold, and those that are free."""
    held, ours = 0, psutil.Process()
    for process in (ours, *ours.children(recursive=True)):
        with suppress(psutil.Error):
            held += process.memory_info().rss
    return held, psutil.virtual_memory().available
