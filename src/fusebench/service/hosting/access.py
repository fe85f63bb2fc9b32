"""Who may reach the server. A config can run code, so reaching it is as good as a login to every worker."""

import base64
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fusebench.errors import InputError

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_binding(host: str, auth: str | None) -> None:
    if auth is not None and not all(auth.partition(":")):
        raise InputError("PREFECT_SERVER_API_AUTH_STRING must have the form user:password.")
    if auth is None and not is_loopback(host):
        raise InputError(
            f"--host {host}: whoever reaches the server can run code here, so choose its password. "
            "Set PREFECT_SERVER_API_AUTH_STRING=user:password, or leave --host out and use an SSH tunnel."
        )


def listen(host: str, port: int) -> socket.socket:
    """Open the server's socket. Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {host}, port {port} ({reason}). Change --port or --host."
        ) from None


def local_url(host: str, port: int) -> str:
    """Return the address for clients on this machine."""
    host = _EVERY_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def public_url(host: str, port: int, given: str | None) -> str:
    """Return the address for links."""
    if given is None:
        return local_url(socket.gethostname() if host in _EVERY_ADDRESS else host, port)
    if not given.startswith(("http://", "https://")) or set(given) & set("@?# ()<>"):
        raise InputError("--url: expected an address with no password in it, such as http://bench-1:4200.")
    return given.rstrip("/")


def auth_header(auth: str | None) -> dict[str, str]:
    return {"Authorization": f"Basic {base64.b64encode(auth.encode()).decode()}"} if auth else {}


def has_password(header: str | None, auth: str) -> bool:
    return hmac.compare_digest((header or "").encode(), auth_header(auth)["Authorization"].encode())


def for_this_machine_only(app: ASGIApp) -> ASGIApp:
    """Refuse what another site's page sends through a local browser, where there is no password."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_local(Headers(scope=scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            refusal = "Without a password this server answers only at localhost, and only its own pages."
            await PlainTextResponse(refusal, 403)(scope, receive, send)

    return guarded


def _is_local(headers: Headers) -> bool:
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "") and origin in (None, f"http://{host}")
    except ValueError:
        return False
