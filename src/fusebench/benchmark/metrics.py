"""A trial's metrics, and which of them decides."""

from collections.abc import Mapping

from fusebench.benchmark.inspection import Inspection
from fusebench.config.measure import Measure
from fusebench.measure.statistics import Estimate
from fusebench.measure.verdict import rate_gain_pct, speed_verdict
from fusebench.result import MetricGain, RequestSummary
from fusebench.worker.readings import LATENCY, PEAK_MEMORY, RATE, SHAPE, is_rate, unit_of

_BATCH_PARAMS = ("batch", "batch_size")


def rate_that_compares(reference: Inspection, actual: Inspection) -> str | None:
    """Name the rate to compare, if the two sides' steps get different amounts done."""
    unequal = (item for item, count in reference.items.items() if actual.items.get(item, count) != count)
    return next((item + RATE for item in unequal), None)


def deciding_metric(settings: Measure, reference: Inspection, actual: Inspection) -> tuple[str, list[str]]:
    """Choose the metric that decides, and return it with what the reader must know of the choice."""
    if rate := rate_that_compares(reference, actual):
        item, deciding = rate.removesuffix(RATE), settings.metric or rate
        sizes = f"A step has {actual.items[item]:g} {item}, and the baseline's has {reference.items[item]:g}"
        rows = actual.side.settings.get("rows")
        inputs = f" Both fill their batches with the same {rows} input(s), which are checked." if rows else ""
        if deciding == rate:
            return rate, [f"{sizes}, so throughput is compared ({rate}), and not a step's time.{inputs}"]
        return deciding, [
            f"{sizes}. measure.metric lets {deciding} decide; {rate} is the throughput.{inputs}"
        ]
    changed = [key for key in _BATCH_PARAMS if reference.side.params.get(key) != actual.side.params.get(key)]
    if changed and not (settings.metric or actual.items) and (advice := actual.side.definition.items_advice):
        remedy = f"If a step then does another amount of work, {advice} to compare throughput."
        return LATENCY, [f"The variant changes {changed[0]}, and a step's time is compared. {remedy}"]
    return settings.metric or actual.side.definition.deciding_metric(actual.side.params), []


def metrics_of(
    gains: Mapping[str, Estimate], reference: Inspection, actual: Inspection, least_pct: float, wrong: bool
) -> dict[str, MetricGain]:
    before, after = reference.peak_bytes, actual.peak_bytes
    if PEAK_MEMORY not in gains and before and after:
        # The sides shared their timed processes, so there is only the one in which each was inspected.
        gains = {**gains, PEAK_MEMORY: Estimate(100 * (1 - after / before), None, None, 1, before, after)}
    named = {name: gain for name, gain in gains.items() if not name.startswith(SHAPE)}
    return {name: _metric(name, gain, least_pct, wrong) for name, gain in named.items()}


def with_requests(
    metrics: Mapping[str, MetricGain], requests: Mapping[str, RequestSummary], wrong: bool
) -> dict[str, MetricGain | None]:
    """Add a server's metrics that some round could not give, from all its requests and with no interval."""
    if not requests:
        return dict(metrics)
    ours, theirs = requests["baseline"], requests["variant"]
    found: dict[str, MetricGain | None] = {}
    for name, before in ours.figures.items():
        after = theirs.figures[name]
        if name in metrics and name not in (*ours.zero_in_a_round, *theirs.zero_in_a_round):
            found[name] = metrics[name]
        elif before is None or after is None:
            found[name] = None
        else:
            found[name] = MetricGain(
                unit=unit_of(name),
                better="higher" if is_rate(name) else "lower",
                baseline=before,
                variant=after,
                improvement_pct=(100 if is_rate(name) else -100) * (after / before - 1) if before else None,
                ci_low_pct=None,
                ci_high_pct=None,
                verdict="wrong" if wrong else "inconclusive",
            )
    return found | {name: metric for name, metric in metrics.items() if name not in found}


def _metric(name: str, gain: Estimate, least_pct: float, wrong: bool) -> MetricGain:
    rate = is_rate(name)

    def of_baseline(pct: float | None) -> float | None:
        return rate_gain_pct(pct) if rate and pct is not None else pct

    return MetricGain(
        unit=unit_of(name),
        better="higher" if rate else "lower",
        baseline=1 / gain.baseline_s if rate else gain.baseline_s,
        variant=1 / gain.variant_s if rate else gain.variant_s,
        improvement_pct=of_baseline(gain.improvement_pct),
        ci_low_pct=of_baseline(gain.ci_low_pct),
        ci_high_pct=of_baseline(gain.ci_high_pct),
        verdict="wrong" if wrong else speed_verdict(gain, least_pct),
    )
