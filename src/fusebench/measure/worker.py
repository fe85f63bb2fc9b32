"""A worker process, as the host sees it."""

import logging
import math
import select
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from fusebench import secrets
from fusebench.config.measure import Limits
from fusebench.errors import FusebenchError
from fusebench.files import to_json
from fusebench.logs import log_tail
from fusebench.measure.link import WorkerLink, linked
from fusebench.measure.ranks import environment, joined
from fusebench.measure.side import Side
from fusebench.worker.protocol import MemoryUse, SideInfo
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
Asked = Callable[Concatenate[Session, str, P], R]

_POLL_S = 0.5
# For the other ranks to answer too, or to show that one of them has died.
_AFTER_A_FAULT_S = 3
_STEP_LIMIT_FACTOR = 20
_LEAST_STEP_LIMIT_S = 30
HEARTBEAT_S = 30
_IN_A_STEP = "in a step (limits.step_s)"
# The requests besides `time` and `examine` that make one step, each with the seconds that its first use may
# take for setting up.
_STEP_REQUESTS = {"memory": 0, "arrivals": 30, "products": 60}

_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limit(limit_s: float, until_s: float = math.inf) -> Iterator[None]:
    """Kill a worker that is asked in the block after `limit_s`, or at the monotonic time `until_s`."""
    token = _DEADLINE.set(min(time.monotonic() + limit_s, until_s))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


class SideFault(FusebenchError):
    """A side crashed, hung or ran without its change."""

    stage: str | None = None

    def __init__(
        self,
        side: str,
        reason: str,
        log: Path | None = None,
        verdict: Literal["failed", "not_applied"] = "failed",
        bad_input: bool = False,
    ) -> None:
        reason = secrets.mask(reason)
        super().__init__(side, reason, log, verdict)
        self.side, self.reason, self.log, self.verdict = side, reason, log, verdict
        self.bad_input = bad_input

    def __str__(self) -> str:
        return f"{self.side}: {self.reason}" + (f" (log: {self.log})" if self.log else "")


