"""Turns a search's best guess into a proved gain.

The best of many noisy trials is flattered by its luck. So nothing from the search is reported as the gain:
the exported code is checked on all inputs and timed in fresh processes, after every choice has been made.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from fusebench import runs
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import Inspection, inspect
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import PLAIN, Stages
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.measure import MIN_PROCESSES, Measure
from fusebench.config.tune import TuneConfig
from fusebench.config.workload import merged
from fusebench.measure.side import Side
from fusebench.measure.turns import SequentialTest
from fusebench.measure.worker import SideFault
from fusebench.result import Best, Comparison, TuneResult
from fusebench.tune import costs, export
from fusebench.tune.progress import SEARCH_SHARE
from fusebench.tune.pruning import Pruned, prune
from fusebench.tune.screening import comparable
from fusebench.tune.space import NOTHING, Candidate, is_lossy, name_of, variant_of
from fusebench.tune.state import SearchState
from fusebench.tune.surrogate import Surrogate

logger = logging.getLogger(__name__)

QUICK_START_S = 3
"""A recipe that adds more than this to a restart gets a quicker one beside it."""
_MOST_ATTEMPTS = 3
_RUNGS_DOWN = 2
_LARGE_GAIN_PCT, _FEW_PROCESSES = 15, 5
# A step may take this much longer than its quickest call.
_SLACK = 1.3


@dataclass(frozen=True)
class Refusal:
    reason: str
    blamed: Candidate = NOTHING
    """No candidate that holds all of these is tried again. It is empty if the gain was too small."""


def vet(bench: Bench, reference: Inspection, candidate: Candidate) -> Inspection | Refusal:
    """Check a candidate on all that the search left out. If it fails, find the part to blame."""
    found = _checked(bench, reference, candidate)
    if isinstance(found, Inspection):
        return found
    parts = [
        frozenset({choice}) for choice in sorted(candidate) if not choice.compiles and len(candidate) > 1
    ]
    faulty = (part for part in parts if isinstance(_checked(bench, reference, part), str))
    return Refusal(found, next(faulty, candidate))


def _checked(bench: Bench, reference: Inspection, candidate: Candidate) -> Inspection | str:
    side = prepare(bench, variant_of("the best candidate", candidate), reference.side)
    bench.pool.release(side.name)
    try:
        reference, side = comparable(bench, reference, side)
        inspection = inspect(bench, side, reference)
        checked = check_accuracy(bench, reference, inspection)
    except SideFault as fault:
        return fault.reason
    return inspection if checked.status == "passed" else checked.detail.reason


@dataclass(frozen=True)
class ProofStages:
    """The plain functions, or for a flow the tasks that wrap them."""

    vet: Callable[[Bench, Inspection, Candidate], Inspection | Refusal] = vet
    prune: Callable[[Bench, SearchState, Candidate, Inspection, float], Pruned] = prune
    trial: Stages = PLAIN


def confirm(
    config: TuneConfig, bench: Bench, baseline: Side, state: SearchState, stages: ProofStages
) -> None:
    """Write `best` and `recipe` to result.json, or else why there is none."""
    finalists = worth_confirming(state)
    if not (finalists and config.tune.confirm):
        with runs.edit_result(bench.run_dir, TuneResult) as result:
            result.conclusion = _why_none(config, state, finalists)
        return
    until_s = monotonic() + costs.WHOLE_RUN * state.budget_s - state.spent_s
    params = merged(config.workload.params, config.tune.confirm_params)
    bench = bench.changed(
        workload=config.workload.model_copy(update={"params": params}),
        # The user's program will not have ours, and page faults are part of what it pays.
        # A settled limit on the slowdown would say nothing of a gain.
        measure=config.measure.model_copy(update={"steady_allocator": False, "max_slowdown_pct": None}),
        # Further profiling would break the promise of when the run ends.
        profile=config.profile.model_copy(update={"budget_s": config.profile.budget_s or 0}),
    )
    reference = inspect(bench, prepare(bench, UNCHANGED, baseline))
    confirmation = _Confirmation(bench, reference, state, stages, until_s)
    best = confirmation.first_confirmed(finalists, export.RECIPE)
    if not best:
        with runs.edit_result(bench.run_dir, TuneResult) as result:
            result.conclusion, result.warnings = "No gain was confirmed.", confirmation.refused
        return
    # Among the comparisons too, which is where the history looks.
    comparison = Comparison(**{key: value for key, value in best if key in Comparison.model_fields})
    with runs.edit_result(bench.run_dir, TuneResult) as result:
        result.best, result.recipe = best, export.RECIPE
        result.comparisons, result.warnings = [comparison], confirmation.refused
    if (best.restart_s or 0) > QUICK_START_S:
        quick = confirmation.first_confirmed(
            _quicker_to_start(finalists, confirmation.timed[-1]), export.QUICK
        )
        with runs.edit_result(bench.run_dir, TuneResult) as result:
            result.quick_start, result.quick_start_recipe = quick, export.QUICK if quick else None


def planned(measure: Measure, reference: Inspection, load_s: float, left_s: float) -> Measure:
    """Plan the processes that fit in `left_s`, and at least a few, unless the user has set their number.

    The budget always holds those that an interval needs, or the whole search would be lost.
    """
    count, budget_s, turn_s = measure.max_processes, measure.budget_s, 2 * reference.calls.step_s
    if count == Measure().max_processes:
        turns = measure.warmup_steps + max(measure.min_turns, reference.steps_per_sample)
        each_s = max(SequentialTest(measure).allowance().target_s, turns * turn_s)
        count = min(count, max(_FEW_PROCESSES, int(left_s / (2 * load_s + each_s))))
        budget_s = min(budget_s, math.ceil(count * each_s))
    shortest_s = _SLACK * (1 + reference.steps_per_sample) * turn_s
    budget_s = max(budget_s, math.ceil(MIN_PROCESSES * shortest_s))
    return measure.model_copy(update={"max_processes": count, "budget_s": budget_s})


def _quicker_to_start(finalists: list[Candidate], best: Candidate) -> list[Candidate]:
    """Leave out what compiles at every start, or else whatever else in the best may be the cause."""
    causes = {choice for choice in best if choice.starts_slowly} or {
        choice for choice in best if choice.kind in ("compiler", "own", "replay")
    }
    others = (other for other in finalists if not other & (causes or best))
    return [other for other in others if not any(choice.starts_slowly for choice in other)]


def worth_confirming(state: SearchState) -> list[Candidate]:
    ranking = Surrogate(state).ranking()
    return [best for best in ranking if state.passed[best].gain_pct() >= state.least_gain_pct]


def _why_none(config: TuneConfig, state: SearchState, finalists: list[Candidate]) -> str:
    if finalists:
        return f"{name_of(finalists[0])} looks best, but tune.confirm is false, so no gain is claimed."
    outcomes = {tried.outcome for tried in state.tried.values()}
    if "timed" in outcomes:
        least = f"No candidate that passed the gate saved {config.measure.min_effect_pct:g}% of a step."
        return " ".join([least, *_left_to_try(state)])
    if state.untried and outcomes <= {"unfinished", "not_applied"}:
        return "The budget ran out before any candidate was timed. Raise tune.budget_s."
    return (
        "No candidate ran and passed the gate." if outcomes - {"not_applied"} else "There was nothing to try."
    )


def _left_to_try(state: SearchState) -> list[str]:
    """Say what kept out the changes that usually gain most, and what the budget did not reach."""
    refusals = {
        min(choice.names): tried.trials[0].reason.rstrip(".") + "."
        for candidate, tried in state.tried.items()
        for choice in candidate
        if len(candidate) == 1 and tried.outcome == "not_applied" and choice.kind in ("outer", "runtime")
    }
    untried = len(state.not_reached)
    unreached = [f"The budget did not reach {untried} of {len(state.choices)} changes."] if untried else []
    return [*refusals.values(), *unreached]


@dataclass
class _Confirmation:
    bench: Bench
    reference: Inspection
    state: SearchState
    stages: ProofStages
    until_s: float
    refused: list[str] = field(default_factory=list)
    timed: list[Candidate] = field(default_factory=list)
    """Those that were exported and timed."""

    def first_confirmed(self, finalists: list[Candidate], folder: str) -> Best | None:
        blamed = NOTHING
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            if not finalists:
                break
            if attempt == _MOST_ATTEMPTS and is_lossy(blamed):
                # One more lossy guess could lose a gain that is safe.
                finalists.sort(key=is_lossy)
            candidate, *others = finalists
            logger.info("Confirming %s", name_of(candidate), extra={"progress": SEARCH_SHARE})
            found = self._attempt(candidate, folder)
            if isinstance(found, Best):
                return found
            self.refused.append(f"{name_of(candidate)} was not confirmed. {found.reason}")
            logger.warning("%s", self.refused[-1])
            if blamed := found.blamed:
                rest = dict.fromkeys([candidate - blamed, *others])
                finalists = [other for other in rest if other and not blamed <= other]
                finalists = self._with_a_milder_one(candidate, blamed, finalists)
            else:
                # Going on until any is timed as faster would bring the luck back.
                finalists = [other for other in others if self._gained_clearly(other)]
        return None

    def _with_a_milder_one(
        self, refused: Candidate, blamed: Candidate, finalists: list[Candidate]
    ) -> list[Candidate]:
        """A setting that the search just passed may fail on further inputs. A milder one then goes first.

        Bolder ones are dropped.
        """
        score = Surrogate(self.state).score
        for choice in sorted(choice for choice in blamed if choice.ladder):
            rung = choice.ladder.index(choice)
            bolder = [blamed - {choice} | {other} for other in choice.ladder[:rung]]
            finalists = [other for other in finalists if not any(wrong <= other for wrong in bolder)]
            if smaller := choice.ladder[rung + _RUNGS_DOWN :]:
                milder = refused - {choice} | {smaller[0]}
                if not finalists or score(milder).mean < score(finalists[0]).mean:
                    return [milder, *(other for other in finalists if other != milder)]
        return finalists

    def _gained_clearly(self, candidate: Candidate) -> bool:
        tried = self.state.passed.get(candidate)
        is_new = tried and candidate not in self.timed
        return bool(tried and is_new and tried.gain_pct(-2) >= self.bench.config.measure.min_effect_pct)

    def _attempt(self, candidate: Candidate, folder: str) -> Best | Refusal:
        bench, reference, stages = self.bench, self.reference, self.stages
        with bench.pool.screening(reference.side, reference.footprint, bench.config.measure):
            inspection = stages.vet(bench, reference, candidate)
            if isinstance(inspection, Refusal):
                return inspection
            reserve_s = costs.confirmation_s(self.state, candidate)
            try:
                pruned = stages.prune(bench, self.state, candidate, inspection, self.until_s - reserve_s)
            except SideFault as fault:
                return Refusal(fault.reason, candidate)
            if pruned.candidate in self.timed:
                return Refusal("Without the parts that do not help, it is one that was timed already.")
            inspection = (
                inspection
                if pruned.candidate == candidate
                else stages.vet(bench, reference, pruned.candidate)
            )
            if isinstance(inspection, Refusal):
                return inspection
        self.timed.append(pruned.candidate)
        logger.info("Timing the exported code of %s", name_of(pruned.candidate), extra={"progress": 0.9})
        # A large gain is settled at the first look. The looks share the chance of error, so planning few
        # of them makes that look's interval less than half as wide.
        tried = self.state.passed.get(candidate)
        left_s = 0 if tried and tried.gain_pct(-2) >= _LARGE_GAIN_PCT else self.until_s - monotonic()
        measure = planned(bench.config.measure, reference, self.state.sizes.load_s, left_s)
        bench = bench.changed(measure=measure)
        found = export.export_if_faster(bench, reference, pruned, inspection, stages.trial, folder)
        if isinstance(found, Best):
            return found
        faulty = found.accuracy != "passed" or found.improvement_pct is None
        return Refusal(found.reason, pruned.candidate if faulty else NOTHING)
