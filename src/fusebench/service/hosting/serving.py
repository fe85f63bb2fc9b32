"""The roles of `fusebench serve`: one machine, the head of a fleet, or one of its workers."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from prefect.client.orchestration import get_client
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from fusebench.errors import InputError
from fusebench.secrets import mask
from fusebench.service.connection import logged_in
from fusebench.service.deploying.catalog import Deployment
from fusebench.service.deploying.deployments import ensure_pool, fleet_pools, register
from fusebench.service.deploying.pools import LOCAL, pool_name
from fusebench.service.hosting import access, password, server_process
from fusebench.service.hosting.working import work
from fusebench.service.tracking import announce_reports, client_auth

logger = logging.getLogger(__name__)

_PREFECT_PORT = 4200


@dataclass(frozen=True)
class ListenAddress:
    host: str
    port: int | None
    """None for Prefect's usual port, or the next one for the reports of a configured server."""
    url: str | None
    database_url: str | None


@contextmanager
def _configured_server() -> Iterator[str]:
    """Log in to the server that the user configured, and yield its address."""
    api_url = get_current_settings().api.url
    if not api_url:
        raise InputError(
            "No Prefect server is configured. Start one with `fusebench serve --head`, "
            "and set PREFECT_API_URL to its address, such as http://127.0.0.1:4200/api."
        )
    with logged_in(api_url):
        yield api_url


def deploy_fleet(default: str, catalog: Sequence[Deployment]) -> list[dict[str, Any]]:
    with _configured_server(), get_client(sync_client=True) as client:
        return register(client, catalog, default)


def join(kind: str) -> None:
    """Be a worker of one pool of a fleet."""
    with _configured_server() as api_url:
        with get_client(sync_client=True) as client:
            ensure_pool(client, kind)
        logger.info("Working for %s at %s. Stop with Ctrl-C.", pool_name(kind), mask(api_url))
        work(kind, lambda: None)


def host(
    kind: str, catalog: Sequence[Deployment], listening: ListenAddress, echo: Callable[[str], None]
) -> None:
    """Serve the UI and the reports, and work for the pool `kind`. `echo` is told how to reach the UI."""
    with ExitStack() as stack:
        api_url = get_current_settings().api.url
        is_own = not api_url or _is_ours_to_start(api_url, listening)
        start = _start_own_server if is_own else _use_configured_server
        server, directions = start(stack, listening, kind)
        with get_client(sync_client=True) as client:
            ensure_pool(client, kind)
            for deployment in register(client, catalog, LOCAL) if kind == LOCAL else ():
                for schedule in deployment["schedules"]:
                    state = "on" if schedule["active"] else "off"
                    logger.info("Schedule %s of %s is %s.", schedule["name"], deployment["name"], state)
        echo(directions)
        work(kind, server.raise_if_lost if server else lambda: None)


def _refuse_takeover(kind: str, is_led: bool) -> None:
    """Stop a plain `serve` before it moves a fleet's deployments, or takes another `serve`'s runs."""
    if kind != LOCAL:
        return
    with get_client(sync_client=True) as client:
        pools = fleet_pools(client)
    if pools or is_led:
        owner = f"a fleet ({', '.join(pools)})" if pools else "another `fusebench serve`"
        raise InputError(
            f"This Prefect server belongs to {owner}, whose deployments a plain `serve` would take over. "
            "Work for it with `serve --pool KIND`, add jobs with `deploy`, or lead it with `serve --head`. "
            "For a server of your own, unset PREFECT_API_URL and use another FUSEBENCH_HOME."
        )


def _is_ours_to_start(api_url: str, listening: ListenAddress) -> bool:
    """Tell whether to start the server. A shell that was set up to talk to it can also start it."""
    port = _PREFECT_PORT if listening.port is None else listening.port
    ours = [access.local_url(name, port) for name in (listening.host, "localhost")]
    if api_url.rstrip("/").removesuffix("/api") not in [
        *ours,
        access.public_url(listening.host, port, listening.url),
    ]:
        return False
    try:
        with access.listen(listening.host, port):
            return True
    except InputError:
        return False


def _start_own_server(
    stack: ExitStack, listening: ListenAddress, kind: str
) -> tuple[server_process.Server | None, str]:
    secret = get_current_settings().server.api.auth_string
    chosen = secret.get_secret_value() if secret else client_auth()
    access.check_binding(listening.host, chosen)
    auth = chosen or password.home_auth()
    env = server_process.prefect_server_environment(auth, listening.database_url)
    server, url = _listen(stack, listening, _PREFECT_PORT, env)
    # The worker hands these on to each run.
    stack.enter_context(
        temporary_settings({PREFECT_API_URL: f"{server.url}/api", PREFECT_API_AUTH_STRING: auth})
    )
    _refuse_takeover(kind, is_led=False)
    with get_client(sync_client=True) as client:
        announce_reports(client, url, beside_api=True)
    if chosen:
        return server, f"Prefect UI: {url}"
    stack.enter_context(password.offered_at(server.port))
    password.write_login_file(url, auth)
    # Output that goes to a file or a journal must not hold the password.
    link = password.login_link(url, auth) if sys.stdout.isatty() else password.login_file().as_uri()
    return server, f"Prefect UI: {url}\nTo log in, open {link}\nThe password is in {password.password_file()}"


def _use_configured_server(
    stack: ExitStack, listening: ListenAddress, kind: str
) -> tuple[server_process.Server | None, str]:
    api_url, server = stack.enter_context(_configured_server()), None
    is_led = server_process.serves_reports(api_url)
    _refuse_takeover(kind, is_led)
    if not is_led:
        auth = client_auth() if server_process.has_auth(api_url) else None
        access.check_binding(listening.host, auth)
        if not auth:
            logger.warning("That server has no password, so whoever reaches it can run code here.")
        server, url = _listen(stack, listening, _PREFECT_PORT + 1, {})
        with get_client(sync_client=True) as client:
            announce_reports(client, url, beside_api=False)
        logger.info("Reports are served at %s.", url)
    return server, f"Prefect UI: {mask(get_current_settings().ui_url or api_url)}"


def _listen(
    stack: ExitStack, listening: ListenAddress, usual_port: int, env: dict[str, str]
) -> tuple[server_process.Server, str]:
    server = server_process.Server(
        listening.host, usual_port if listening.port is None else listening.port, env
    )
    stack.callback(server.stop)
    url = access.public_url(listening.host, server.port, listening.url)
    logger.info("Starting the server.")
    server.start()
    return server, url
