"""Starting the server's process, and keeping it up."""

import logging
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx
from prefect.settings import get_current_settings

from fusebench import processes, runs
from fusebench.devices.host import SERVER_MARK
from fusebench.errors import FusebenchError
from fusebench.logs import log_tail
from fusebench.secrets import mask
from fusebench.service.hosting import server
from fusebench.service.hosting.access import auth_header, listen, local_url
from fusebench.service.hosting.report_store import PREFIX
from fusebench.service.tracking import client_auth

logger = logging.getLogger(__name__)

# A first start migrates the database, which is slow on a busy machine.
_START_S = 300


class _Gone(BaseHTTPRequestHandler):
    timeout = 2

    def parse_request(self) -> bool:
        if super().parse_request():
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(HTTPStatus.GONE)
        return False

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server:
    """The socket is ours, so while the server is started again a request waits instead of failing."""

    def __init__(self, host: str, port: int, env: Mapping[str, str], *options: str) -> None:
        self._socket = listen(host, port)
        self.port: int = self._socket.getsockname()[1]
        self.url = local_url(host, self.port)
        self._command = [sys.executable, "-X", SERVER_MARK, "-m", server.__name__]
        self._command += [str(self._socket.fileno()), *options]
        self._env = env
        self._log = runs.home() / "server.log"
        self._stack = ExitStack()
        self._stopping = threading.Event()
        self._keeper = threading.Thread(target=self._keep_up, daemon=True)
        self._fault: Exception | None = None

    def start(self) -> None:
        self._launch()
        self._keeper.start()

    def raise_if_lost(self) -> None:
        if self._fault:
            raise self._fault

    def stop(self) -> None:
        self._stopping.set()
        if self._keeper.is_alive():
            self._keeper.join()
        self._stack.close()
        self._socket.close()

    def _launch(self) -> None:
        started = processes.spawn(
            self._command,
            log=self._log,
            env=self._env,
            cwd=self._log.parent,
            pass_fds=[self._socket.fileno()],
            grace_s=10,
        )
        self._process = self._stack.enter_context(started)
        deadline = time.monotonic() + _START_S
        while not (self._answers() or self._stopping.is_set()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                last = [line for line in log_tail(self._log).splitlines() if "Error" in line][-1:]
                raise FusebenchError(mask(f"The server did not start. {''.join(last)} See {self._log}."))

    def _keep_up(self) -> None:
        while not self._stopping.wait(0.5):
            if (status := self._process.poll()) is not None:
                try:
                    self._stack.close()
                    self._launch()
                except (FusebenchError, OSError) as error:
                    self._fault = error
                    self._refuse_all()
                    return
                # Only now: a log handler may hold its lock while it waits for the server.
                logger.warning("The server %s, and was started again.", processes.describe_exit(status))

    def _refuse_all(self) -> None:
        """Prefect's client would try a closed port for seconds on end, once for each queued event."""
        logging.getLogger("prefect._internal.concurrency").disabled = True
        self._socket.settimeout(0.5)
        while not self._stopping.is_set():
            with suppress(OSError):
                connection, address = self._socket.accept()
                with connection:
                    _Gone(connection, address, None)  # type: ignore[arg-type]

    def _answers(self) -> bool:
        try:
            httpx.get(f"{self.url}{PREFIX}/", trust_env=False, timeout=2)
        except httpx.HTTPError:
            return False
        return True


def requiring(auth: str) -> dict[str, str]:
    """Return the variables that make a server want this password. Its own services are clients too."""
    return {"PREFECT_SERVER_API_AUTH_STRING": auth, "PREFECT_API_AUTH_STRING": auth}


def prefect_server_environment(auth: str, database_url: str | None) -> dict[str, str]:
    defaults = {
        # Relative, so that the UI works under whatever name a browser knows this machine by.
        "PREFECT_SERVER_UI_API_URL": "/api",
        # Prefect would otherwise unpack its UI into site-packages, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(Path(get_current_settings().home) / "ui"),
        # A schedule that is switched on in the UI waits for the next round, by default for a minute.
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    env = {key: os.environ.get(key, value) for key, value in defaults.items()} | {"PREFECT_API_URL": ""}
    env |= requiring(auth)
    if database_url:
        scheme, _, rest = database_url.partition("://")
        # Prefect takes only this driver, and the history takes any, so one URL serves both.
        scheme = "postgresql+asyncpg" if scheme.startswith("postgres") else scheme
        env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"{scheme}://{rest}"
    return env


def has_auth(api_url: str) -> bool:
    """Does this server really refuse a caller who gives no password?"""
    return httpx.get(f"{api_url.rstrip('/')}/admin/version").status_code in (401, 403)


def serves_reports(api_url: str) -> bool:
    """Is this the server of another `fusebench serve`?"""
    probe = f"{api_url.rstrip('/').rpartition('/')[0]}{PREFIX}/none/none"
    return httpx.get(probe, headers=auth_header(client_auth())).text.startswith("No such file")
