"""Reaching the configured Prefect server, or starting the embedded one, before a flow is called."""

import atexit
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import httpx
from filelock import FileLock
from prefect.client.orchestration import get_client
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

from fusebench.errors import FusebenchError
from fusebench.service.faults import tolerated
from fusebench.service.hosting import password
from fusebench.service.hosting.server import EMBEDDED
from fusebench.service.hosting.server_process import Server, requiring
from fusebench.service.tracking import client_auth

logger = logging.getLogger(__name__)

_RETRIES = 2


@contextmanager
def connected() -> Iterator[None]:
    if url := get_current_settings().api.url:
        with logged_in(url):
            yield
        return
    server, auth = _embedded_server()
    # A request waits for a restart by itself, so more retries would only wait for a server that is lost.
    with temporary_settings(
        {PREFECT_API_URL: f"{server.url}/api", PREFECT_API_AUTH_STRING: auth},
        {PREFECT_CLIENT_MAX_RETRIES: _RETRIES},
    ):
        try:
            yield
        finally:
            with tolerated("Prefect has lost its record of the rest of this run"):
                server.raise_if_lost()


@contextmanager
def logged_in(url: str) -> Iterator[None]:
    """Check the configured server. If it is this home's own, its generated password is supplied."""
    auth = None if client_auth() else password.auth_for(url)
    with temporary_settings({PREFECT_API_AUTH_STRING: auth} if auth else {}):
        _check_server(url)
        yield


def _check_server(url: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except (httpx.HTTPError, RuntimeError) as error:
        refused = (
            isinstance(error, httpx.HTTPStatusError)
            and error.response.status_code == httpx.codes.UNAUTHORIZED
        )
        fix = (
            "Set PREFECT_API_AUTH_STRING to its user:password, by default in FUSEBENCH_HOME/password there"
            if refused
            else "Start it, or unset PREFECT_API_URL to use the embedded one"
        )
        raise FusebenchError(f"The Prefect server at {url} does not answer ({error}). {fix}.") from None


@contextmanager
def server_faults() -> Iterator[None]:
    """Turn a failure of the server or of a disk during a flow into one message."""
    try:
        yield
    except OSError as error:
        raise FusebenchError(str(error)) from error
    except httpx.TransportError as error:
        raise FusebenchError(f"The Prefect server stopped answering ({type(error).__name__}).") from error
    except PrefectHTTPStatusError as error:
        settings = get_current_settings()
        answer = f"answered {error.response.status_code} {error.response.reason_phrase}"
        if settings.api.url:
            raise FusebenchError(
                f"The Prefect server at {settings.api.url} {answer}. See its log."
            ) from error
        free_mb = shutil.disk_usage(settings.home).free // 10**6
        raise FusebenchError(
            f"Prefect's embedded server {answer}. Its database is in {settings.home}, "
            f"where {free_mb:,} MB are free."
        ) from error


@cache
def _embedded_server() -> tuple[Server, str]:
    """Start a server, and return it with a password that only this process knows.

    Prefect's own dies of a Ctrl-C before that is recorded, is silent about its faults, and lets anyone in.
    """
    settings = get_current_settings()
    first = not (settings.home / "prefect.db").exists()
    logger.info("Starting Prefect's embedded server%s", " (the first start takes about 20 s)" * first)
    auth = password.new_auth()
    env = settings.to_environment_variables(exclude_unset=True) | requiring(auth)
    server = Server("127.0.0.1", 0, env, EMBEDDED)
    atexit.register(server.stop)
    # The lock keeps two runs from migrating one database at once.
    with FileLock(settings.home / "start.lock"):
        try:
            server.start()
        except FusebenchError as error:
            raise FusebenchError(
                f"{error} If its database in {settings.home} is damaged, move the files prefect.db* away. "
                "Results and the history are not in it."
            ) from None
    return server, auth
