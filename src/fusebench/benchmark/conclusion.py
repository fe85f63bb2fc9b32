"""A trial's comparison: its verdict, the sentence that gives the reason, and the evidence."""

from fusebench.benchmark.checking import Checked
from fusebench.benchmark.explanation import Explained
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.metrics import metrics_of, with_requests
from fusebench.benchmark.shapes import losses_among, shape_gains
from fusebench.benchmark.timing import Timed
from fusebench.measure.verdict import speed_reason
from fusebench.result import AccuracyDetail, Comparison, Straggler, Verdict
from fusebench.worker.readings import PEAK_MEMORY


def conclude(
    reference: Inspection,
    actual: Inspection,
    checked: Checked,
    timed: Timed,
    explained: Explained,
    least_pct: float,
) -> Comparison:
    checked = timed.revised or checked
    verdict, reason = _verdict(checked, timed, least_pct)
    decided = timed.gains[timed.deciding]
    metrics = metrics_of(timed.gains, reference, actual, least_pct, wrong=verdict == "wrong")
    peak = metrics.get(PEAK_MEMORY)
    stragglers = _stragglers(reference, actual)
    shapes = shape_gains(timed.gains, reference.calls, least_pct, wrong=verdict == "wrong")
    if (count := len(reference.calls.traffic)) > 1 and verdict != "wrong":
        reason = " ".join([reason, f"A step is one call on each of {count} inputs.", *losses_among(shapes)])
    return Comparison(
        variant=actual.side.name,
        verdict=verdict,
        reason=reason,
        accuracy=checked.status,
        improvement_pct=decided.improvement_pct,
        ci_low_pct=decided.ci_low_pct,
        ci_high_pct=decided.ci_high_pct,
        deciding_metric=timed.deciding,
        shapes=shapes,
        metrics=with_requests(metrics, checked.requests, wrong=verdict == "wrong"),
        requests=checked.requests,
        baseline_latency_s=timed.gain.baseline_s,
        variant_latency_s=timed.gain.variant_s,
        baseline_peak_memory_bytes=round(peak.baseline) if peak else reference.peak_bytes,
        variant_peak_memory_bytes=round(peak.variant) if peak else actual.peak_bytes,
        proofs=actual.proofs,
        measurement=timed.measurement,
        accuracy_detail=checked.detail,
        evaluation=checked.evaluation,
        ceiling=explained.ceiling,
        operators=explained.operators,
        explanation=explained.explanation,
        explanation_report=explained.page,
        media=actual.calls.media,
        losses={"baseline": reference.calls.losses, "variant": actual.calls.losses}
        if actual.calls.losses
        else {},
        stragglers=stragglers,
        warnings=[*checked.warnings, *timed.warnings, *explained.warnings, *map(_waiting_for, stragglers)],
    )


def _stragglers(reference: Inspection, actual: Inspection) -> list[Straggler]:
    return [
        Straggler(side=role, rank=side.straggler[0], late_s=side.straggler[1])
        for role, side in (("baseline", reference), ("variant", actual))
        if side.straggler
    ]


def _waiting_for(late: Straggler) -> str:
    return f"In the {late.side}, rank {late.rank} is a straggler: {1e3 * late.late_s:,.1f} ms late in a step."


def untimed(actual: Inspection, checked: Checked) -> Comparison:
    """Returns the comparison of a variant that was checked and not timed."""
    return Comparison(
        variant=actual.side.name,
        verdict="wrong" if checked.status == "failed" else "not_timed",
        reason=_accuracy_reason(checked.detail),
        accuracy=checked.status,
        accuracy_detail=checked.detail,
        evaluation=checked.evaluation,
        proofs=actual.proofs,
        warnings=checked.warnings,
    )


def _accuracy_reason(detail: AccuracyDetail) -> str:
    module = detail.first_wrong_module
    return detail.reason + (
        f" It first differs in module '{module['module']}' ({module['type']})." if module else ""
    )


def _verdict(checked: Checked, timed: Timed, least_pct: float) -> tuple[Verdict, str]:
    detail, gain = checked.detail, timed.gains[timed.deciding]
    if checked.status == "failed":
        return "wrong", _accuracy_reason(detail)
    reason = speed_reason(gain, least_pct, timed.remedy, timed.deciding)
    return timed.verdict, reason + (f" {detail.reason}" if checked.status == "not_checked" else "")
