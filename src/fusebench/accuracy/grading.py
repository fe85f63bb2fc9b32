"""The one rule for when a tensor is wrong. Benchmarks, commands, `accuracy` and `autofuse` give it limits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from fusebench.accuracy.metrics import TensorMetrics
from fusebench.config.accuracy import Thresholds

Status = Literal["PASS", "WARNING", "FAIL"]
STATUSES: tuple[Status, ...] = ("PASS", "WARNING", "FAIL")
_SLICE_MARGIN = 2
# A slice stands out if its error is this many times the whole tensor's.
_STANDS_OUT = 3


@dataclass(frozen=True)
class Tolerance:
    relative_l2: float
    cosine: float | None = None
    abs_error: float | None = None
    zero_abs_error: float = 0.0
    """Where the whole reference is 0, so that no relative error exists."""
    exact_integers: bool = False
    slice_l2: float | None = None

    @property
    def of_slice(self) -> float:
        """Return the limit for one row, column or channel."""
        return max(self.slice_l2 or 0, _SLICE_MARGIN * self.relative_l2)


def objection(metrics: TensorMetrics, tolerance: Tolerance) -> str:
    """Say why the tensor is outside the tolerance, or return "" if it is within."""
    error = metrics.max_abs_error or 0.0
    if metrics.nonfinite_mismatches:
        actual = f"{metrics.actual_nan:,} NaN and {metrics.actual_inf:,} Inf"
        reference = f"{metrics.reference_nan:,} and {metrics.reference_inf:,}"
        return f"{actual} against the reference's {reference}; {metrics.nonfinite_mismatches:,} differ"
    if metrics.relative_l2 is None and error > tolerance.zero_abs_error:
        return f"the reference is all zeros, and values reach {error:.3g}"
    if reason := proves_nothing(metrics):
        return reason
    whole, part = metrics.relative_l2 or 0.0, metrics.slice_error or 0.0
    stands_out = part > _STANDS_OUT * whole
    if whole > tolerance.relative_l2:
        where = f", most of all in {metrics.slice_at}" if stands_out else ""
        return f"relative L2 {whole:.3g} is above {tolerance.relative_l2:.3g}{where}"
    if stands_out and part > tolerance.of_slice:
        return (
            f"{metrics.slice_at} is off by a relative L2 of {part:.3g}, and the whole tensor by {whole:.3g}"
        )
    if metrics.cosine is not None and tolerance.cosine is not None and metrics.cosine < tolerance.cosine:
        return f"cosine {metrics.cosine:.6f} is below {tolerance.cosine:g}"
    if tolerance.abs_error is not None and error > tolerance.abs_error:
        return f"absolute error {error:.3g} is above {tolerance.abs_error:.3g}"
    if tolerance.exact_integers and metrics.integers and not metrics.identical:
        return f"integers differ, by up to {error:.0f}"
    return ""


def proves_nothing(metrics: TensorMetrics) -> str:
    """Say why the reference is no measure of anything. An Inf among finite values is usually a mask."""
    if metrics.reference_nan:
        return f"{metrics.reference_nan:,} NaN, in the same places on both sides"
    return (
        "every value is Inf on both sides"
        if metrics.elements and metrics.reference_inf == metrics.elements
        else ""
    )


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=STATUSES.index, default="PASS")


def grade(metrics: TensorMetrics, limits: Thresholds) -> tuple[Status, str]:
    """Return the status, and the reason for any but PASS."""
    zero = limits.zero_abs_error
    fail = Tolerance(limits.fail_relative_l2, limits.fail_cosine, limits.fail_abs_error, zero)
    warn = Tolerance(limits.warn_relative_l2, limits.warn_cosine, limits.warn_abs_error, zero, True, math.inf)
    if reason := objection(metrics, fail):
        return "FAIL", reason
    if reason := objection(metrics, warn):
        return "WARNING", reason
    if metrics.relative_l2 is not None and (metrics.outliers or 0) > limits.warn_outliers:
        return "WARNING", f"{metrics.outliers:,} outlier(s), off by up to {metrics.max_abs_error:.3g}"
    return "PASS", ""