class Worker:
    """Requests are the methods of `Session`. It can hold several sides, by name.

    Where a side has several ranks it is a process for each. All get every request, and answer as one.
    """

    def __init__(self, links: Sequence[WorkerLink], device: str, limits: Limits) -> None:
        self.log = links[0].log
        self.loaded: dict[str, SideInfo] = {}
        self._links = links
        self._device = device
        self._limits = limits
        self._asked = ""
        self._frozen = False
        self.alive = True
        """False once it has died, or was killed for taking too long."""
        self.first_call_s: dict[str, float] = {}
        self._memory: dict[str, MemoryUse] = {}
        self._set_up: set[str] = set()

    def _send(self, request: Asked[P, R], side: str, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._asked = request.__name__
        message = to_json({"do": self._asked, "args": [side, *args], "kwargs": kwargs})
        if self._frozen:
            self._signal(signal.SIGCONT)
        for link in self._links:
            link.send(message)

    def _receive(self, side: str, timeout_s: float, doing: str) -> Any:
        """Return the reply to the last request. Any fault is put down to `side`."""
        replies = self._replies(side, timeout_s, doing)
        if len(replies) < len(self._links):
            self._end()
        elif self._frozen:
            self._signal(signal.SIGSTOP)
        # In the order of arrival, since a later fault may only follow from the first.
        faults = [(link, reply) for link, reply in replies.items() if "fault" in reply]
        for link, reply in faults[:1]:
            alike = sum(other == reply for _, other in faults) == len(self._links)
            reason = reply["message"] if alike else f"on rank {self._links.index(link)}: {reply['message']}"
            raise SideFault(side, reason, link.log, reply["fault"], reply.get("bad_input", False))
        return joined(self._asked, [replies[link]["value"] for link in self._links], self._device)

    def _replies(self, side: str, timeout_s: float, doing: str) -> dict[WorkerLink, Any]:
        """Collect the replies of all ranks, unless one has failed and the others wait for it."""
        start = time.monotonic()
        deadline, next_heartbeat = start + timeout_s, start + HEARTBEAT_S
        ending = f"timed out after {timeout_s:g} s {doing}"
        if _DEADLINE.get() < deadline:
            deadline, ending = _DEADLINE.get(), "its time ran out"
        replies: dict[WorkerLink, Any] = {}
        failed = False
        while waiting := [link for link in self._links if link not in replies]:
            left_s = deadline - time.monotonic()
            if left_s <= 0 and failed:
                break
            if left_s <= 0:
                self._end()
                silent = ", ".join(str(self._links.index(link)) for link in waiting)
                ending += f", with no answer from rank {silent}" if len(self._links) > 1 else ""
                raise SideFault(side, ending, waiting[0].log)
            if time.monotonic() >= next_heartbeat:
                next_heartbeat += HEARTBEAT_S
                _log_heartbeat(side, time.monotonic() - start, doing, waiting[0].log)
            ready = select.select(waiting, [], [], min(left_s, _POLL_S))[0]
            for link in waiting:
                if not (link.read() if link in ready else link.running):
                    raise self._death(side, link, doing)
                if (reply := link.reply()) is not None:
                    replies[link] = reply
                    if "fault" in reply and not failed:
                        failed, deadline = True, min(deadline, time.monotonic() + _AFTER_A_FAULT_S)
        return replies

    def _death(self, side: str, link: WorkerLink, doing: str) -> SideFault:
        who = f"rank {self._links.index(link)}" if len(self._links) > 1 else "the worker"
        reason = f"{who} {link.ending(doing)}"
        self._end()
        return SideFault(side, reason, link.log)

    def _end(self) -> None:
        self.alive = False
        self._signal(signal.SIGKILL)

    def ask(self, request: Asked[P, R], side: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Send a request that is neither loading nor a timed or checked call, and return its reply."""
        name = request.__name__
        self._send(request, side, *args, **kwargs)
        limit_s, doing = self._limits.stage_s, f"in '{name}' (limits.stage_s)"
        if name in _STEP_REQUESTS and side in self.first_call_s:
            limit_s = self._step_limit_s(side) + (0 if name in self._set_up else _STEP_REQUESTS[name])
            doing = _IN_A_STEP
            self._set_up.add(name)
        return cast(R, self._receive(side, limit_s, doing))

    def start_loading(self, side: Side, reuse: str | None = None) -> None:
        self._send(Session.load, side.name, side.spec, reuse)

    def finish_loading(self, side: str) -> SideInfo:
        self.loaded[side] = self._receive(
            side, self._limits.load_s, "while loading or compiling (limits.load_s)"
        )
        return self.loaded[side]

    def load(self, side: Side, reuse: str | None = None) -> SideInfo:
        self.start_loading(side, reuse)
        return self.finish_loading(side.name)

    def unload(self, side: str) -> None:
        self.ask(Session.unload, side)
        for known in (self.loaded, self.first_call_s, self._memory):
            known.pop(side, None)

    def first_call(self, request: Asked[P, R], side: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Send a request that makes a side's first call, which may compile."""
        self._send(request, side, *args, **kwargs)
        start = time.monotonic()
        value = self._receive(side, self._limits.load_s, "in its first call (limits.load_s)")
        self.first_call_s[side] = time.monotonic() - start
        return cast(R, value)

    def startup_s(self, side: str) -> float:
        """Return the time that applying a side's optimisations and its first call took."""
        return self.loaded[side]["prepare_s"] + self.first_call_s.get(side, 0)

    def step(self, side: str, loops: int = 1) -> float:
        """Run `loops` steps, and return the seconds that one took."""
        if side not in self.first_call_s:
            return self.first_call(Session.time, side, loops)
        return self.later_call(Session.time, side, loops)

    def later_call(self, request: Asked[P, R], side: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Send a request that makes a step, after the first."""
        self._send(request, side, *args, **kwargs)
        return cast(R, self._receive(side, self._step_limit_s(side), _IN_A_STEP))

    def _step_limit_s(self, side: str) -> float:
        usual_s = max(_LEAST_STEP_LIMIT_S, round(_STEP_LIMIT_FACTOR * self.first_call_s[side]))
        # The first call may have had only one of the timed inputs.
        return self._limits.step_s or usual_s * max(1, len(self.loaded[side]["timed_inputs"]))

    def memory(self, side: str) -> MemoryUse:
        """Measure a side's memory, once in a process: later work, such as profiling, adds to it."""
        if side not in self._memory:
            self._memory[side] = self.ask(Session.memory, side)
        return self._memory[side]

    def freeze(self) -> None:
        """Stop the process between requests from now on, or its spinning threads would slow the others."""
        self._frozen = True
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._frozen = False
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for link in self._links:
            link.signal(number)


def _log_heartbeat(side: str, waited_s: float, doing: str, log: Path) -> None:
    is_news = log.is_file() and time.time() - log.stat().st_mtime < waited_s
    last = log_tail(log).strip().rpartition("\n")[2].strip()[:300] if is_news else ""
    printed = f"The last line of {log.name}: {last}" if last else "It has printed nothing meanwhile."
    logger.info("%s: no answer yet after %.0f s %s. %s", side, waited_s, doing, printed)


@contextmanager
def start_worker(side: Side, log: Path, limits: Limits) -> Iterator[Worker]:
    """Start a process with `side`'s interpreter and environment, or one for each rank. It loads nothing."""
    python = side.launcher.interpreter(side)
    with ExitStack() as stack:
        if ranks := side.worker_ranks:
            meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=side.scratch)), "rendezvous")
            envs = [environment(rank, ranks, meeting, side.device) for rank in range(ranks)]
        else:
            envs = [{}]
        logs = [log.with_suffix(f".rank{rank}.log") if rank else log for rank in range(len(envs))]
        links = [
            stack.enter_context(linked(python, {**side.env, **env}, own))
            for env, own in zip(envs, logs, strict=True)
        ]
        yield Worker(links, side.device, limits)
