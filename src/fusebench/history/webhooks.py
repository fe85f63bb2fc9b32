"""An alert as a request to a webhook: plain JSON, or a Feishu, DingTalk or WeCom bot's text message."""

import base64
import hmac
import json
import logging
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

import httpx

from fusebench import __version__, secrets
from fusebench.config.history import Target, WebhookFormat
from fusebench.errors import FusebenchError, InputError
from fusebench.files import plain, to_json
from fusebench.history.alerts import Alert, MaybeDelivered, RateLimited

TIMEOUT_S = 15
# Feishu and DingTalk take a body of 20 KB, with JSON's escapes. WeCom counts the text alone.
_MAX_ESCAPED_BYTES = 16_000
_MAX_WECOM_BYTES = 2048
# Feishu takes five messages a second.
_FEISHU_PAUSE_S = 0.25
_TOO_FAST: dict[str, tuple[str, ...]] = {
    "json": (),
    "feishu": ("11232",),
    "dingtalk": ("410100",),
    "wecom": ("45009",),
}
_HEADERS = {"Content-Type": "application/json; charset=utf-8", "User-Agent": f"fusebench/{__version__}"}
# The last three are httpx's answers to a proxy variable that it cannot use.
_NOT_SENT = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.ProxyError,
    httpx.WriteError,
    httpx.InvalidURL,
    ImportError,
    ValueError,
)


def send(target: Target, alert: Alert, load_block: Callable[[str], str] | None = None) -> None:
    """Post an alert. Our messages name only the host, since the rest of the address is the bot's key."""
    url = secrets.resolve(target.url or "", "notify.url", load_block).strip()
    secret = secrets.resolve(target.secret or "", "notify.secret", load_block).strip()
    for value in (url, secret):
        secrets.remember(value)
    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, ValueError):
        address = httpx.URL()
    is_web = address.scheme in ("http", "https") and address.host and (address.port or 0) < 1 << 16
    if not is_web or address.userinfo or " " in url:
        raise InputError("notify.url: expected http://host/path or https://host/path, with no user name.")
    url, body = message(target.format, url, secret, alert, time.time())
    logging.getLogger("httpx").addFilter(_hide_address)
    content = to_json(body).encode(errors="replace")
    try:
        # The system's certificates, among which a company installs its own.
        answer = httpx.post(
            url, content=content, headers=_HEADERS, timeout=TIMEOUT_S, verify=ssl.create_default_context()
        )
    except _NOT_SENT as error:
        raise FusebenchError(f"{address.host} cannot be reached ({error}).") from None
    except httpx.HTTPError:
        raise MaybeDelivered(f"{address.host} took the request and gave no answer.") from None
    code, words = _bots_answer(answer.content) if target.format != "json" else ("0", "")
    if answer.status_code == httpx.codes.TOO_MANY_REQUESTS or code in _TOO_FAST[target.format]:
        raise RateLimited(f"{address.host} takes no more messages for now.")
    if code not in ("0", None):
        raise FusebenchError(f"{address.host} refused the {target.format} message ({code}: {words}).")
    if not answer.is_success:
        raise FusebenchError(f"{address.host} answered with status {answer.status_code}.")
    if code is None:
        raise FusebenchError(f"{address.host} did not answer as a {target.format} bot does.")
    if target.format == "feishu":
        time.sleep(_FEISHU_PAUSE_S)


def _hide_address(record: logging.LogRecord) -> bool:
    """Mask the address that httpx logs for each request, since it holds the bot's key."""
    record.msg, record.args = secrets.mask(record.getMessage()), ()
    return True


def message(kind: WebhookFormat, url: str, secret: str, alert: Alert, now: float) -> tuple[str, Any]:
    if kind == "json":
        return url, {"schema_version": 1, **plain(alert)}
    # Feishu reads <at ...> in plain text as a mention, and WeCom <@...>.
    text = _cut(f"{alert.title}\n{alert.text}".replace("<", "＜"), kind)
    if kind == "feishu":
        seconds = str(int(now))
        signed = {"timestamp": seconds, "sign": _sign(f"{seconds}\n{secret}", "")} if secret else {}
        return url, {**signed, "msg_type": "text", "content": {"text": text}}
    if kind == "dingtalk" and secret:
        milliseconds = str(int(now * 1000))
        query = urlencode({"timestamp": milliseconds, "sign": _sign(secret, f"{milliseconds}\n{secret}")})
        url += ("&" if "?" in url else "?") + query
    return url, {"msgtype": "text", "text": {"content": text}}


def _sign(key: str, text: str) -> str:
    return base64.b64encode(hmac.digest(key.encode(), text.encode(), "sha256")).decode()


def _cut(text: str, kind: WebhookFormat) -> str:
    """Cut from the middle: the last lines say where the report is."""
    data = text.encode(errors="replace")
    escaped = len(to_json(text).encode(errors="replace"))
    if len(data) <= _MAX_WECOM_BYTES if kind == "wecom" else escaped <= _MAX_ESCAPED_BYTES:
        return text
    # An escape at most doubles a printable character.
    limit = _MAX_WECOM_BYTES if kind == "wecom" else _MAX_ESCAPED_BYTES // 2
    return (data[: limit - 505] + b"\n...\n" + data[-500:]).decode(errors="ignore")


def _bots_answer(answer: bytes) -> tuple[str | None, str]:
    """Return the bot's error code (0 for success) and its words. Most refusals have status 200 too."""
    try:
        body = json.loads(answer)
        code = next(body[key] for key in ("errcode", "code", "StatusCode") if key in body)
    except (ValueError, TypeError, StopIteration, RecursionError):
        return None, ""
    return str(code)[:20], secrets.mask(str(body.get("errmsg") or body.get("msg")))[:200]
