"""Leaving each part of a candidate out in turn: what it contributes, and whether it stays."""

import logging
from dataclasses import dataclass

from fusebench.benchmark import inspection
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import trial
from fusebench.measure.side import Side
from fusebench.measure.statistics import MIN_ROUNDS
from fusebench.result import Comparison, Contribution
from fusebench.tune.board import Board, Candidate
from fusebench.tune.looking import round_s, with_rounds
from fusebench.tune.moves import Move, variant_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    candidate: Candidate
    seen: Inspection
    """Of what is left."""
    contributions: list[Contribution]


def prune(bench: Bench, board: Board, candidate: Candidate, seen: Inspection) -> Pruned:
    """A part is dropped at once, so that of two that do the same work one stays."""
    quiet = bench.config.profile.model_copy(update={"enabled": False})
    bench = with_rounds(bench.changed(profile=quiet), MIN_ROUNDS, 2 * round_s(seen, candidate))
    contributions = []
    weakest_first = sorted(candidate, key=lambda move: (-(board.effect_of(move) or 0), move.label))
    for move in weakest_first:
        if len(candidate) == 1:
            break
        side = _without(bench, seen.side, candidate, move)
        found = _contribution(move, trial(bench, seen, side), bench.config.measure.min_effect_pct)
        contributions.append(found)
        gain = (
            "cannot be left out" if found.improvement_pct is None else f"gives {found.improvement_pct:+.1f}%"
        )
        logger.info("%s %s%s", move.label, gain, "" if found.kept else ", and is dropped")
        if not found.kept:
            bench.pool.release(seen.side.name)
            candidate, seen = candidate - {move}, inspection.inspect(bench, side, seen)
    bench.pool.release(seen.side.name)
    return Pruned(candidate, seen, contributions[::-1])


def _without(bench: Bench, whole: Side, candidate: Candidate, move: Move) -> Side:
    # Only its time is wanted. What is left in the end is checked against the baseline.
    variant = variant_of(f"without {move.label}"[:100], candidate - {move})
    return prepare(bench, variant.model_copy(update={"accuracy": "skip"}), whole)


def _contribution(move: Move, without: Comparison, least_pct: float) -> Contribution:
    if without.improvement_pct is None or without.verdict == "wrong":
        return Contribution(part=move.label, kept=True, reason=f"Without it: {without.reason}")
    gain, low, high = map(_reversed, (without.improvement_pct, without.ci_high_pct, without.ci_low_pct))
    assert gain is not None
    kept = gain >= least_pct / 2 or (low or 0) > 0
    return Contribution(part=move.label, improvement_pct=gain, ci_low_pct=low, ci_high_pct=high, kept=kept)


def _reversed(gain_pct: float | None) -> float | None:
    """The first side's gain over the second, from the second's over the first."""
    return None if gain_pct is None else 100 * (1 - 100 / (100 - gain_pct))
