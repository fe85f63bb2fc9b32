"""Leaving out the moves that have no place in this model, or that cannot gain on this device."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import monotonic

from fusebench.config.tune import TuneConfig
from fusebench.measure.worker import SideFault, Worker, time_limit
from fusebench.result import Skipped
from fusebench.tune.lanes import Lane
from fusebench.tune.moves import Move, moves_of
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)

_LEAST_SHARE = 0.005
_TOO_COSTLY = 1.5
# Of the budget, for one move.
_MOST_TIME = 0.1


@dataclass(frozen=True)
class Survey:
    """It is stored for `--resume`, so every field must go through JSON and back."""

    moves: list[Move]
    skipped: list[Skipped]


def survey(config: TuneConfig, lane: Lane, started_s: float) -> Survey:
    """`started_s`, on the monotonic clock, is the start of the budget."""
    until_s = started_s + config.tune.budget_s
    moves, skipped = moves_of(config, lane.bench.device.kind)
    kept, side = [], lane.reference.side
    limit_s = max(_MOST_TIME * config.tune.budget_s, 3 * lane.load_s)
    with ExitStack() as stack:
        worker: Worker | None = None
        for move in moves:
            if move.own or not move.optimizations or monotonic() >= until_s:
                kept.append(move)
                continue
            try:
                with time_limit(limit_s, until_s):
                    if not (worker and worker.alive):
                        worker = stack.enter_context(lane.bench.pool.fresh(side))
                        worker.step(side.name)
                    found = _assess(worker, side.name, move)
            except SideFault as fault:
                found = fault.reason.removeprefix(f"{move.optimizations[0]['name']}: ")
            if isinstance(found, Move):
                kept.append(found)
            else:
                skipped.append(
                    Skipped(name=move.label, reason=found[:1].upper() + found[1:].rstrip(".") + ".")
                )
    logger.info("Worth trying: %s", ", ".join(move.label for move in kept) or "nothing")
    return Survey(kept, skipped)


def _assess(worker: Worker, side: str, move: Move) -> Move | str:
    prospect = worker.ask(Session.prospect, side, move.optimizations[0])
    share, cost = prospect["share"], prospect["product_cost"]
    if cost and cost > _TOO_COSTLY:
        return f"The model's costliest matrix products take {cost:.1f} times as long in that type here"
    if share is not None and share < _LEAST_SHARE:
        return f"The layers that it would change take {share:.1%} of a step"
    return replace(move, share=share)
