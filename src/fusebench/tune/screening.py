"""Gives one candidate a short trial: the accuracy check and one round of turns, within a time limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from time import monotonic

from fusebench.accuracy.limits import lowest_precision
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import Checked, check_accuracy
from fusebench.benchmark.faults import faulted
from fusebench.benchmark.inspection import Inspection, inspect
from fusebench.benchmark.metrics import deciding_metric
from fusebench.benchmark.sides import on_common_rows, prepare
from fusebench.benchmark.watching import TimingWatch
from fusebench.config.measure import Measure
from fusebench.measure.pair import Live, measure_pair
from fusebench.measure.side import Side
from fusebench.measure.turns import SequentialTest
from fusebench.measure.worker import SideFault, time_limit
from fusebench.result import RequestSummary
from fusebench.tune import costs
from fusebench.tune.slots import DeviceSlot
from fusebench.tune.space import Candidate, compiles, is_lossy, labels_of, name_of, variant_of
from fusebench.tune.state import SearchState, TrialResult

MISSES_LIMITS = "It misses the limits in slo, which the baseline keeps."

_LEAST_ROUND_S = 0.6
_LEAST_TURNS = 2
# A load or a compilation costs so much that a longer round adds little.
_LONGER, _MOST_ADDED_S = 3, 10
_MOST_ROUNDS = 9
# So few turns cannot show their own spread, and are taken to have at least this one.
_FEW_TURNS, _USUAL_SPREAD = 4, 0.03


@dataclass(frozen=True)
class TrialRequest:
    """A trial that is ready to be made."""

    title: str
    candidate: Candidate
    side: Side
    limit_s: float
    until_s: float
    """The end of the budget, on the monotonic clock."""
    same_precision: bool


def request_for(
    slot: DeviceSlot, state: SearchState, candidate: Candidate, number: int, same_precision: bool
) -> TrialRequest:
    side = prepare(slot.bench, variant_of(f"trial {number}", candidate), slot.reference.side)
    limit_s = costs.time_limit_s(state, candidate) + 3 * round_s(slot.reference, candidate)
    side, until_s = replace(side, holds_out=True), monotonic() + state.left_s
    return TrialRequest(name_of(candidate), candidate, side, limit_s, until_s, same_precision)


def round_s(reference: Inspection, candidate: Candidate) -> float:
    """Return the time for a few turns. A lossy change is timed over whole jobs."""
    turn_s = 2 * reference.calls.step_s * (reference.steps_per_sample if is_lossy(candidate) else 1)
    costly = compiles(candidate) or any(choice.needs_own_process for choice in candidate)
    least_s = max(_LEAST_ROUND_S, _LEAST_TURNS * turn_s)
    return min(_LONGER * least_s, least_s + _MOST_ADDED_S) if costly else least_s


def short_rounds(
    bench: Bench,
    reference: Inspection,
    inspection: Inspection,
    each_s: float,
    after_round: Callable[[Live], None] = lambda live: None,
    on_round: Callable[[SequentialTest], None] = lambda tally: None,
) -> SequentialTest:
    """Time two sides in rounds of about `each_s`, until `on_round` stops them or the gain is settled."""
    short = {"budget_s": _MOST_ROUNDS * each_s, "max_processes": _MOST_ROUNDS, "max_slowdown_pct": None}
    settings: Measure = bench.config.measure.model_copy(
        update=short | {"warmup_steps": 0, "min_turns": _LEAST_TURNS}
    )
    return measure_pair(
        reference.side,
        inspection.side,
        settings,
        bench.pool,
        layout=bench.pool.plan(
            reference.side, inspection.side, settings, (reference.footprint, inspection.footprint)
        ),
        deciding=deciding_metric(settings, reference, inspection)[0],
        whole_jobs=False,
        step_s=reference.calls.step_s if bench.pool.screens(inspection.side) else None,
        after_round=after_round,
        on_round=on_round,
    )


def screen(slot: DeviceSlot, request: TrialRequest) -> TrialResult:
    start, bench = monotonic(), slot.bench
    try:
        with time_limit(request.limit_s, request.until_s):
            result = _check_and_time(slot, request)
    except SideFault as fault:
        failure = faulted(request.side.name, fault, bench.run_dir)
        outcome, reason = str(failure.verdict), failure.reason
        if outcome == "failed" and monotonic() >= request.until_s:
            outcome, reason = "unfinished", "The budget ran out."
        elif outcome == "failed" and monotonic() - start >= request.limit_s:
            outcome = "timed_out"
            reason = f"It hung, or was too slow: it had not finished after {request.limit_s:.0f} s."
        result = TrialResult(labels_of(request.candidate), outcome, 0, reason=reason, log=failure.log)
    finally:
        bench.pool.release(request.side.name)
    return replace(result, cost_s=monotonic() - start)


def comparable(bench: Bench, reference: Inspection, side: Side) -> tuple[Inspection, Side]:
    """If the batches differ, return a reference and a side that fill theirs with the same inputs."""
    if not (alike := on_common_rows(reference.side, side)):
        return reference, side
    own = inspect(bench, alike[0], reference)
    bench.pool.release(own.side.name)
    return own, alike[1]


def _check_and_time(slot: DeviceSlot, request: TrialRequest) -> TrialResult:
    bench, reference = slot.bench, slot.reference
    # The whole job would be most of the trial. The best candidate is checked on it later.
    shorter: dict[str, object] = {} if is_lossy(request.candidate) else {"final_output": False}
    if bench.pool.screens(request.side):
        # The step keeps no state.
        shorter["calls"] = 1
    bench = bench.changed(accuracy=bench.config.accuracy.model_copy(update=shorter))
    reference, side = comparable(bench, reference, request.side)
    inspection = inspect(bench, side, reference)
    checked = check_accuracy(bench, reference, inspection)
    if refusal := _refusal(reference, request, checked):
        return _result(request, inspection, checked, *refusal)
    watch = TimingWatch(bench, reference, inspection, checked)
    each_s = round_s(reference, request.candidate)
    tally = short_rounds(bench, reference, inspection, each_s, watch.after_round, SequentialTest.stop)
    assert tally.gain
    if refusal := _refusal(reference, request, checked := watch.revised(tally.gain)):
        return _result(request, inspection, checked, *refusal)
    return with_first_round(_result(request, inspection, checked, "timed", ""), tally)


def with_first_round(trial: TrialResult, tally: SequentialTest) -> TrialResult:
    taken = tally.rounds[0]
    ratio, turns = taken.ratio(tally.deciding), len(taken.at_s)
    # A cost that comes only now and then is trimmed away with the noise, and one round cannot tell the two.
    doubt = (ratio.untrimmed or ratio).log_ratio - ratio.log_ratio
    variance = max(ratio.variance, _USUAL_SPREAD**2 / turns * (turns < _FEW_TURNS)) + (doubt / 2) ** 2
    return replace(trial, log_ratio=ratio.log_ratio, variance=variance)


def misses_limits(requests: Mapping[str, RequestSummary]) -> bool:
    """Tell whether a server's candidate gives up the limits on latency that the baseline keeps."""
    return bool(requests and requests["baseline"].keeps_limits and not requests["variant"].keeps_limits)


def _refusal(reference: Inspection, request: TrialRequest, checked: Checked) -> tuple[str, str] | None:
    if checked.status != "passed":
        return "wrong" if checked.status == "failed" else "not_checked", checked.detail.reason
    if misses_limits(checked.requests):
        return "not_allowed", MISSES_LIMITS
    precision = checked.detail.precision
    if request.same_precision and precision != lowest_precision(reference.precisions):
        return "not_allowed", f"It computes in {precision}, and tune.allow is same_precision."
    return None


def _result(
    request: TrialRequest, inspection: Inspection, checked: Checked, outcome: str, reason: str
) -> TrialResult:
    return TrialResult(
        labels_of(request.candidate),
        outcome,
        0,
        reason=reason,
        relative_l2=checked.detail.relative_l2,
        quality=checked.detail.quality,
        evaluation=checked.evaluation,
        peak_memory_bytes=inspection.peak_bytes,
        proofs=inspection.proofs,
    )
