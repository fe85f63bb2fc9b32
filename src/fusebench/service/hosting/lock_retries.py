"""Repeating, inside the server, a request that met a locked SQLite database.

SQLite does not wait for a lock in a transaction that reads before it writes. Prefect rolls back, answers 503
and leaves the next try to the client. Its Python client makes one; its UI does not, so a click would be lost.
"""

import asyncio
import time
from http import HTTPStatus

from sqlalchemy.exc import OperationalError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PAUSE_S = 0.1


def retrying_while_locked(app: ASGIApp, patience_s: float = 30) -> ASGIApp:
    """Retry a request while the database is locked, by default for half of the client's time limit."""

    async def retrying(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        deadline = time.monotonic() + patience_s
        request: list[Message] = []
        while True:
            attempt = _Attempt(request, receive, send)
            try:
                await app(dict(scope), attempt.receive, attempt.send)
            except Exception as error:
                # Starlette sends the handler's answer first, and then raises the cause.
                if not (attempt.refusal and _is_lock(error) and time.monotonic() < deadline):
                    await attempt.send_refusal()
                    raise
                await asyncio.sleep(_PAUSE_S)
            else:
                await attempt.send_refusal()
                return

    return retrying


def _is_lock(error: Exception) -> bool:
    return isinstance(error, OperationalError) and "database is locked" in str(error.orig)


class _Attempt:
    """Replays what earlier attempts read of the request, and holds a 503 back."""

    def __init__(self, request: list[Message], receive: Receive, send: Send) -> None:
        self._request, self._receive, self._send = request, receive, send
        self._read = 0
        self.refusal: list[Message] = []

    async def receive(self) -> Message:
        if self._read == len(self._request):
            self._request.append(await self._receive())
        self._read += 1
        return self._request[self._read - 1]

    async def send(self, message: Message) -> None:
        if self.refusal or message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE:
            self.refusal.append(message)
        else:
            await self._send(message)

    async def send_refusal(self) -> None:
        for message in self.refusal:
            await self._send(message)
