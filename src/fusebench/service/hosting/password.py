"""The password of a server whose owner has set none, and the ways in for the owner's commands and browser."""

import hmac
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import escape
from pathlib import Path
from secrets import token_urlsafe
from urllib.parse import quote, urlsplit

from filelock import FileLock, Timeout
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from fusebench import runs, secrets
from fusebench.files import atomic
from fusebench.service.hosting.access import has_password, is_loopback

LOGIN = "/reports/login"
_COOKIE_AGE_S = 365 * 86400
# The password is in the address's fragment, which is never sent. Prefect's UI reads it from storage.
_LOGIN_PAGE = """<!doctype html><title>fusebench</title><p id="message">Logging in.</p><script>
const login = btoa(decodeURIComponent(location.hash.slice(1)));
history.replaceState(null, "", location.pathname);
fetch(location.pathname, {method: "POST", headers: {Authorization: `Basic ${login}`}}).then((answer) => {
  if (!answer.ok) return document.getElementById("message").textContent = "This link's password is wrong.";
  localStorage.setItem("prefect-password", login);
  location.replace("..");
});
</script>"""


def password_file() -> Path:
    return runs.home() / "password"


def login_file() -> Path:
    return runs.home() / "login.html"


def new_auth() -> str:
    """Make up a `user:password`, and have it masked."""
    secrets.remember(password := token_urlsafe(24))
    return f"fusebench:{password}"


def stored_auth() -> str | None:
    """Read this home's password, unless somebody else could have read or written it."""
    with suppress(FileNotFoundError, PermissionError), password_file().open(encoding="utf-8") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            auth = file.read().strip()
            secrets.remember(auth.partition(":")[2])
            return auth if all(auth.partition(":")) else None
    return None


def home_auth() -> str:
    """Return this home's password. It lasts, so that a browser stays logged in across restarts."""
    if not (auth := stored_auth()):
        _write_private(password_file(), f"{(auth := new_auth())}\n")
    return auth


def _write_private(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.touch(mode=0o600, exist_ok=False)
        draft.write_text(text, encoding="utf-8")


def _port_lock(port: int) -> FileLock:
    return FileLock(runs.home() / "active" / f"port-{port}.lock", timeout=0)


@contextmanager
def offered_at(port: int) -> Iterator[None]:
    """Let the owner's commands send this home's password to a port, for as long as our server holds it."""
    with _port_lock(port).acquire(timeout=10):
        yield


def auth_for(api_url: str) -> str | None:
    """Return this home's password if its own server is at that address. No other server may learn it."""
    with suppress(ValueError, OSError):
        address = urlsplit(api_url)
        if address.port and is_loopback(address.hostname or "") and password_file().exists():
            try:
                with _port_lock(address.port):
                    return None
            except Timeout:
                return stored_auth()
    return None


def login_link(url: str, auth: str) -> str:
    return f"{url}{LOGIN}#{quote(auth, safe=':')}"


def write_login_file(url: str, auth: str) -> None:
    link = escape(login_link(url, auth))
    page = f'<!doctype html><meta http-equiv="refresh" content="0;url={link}"><a href="{link}">Log in</a>\n'
    _write_private(login_file(), page)


def _cookie(auth: str) -> tuple[str, str]:
    """Derive a cookie that only reads reports, since a browser also sends it to the host's other ports."""
    digest = hmac.digest(auth.encode(), b"read reports", "sha256").hex()
    return f"fusebench-{digest[:8]}", digest[8:]


def is_let_in(request: Request, auth: str) -> bool:
    name, value = _cookie(auth)
    has_cookie = hmac.compare_digest(request.cookies.get(name, "").encode(), value.encode())
    is_reading = request.method in ("GET", "HEAD")
    return has_password(request.headers.get("Authorization"), auth) or (has_cookie and is_reading)


def log_in(request: Request, auth: str) -> Response:
    """Answer the login page, and then its request with the password."""
    if request.method != "POST":
        return HTMLResponse(_LOGIN_PAGE)
    if not has_password(request.headers.get("Authorization"), auth):
        return Response(status_code=401)
    response = Response(status_code=204)
    response.set_cookie(*_cookie(auth), max_age=_COOKIE_AGE_S, path="/reports", httponly=True, samesite="lax")
    return response
