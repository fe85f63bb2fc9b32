"""PASS, WARNING or FAIL for one tensor."""

from collections.abc import Iterable
from typing import Literal

from fusebench.accuracy.metrics import TensorMetrics
from fusebench.config.accuracy import Thresholds

Status = Literal["PASS", "WARNING", "FAIL"]
STATUSES: tuple[Status, ...] = ("PASS", "WARNING", "FAIL")


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=STATUSES.index, default="PASS")


def grade(metrics: TensorMetrics, limits: Thresholds, integers: bool = False) -> tuple[Status, str]:
    """The status, and the reason for any but PASS. `integers`: both sides hold whole numbers."""
    if metrics.nonfinite_mismatches:
        actual = f"{metrics.actual_nan:,} NaN and {metrics.actual_inf:,} Inf"
        reference = f"{metrics.reference_nan:,} and {metrics.reference_inf:,}"
        return (
            "FAIL",
            f"{actual} against the reference's {reference}; {metrics.nonfinite_mismatches:,} differ",
        )
    error = metrics.max_abs_error or 0.0
    against_zeros = metrics.relative_l2 is None and error > 0
    if against_zeros and error > limits.zero_abs_error:
        return "FAIL", f"the reference is all zeros, and values reach {error:.3g}"
    if reason := _breach(metrics, limits.fail_cosine, limits.fail_relative_l2, limits.fail_abs_error):
        return "FAIL", reason
    if reason := _breach(metrics, limits.warn_cosine, limits.warn_relative_l2, limits.warn_abs_error):
        return "WARNING", reason
    if not against_zeros and (metrics.outliers or 0) > limits.warn_outliers:
        return "WARNING", f"{metrics.outliers:,} outlier(s), off by up to {error:.3g}"
    if integers and not metrics.identical:
        return "WARNING", f"integers differ, by up to {error:.0f}"
    # An Inf on both sides is usually a mask, but a NaN is never meant.
    if metrics.actual_nan:
        return "WARNING", f"{metrics.actual_nan:,} NaN, in the same places on both sides"
    return "PASS", ""


def _breach(metrics: TensorMetrics, cosine: float, relative_l2: float, abs_error: float | None) -> str:
    if metrics.relative_l2 is not None and metrics.relative_l2 > relative_l2:
        return f"relative L2 {metrics.relative_l2:.3g} is above {relative_l2:g}"
    if metrics.cosine is not None and metrics.cosine < cosine:
        return f"cosine {metrics.cosine:.6f} is below {cosine:g}"
    if abs_error is not None and (metrics.max_abs_error or 0.0) > abs_error:
        return f"absolute error {metrics.max_abs_error:.3g} is above {abs_error:g}"
    return ""
