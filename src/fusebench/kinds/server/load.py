"""Sends one turn of requests, from a fixed number of users or at a rate, and notes when each byte comes."""

import asyncio
import gc
import json
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from ...worker.errors import WorkloadError
from .exchange import Exchange
from .stream import Record, read_stream

_TICK_S = 0.01
# Users who all started in the same instant would wait for this process, and not for the server.
_STAGGER_S = 0.001
_MOST_BYTES_PER_TOKEN = 1 << 14
_MOST_OTHER_BYTES = 1 << 20


@dataclass
class Turn:
    seconds: float
    records: list[Record]
    lags_s: list[float]
    """How late this process was: for each request that it sent, and at every tick of a timer."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Turn":
        return cls(data["seconds"], [Record(**record) for record in data["records"]], data["lags_s"])


@dataclass(frozen=True)
class Load:
    url: str
    headers: Mapping[str, str]
    new_tokens: int
    concurrency: int
    rate_per_s: float | None
    """With it, requests come at random times, however many are still open."""
    timeout_s: float
    check_server: Callable[[], None] = lambda: None
    """Raises if the server has ended."""
    tls: ssl.SSLContext = field(default_factory=httpx.create_ssl_context)

    def run(self, bodies: Sequence[tuple[int, Mapping[str, Any]]]) -> Turn:
        """Send each body, which comes with its prompt's number, and return when all are answered."""
        sender = _Sender(self, bodies)
        # A collection would stop every stream for some milliseconds.
        gc.disable()
        try:
            return asyncio.run(sender.run())
        finally:
            gc.enable()


def arrival_times(count: int, rate_per_s: float, seed: int) -> list[float]:
    """Draw a Poisson process that has exactly `count` arrivals in the time that the rate gives them."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, count / rate_per_s) for _ in range(count))


class _Sender:
    def __init__(self, load: Load, bodies: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        self._load = load
        headers = {"Content-Type": "application/json", "Connection": "close", **load.headers}
        most_bytes = _MOST_OTHER_BYTES + _MOST_BYTES_PER_TOKEN * load.new_tokens
        self._exchanges = [
            Exchange(
                httpx.Request("POST", load.url, headers=headers, content=json.dumps(body).encode()),
                Record(number, 0.0),
                most_bytes,
            )
            for number, body in bodies
        ]
        self._start = self._heard_s = 0.0
        self._open = 0
        self._lags_s: list[float] = []

    def _now_s(self) -> float:
        return time.perf_counter() - self._start

    async def run(self) -> Turn:
        load, exchanges, least_s = self._load, self._exchanges, 0.0
        self._start = time.perf_counter()
        if load.rate_per_s:
            least_s, sending = len(exchanges) / load.rate_per_s, self._arrive(load.rate_per_s)
        else:
            sending = self._use()
        work = asyncio.ensure_future(sending)
        await self._watch(work)
        work.result()
        for exchange in exchanges:
            read_stream(exchange.record, exchange.body(), load.new_tokens)
        records = [exchange.record for exchange in exchanges]
        lags_s = [*self._lags_s, *(record.sent_s - record.due_s for record in records)]
        return Turn(max(least_s, *(record.end_s for record in records)), records, lags_s)

    async def _watch(self, work: "asyncio.Future[None]") -> None:
        while not work.done():
            due_s = self._now_s() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._lags_s.append(max(0.0, self._now_s() - due_s))
            self._load.check_server()
            if self._open and self._now_s() - self._heard_s > self._load.timeout_s:
                raise WorkloadError(
                    f"The server hangs: it sent no token for {self._load.timeout_s:g} s (timeout_s), "
                    f"with {self._open} of its requests open."
                )

    async def _use(self) -> None:
        async def user(waiting: Iterator[Exchange], due_s: float) -> None:
            for exchange in waiting:
                await self._send(exchange, due_s)
                due_s = exchange.record.end_s

        waiting, users = iter(self._exchanges), []
        for number in range(min(self._load.concurrency, len(self._exchanges))):
            await asyncio.sleep(_STAGGER_S if number else 0)
            users.append(asyncio.ensure_future(user(waiting, self._now_s())))
        await asyncio.gather(*users)

    async def _arrive(self, rate_per_s: float) -> None:
        exchanges, sent = self._exchanges, []
        times_s = arrival_times(len(exchanges), rate_per_s, seed=exchanges[0].record.prompt)
        for exchange, due_s in zip(exchanges, times_s, strict=True):
            if due_s > self._now_s():
                await asyncio.sleep(due_s - self._now_s())
            sent.append(asyncio.ensure_future(self._send(exchange, due_s)))
        await asyncio.gather(*sent)

    async def _send(self, exchange: Exchange, due_s: float) -> None:
        record = exchange.record
        record.due_s, record.sent_s = due_s, self._now_s()
        if not self._open:
            self._heard_s = record.sent_s
        self._open += 1
        await exchange.send(self._load.tls, self._on_data)
        record.end_s = self._now_s()
        self._open -= 1

    def _on_data(self, data: bytes) -> float:
        now_s = self._now_s()
        # A hung server may still send comments, to keep the connection open.
        if b"data:" in data:
            self._heard_s = now_s
        return now_s
