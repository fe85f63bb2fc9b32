"""Leaves each part of a candidate out in turn, and keeps only the parts that are shown to help."""

import logging
import math
from dataclasses import dataclass, replace
from time import monotonic

from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.sides import prepare
from fusebench.measure.statistics import Estimate, gain_pct_of
from fusebench.measure.turns import SequentialTest
from fusebench.measure.worker import SideFault
from fusebench.result import Contribution
from fusebench.tune import costs
from fusebench.tune.screening import round_s, short_rounds, with_first_round
from fusebench.tune.space import Candidate, Choice, compiles, variant_of
from fusebench.tune.state import SearchState, TrialResult, Tried
from fusebench.tune.surrogate import Surrogate
from fusebench.worker.readings import RATE

logger = logging.getLogger(__name__)

# Of measure.min_effect_pct.
_LEAST_SHARE = 0.25
# Where every round loads the model again.
_MOST_FRESH_ROUNDS = 4
# A gain that is this many standard errors above measure.min_effect_pct needs no more loads or compilations.
_CLEAR_ERRORS = 4


@dataclass(frozen=True)
class Pruned:
    candidate: Candidate
    contributions: list[Contribution]


def prune(
    bench: Bench, state: SearchState, candidate: Candidate, inspection: Inspection, until_s: float
) -> Pruned:
    """A part is dropped at once, so that of two that do the same work one stays.

    No further compilation starts that would end after `until_s`, on the monotonic clock.
    """
    surrogate, whole, contributions = Surrogate(state), candidate, []
    sides = {candidate: inspection}
    if inspection.items and not bench.config.measure.metric and any(part.params for part in whole):
        # Without a parameter, such as the batch, a step may get another amount done.
        rate = next(iter(inspection.items)) + RATE
        bench = bench.changed(measure=bench.config.measure.model_copy(update={"metric": rate}))

    def side_of(parts: Candidate) -> Inspection:
        if parts not in sides:
            variant = variant_of(f"with parts {len(sides)}", parts)
            sides[parts] = replace(inspection, side=prepare(bench, variant, inspection.side))
        return sides[parts]

    for part in sorted(whole, key=lambda part: (surrogate.score(whole - {part}).mean, part)):
        if len(candidate) == 1:
            break
        others, remark = candidate - {part}, ""
        is_costly = not state.sizes.screens_in_place or any(
            other.compiles or other.needs_own_process for other in candidate
        )
        if is_costly and (shown := shown_by_the_search(state, candidate, part)):
            contributions.append(shown)
            continue
        if compiles(others) and monotonic() + costs.trial_s(state, others) > until_s:
            others = frozenset(other for other in others if not other.compiles)
            remark = "It was timed without the compiler, since there was no time to compile again."
        contribution = _contribution(
            bench, part, side_of(others), side_of(others | {part}), candidate, remark
        )
        contributions.append(contribution)
        candidate = candidate if contribution.kept else candidate - {part}
        for parts, held in sides.items():
            if parts != candidate:
                bench.pool.release(held.side.name)
    if candidate != whole and candidate in sides:
        bench.pool.release(sides[candidate].side.name)
    return Pruned(candidate, contributions[::-1])


def is_shown_to_help(gain: Estimate, min_effect_pct: float) -> bool:
    return (gain.ci_low_pct or 0) > 0 and gain.improvement_pct >= _LEAST_SHARE * min_effect_pct


def shown_by_the_search(state: SearchState, candidate: Candidate, part: Choice) -> Contribution | None:
    whole, without = state.passed.get(candidate), state.passed.get(candidate - {part})
    if not (whole and without):
        return None
    log_ratio, error = whole.log_ratio - without.log_ratio, math.hypot(whole.error, without.error)
    return _if_clear(part, log_ratio, error, state.min_effect_pct, "The search's trials show it clearly.")


def _if_clear(
    part: Choice, log_ratio: float, error: float, min_effect_pct: float, reason: str
) -> Contribution | None:
    if gain_pct_of(log_ratio + _CLEAR_ERRORS * error) < min_effect_pct:
        return None
    return Contribution(part=part.label, kept=True, improvement_pct=gain_pct_of(log_ratio), reason=reason)


def _contribution(
    bench: Bench, part: Choice, without: Inspection, whole: Inspection, candidate: Candidate, remark: str
) -> Contribution:
    min_effect_pct, shown = bench.config.measure.min_effect_pct, None

    def on_round(tally: SequentialTest) -> None:
        nonlocal shown
        if tally.done or (bench.pool.screens(without.side) and bench.pool.screens(whole.side)):
            return
        if len(tally.rounds) == 1:
            first = Tried(candidate, [with_first_round(TrialResult([], "timed", 0), tally)])
            reason = f"One round shows it clearly. {remark}".strip()
            shown = _if_clear(part, first.log_ratio, first.error, min_effect_pct, reason)
        if shown or len(tally.rounds) >= _MOST_FRESH_ROUNDS:
            tally.stop()

    eager = frozenset(choice for choice in candidate if not choice.compiles)
    try:
        gain = short_rounds(bench, without, whole, round_s(whole, eager), on_round=on_round).gain
    except SideFault as fault:
        if fault.side == whole.side.name:
            raise
        logger.info("%s cannot be left out", part.label)
        return Contribution(part=part.label, kept=True, reason=f"Without it: {fault.reason}")
    assert gain
    kept = bool(shown) or is_shown_to_help(gain, min_effect_pct)
    logger.info("%s gives %+.1f%%%s", part.label, gain.improvement_pct, "" if kept else ", and is dropped")
    return shown or Contribution(
        part=part.label,
        kept=kept,
        improvement_pct=gain.improvement_pct,
        ci_low_pct=gain.ci_low_pct,
        ci_high_pct=gain.ci_high_pct,
        reason=remark,
    )
