"""One request on a connection of its own. Its bytes are only stamped as they come, and parsed afterwards.

httpx builds the request and its parser, h11, reads the response. Its own streaming takes about 0.1 ms for
each chunk, which would fill a core at a few hundred streams.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast

import h11
import httpx

from .stream import Arrivals, Record

_LAST_CHUNK = b"0\r\n\r\n"


class Exchange(asyncio.Protocol):
    def __init__(self, request: httpx.Request, record: Record, most_bytes: int) -> None:
        self.record = record
        self._room = most_bytes
        self._is_secure, self._host = request.url.scheme == "https", request.url.host
        self._port = request.url.port or (443 if self._is_secure else 80)
        self._http = h11.Connection(h11.CLIENT)
        head = h11.Request(method=request.method, target=request.url.raw_path, headers=request.headers.raw)
        events = (head, h11.Data(request.content), h11.EndOfMessage())
        self._message = b"".join(self._http.send(event) or b"" for event in events)
        self._arrivals: list[tuple[float, bytes]] = []

    async def send(self, tls: ssl.SSLContext, stamp: Callable[[bytes], float]) -> None:
        """Return when the response is over. `stamp` gives the time of each piece."""
        self._stamp, self._ended = stamp, asyncio.Event()
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: self, self._host, self._port, ssl=tls if self._is_secure else None
            )
        except OSError as error:
            self.record.error = f"no connection ({error})"
            return
        try:
            await self._ended.wait()
        finally:
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._message)

    def data_received(self, data: bytes) -> None:
        self._arrivals.append((self._stamp(data), data))
        self._room -= len(data)
        if self._room < 0:
            self.record.error = "the answer did not end"
        if self._room < 0 or data == _LAST_CHUNK or data.endswith(b"\n\r\n" + _LAST_CHUNK):
            self._ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()

    def body(self) -> Arrivals:
        """Take the HTTP framing off what came, and note the status in the record."""
        pieces = []
        try:
            # No bytes stand for the end of the connection.
            for at_s, data in [*self._arrivals, (self.record.end_s, b"")]:
                self._http.receive_data(data)
                while (event := self._http.next_event()) is not h11.NEED_DATA:
                    if isinstance(event, h11.Response):
                        self.record.status = event.status_code
                    elif isinstance(event, h11.Data):
                        pieces.append((at_s, bytes(event.data)))
                    elif not isinstance(event, h11.InformationalResponse):
                        return pieces
        except h11.ProtocolError as error:
            cause = f"the response broke off ({error})" if self._arrivals else "the server hung up"
            self.record.error = self.record.error or cause
        return pieces
