"""The series that are watched: each metric of the baseline and of every variant."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fusebench.history.records import IndexedComparison, Run
from fusebench.measure.statistics import gain_pct_of

Metric = Literal["latency_s", "improvement_pct", "peak_memory_bytes", "relative_l2"]
Side = Literal["baseline", "variant"]
METRIC_NAMES: dict[Metric, str] = {
    "latency_s": "latency",
    "improvement_pct": "gain",
    "peak_memory_bytes": "peak memory",
    "relative_l2": "output error",
}
# Errors below this are the rounding of fp32, and may be exactly 0.
ERROR_FLOOR = 1e-6


@dataclass(frozen=True)
class Series:
    metric: Metric
    side: Side
    variant: str
    """Empty for the one baseline that all of a benchmark's variants share."""

    @property
    def subject(self) -> str:
        return self.variant if self.side == "variant" else f"{self.variant} baseline".strip()

    @property
    def label(self) -> str:
        return f"{self.subject} {METRIC_NAMES[self.metric]}"


@dataclass(frozen=True)
class Point:
    run: Run
    value: float


def series_of(runs: Sequence[Run]) -> dict[Series, list[Point]]:
    """Return the points of each series, in the order of `runs`."""
    points = defaultdict(list)
    for run in runs:
        values = defaultdict(list)
        for comparison in run.comparisons:
            for series, value in _values(comparison, shared_baseline=run.flow == "benchmark"):
                if value is not None and _is_possible(series.metric, value):
                    values[series].append(value)
        for series, measured in values.items():
            points[series].append(Point(run, statistics.median(measured)))
    return dict(points)


def _values(item: IndexedComparison, shared_baseline: bool) -> Iterator[tuple[Series, float | None]]:
    if item.verdict in ("failed", "not_applied"):
        return
    baseline = "" if shared_baseline else item.variant
    yield Series("latency_s", "baseline", baseline), item.baseline_latency_s
    yield Series("peak_memory_bytes", "baseline", baseline), item.baseline_peak_memory_bytes
    # The speed of a wrong answer says nothing, and its error is alerted on as a verdict.
    if item.verdict != "wrong":
        yield Series("latency_s", "variant", item.variant), item.variant_latency_s
        yield Series("improvement_pct", "variant", item.variant), item.improvement_pct
        yield Series("peak_memory_bytes", "variant", item.variant), item.variant_peak_memory_bytes
        yield Series("relative_l2", "variant", item.variant), item.relative_l2


def _is_possible(metric: Metric, value: float) -> bool:
    if metric == "improvement_pct":
        return value < 100
    return value >= 0 if metric == "relative_l2" else value > 0


def to_level(metric: Metric, value: float) -> float:
    """Return the logarithm on which higher is worse. A gain counts as the ratio of the two latencies."""
    if metric == "improvement_pct":
        return math.log1p(-value / 100)
    return math.log(max(value, ERROR_FLOOR) if metric == "relative_l2" else value)


def typical(metric: Metric, values: Sequence[float], level: float) -> float:
    """Return the value that stands at `level`. An error under the floor is given as it was measured."""
    if metric == "improvement_pct":
        return gain_pct_of(level)
    floored = metric == "relative_l2" and statistics.median(values) <= ERROR_FLOOR
    return statistics.median(values) if floored else math.exp(level)
