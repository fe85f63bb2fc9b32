"""A probe: one commit compared with another, to answer one question."""

import math
from dataclasses import dataclass
from typing import Literal


class OutOfTime(Exception):
    """The search's budget is spent."""


@dataclass(frozen=True)
class Question:
    reference: str
    commit: str
    purpose: Literal["ends", "search", "confirm"]
    """The ends of a stretch of history, a commit within it, or a suspect against its parent."""
    limit_pct: float | None
    """Measuring ends once the slowdown is known to be over or under this. None asks only for the output."""
    checks_output: bool = True
    effort: int = 1
    """The factor on the budget and the processes."""


@dataclass(frozen=True)
class Loss:
    """ln(time / the reference's time) with its interval, so that the losses of neighbours add up."""

    mid: float = 0.0
    low: float = 0.0
    high: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        # Each was measured in processes of its own, so their errors are independent.
        mid, half = self.mid + other.mid, math.hypot(self.high - self.low, other.high - other.low) / 2
        return Loss(mid, mid - half, mid + half)

    def __sub__(self, other: "Loss") -> "Loss":
        return self + Loss(-other.mid, -other.high, -other.low)


def as_loss(slowdown_pct: float) -> float:
    return math.log1p(max(slowdown_pct / 100, -1 + 1e-12))


def as_slowdown_pct(loss: float) -> float:
    return 100 * math.expm1(loss)


@dataclass(frozen=True)
class Probe:
    question: Question
    outcome: Literal["measured", "wrong", "broken", "no_reference"]
    """`wrong` is an output unlike the reference's. With `no_reference` it was the reference that failed."""
    improvement_pct: float | None = None
    ci_low_pct: float | None = None
    ci_high_pct: float | None = None
    reason: str = ""

    @property
    def loss(self) -> Loss:
        """Return its loss. Without an interval anything is possible, and an output's is all or nothing."""
        if self.question.limit_pct is None:
            return Loss(1, 1, 1) if self.outcome == "wrong" else Loss()
        if self.improvement_pct is None or self.ci_low_pct is None or self.ci_high_pct is None:
            return Loss(0, -math.inf, math.inf)
        return Loss(*(as_loss(-pct) for pct in (self.improvement_pct, self.ci_high_pct, self.ci_low_pct)))
