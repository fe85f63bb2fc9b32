"""The HTTP server: `python -m fusebench.service.hosting.server SOCKET [embedded]`.

It is Prefect's server with the reports beside it or, when PREFECT_API_URL names another, the reports alone.
"""

import socket
import sys

import httpx
import uvicorn
from prefect.settings import get_current_settings
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from fusebench.service.hosting import password, report_store
from fusebench.service.hosting.access import for_this_machine_only
from fusebench.service.hosting.lock_retries import retrying_while_locked
from fusebench.service.hosting.submissions import checking_submissions

EMBEDDED = "embedded"
"""For one command's runs: with no UI and no scheduler."""


def with_prefect(embedded: bool) -> ASGIApp:
    from prefect.server.api.server import create_app

    secret = get_current_settings().server.api.auth_string
    assert secret, "our server always has a password"
    auth = secret.get_secret_value()

    async def allowed(request: Request) -> bool:
        return password.is_let_in(request, auth)

    prefect = checking_submissions(retrying_while_locked(create_app(ephemeral=embedded, final=True)), auth)
    reports = report_store.build_app(allowed)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        app = reports if path.startswith(f"{report_store.PREFIX}/") else prefect
        if path == password.LOGIN:
            app = password.log_in(Request(scope), auth)
        await app(scope, receive, send)

    return route


def beside(api_url: str, has_auth: bool) -> ASGIApp:
    async def allowed(request: Request) -> bool:
        """Let in whoever that server lets in."""
        header = request.headers.get("Authorization")
        try:
            async with httpx.AsyncClient(headers={"Authorization": header} if header else {}) as client:
                return (await client.get(f"{api_url.rstrip('/')}/admin/version")).is_success
        except (httpx.HTTPError, ValueError):
            return False

    reports = report_store.build_app(allowed)
    return reports if has_auth else for_this_machine_only(reports)


def main(descriptor: str, *options: str) -> None:
    api = get_current_settings().api
    app = beside(api.url, api.auth_string is not None) if api.url else with_prefect(EMBEDDED in options)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
