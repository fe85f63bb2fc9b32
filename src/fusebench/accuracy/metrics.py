"""How far one tensor lies from another.

Sums are taken in float64, a chunk at a time, over values scaled by a power of two, so that neither a
tensor's size nor the magnitude of its values limits them.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusebench.accuracy.slices import CHUNK, worst_slice
from fusebench.dumps.dtypes import Array

OUTLIER_ERROR = 0.1
# msaccucmp's floor under a probability: float32's epsilon.
_KL_FLOOR = 2.0**-23


@dataclass(frozen=True)
class TensorMetrics:
    """The distance between two tensors of one shape.

    Every figure covers the `compared` places where both sides are finite, so a gate must also read
    `nonfinite_mismatches` or the NaN and Inf counts. A figure is finite or None (undefined); one too large
    for float64 stops at the largest float64.
    """

    elements: int
    compared: int
    reference_nan: int
    reference_inf: int
    actual_nan: int
    actual_inf: int
    nonfinite_mismatches: int
    """Places where a side is NaN or Inf and the other side is not the same."""
    identical: bool
    """Every place holds the same value; a NaN equals a NaN."""
    integers: bool
    cosine: float | None = None
    """None for a single real number, or when only one side is all zeros; 1 when both are."""
    max_abs_error: float | None = None
    relative_l2: float | None = None
    """|actual - reference| / |reference|. None when the reference alone is all zeros; 0 when both are."""
    mean_abs_error: float | None = None
    rmse: float | None = None
    max_relative_error: float | None = None
    """As in msaccucmp, this and the next two count a place where the reference is 0 as having no error."""
    mean_relative_error: float | None = None
    accumulated_relative_error: float | None = None
    kl_divergence: float | None = None
    """Of actual from reference, each shifted to start at 0 and scaled to sum to 1."""
    reference_mean: float | None = None
    """Means, deviations and the divergence of a complex tensor are those of its magnitudes."""
    reference_std: float | None = None
    actual_mean: float | None = None
    actual_std: float | None = None
    outliers: int | None = None
    """Places whose error passes `outlier_error` times the larger of the reference's value and its RMS."""
    slice_error: float | None = None
    """The relative L2 error of the row, column or channel that is off most. None for most integers."""
    slice_at: str | None = None


def compare_tensors(reference: Array, actual: Array, outlier_error: float = OUTLIER_ERROR) -> TensorMetrics:
    """Measure `actual` against `reference`. Dtypes may differ; unequal shapes raise ValueError."""
    reference, actual = np.asarray(reference), np.asarray(actual)
    if reference.shape != actual.shape:
        raise ValueError(f"shapes differ: {reference.shape} against {actual.shape}")
    for array in (reference, actual):
        # ml_dtypes' types count, whatever their `kind`.
        if array.dtype.kind not in "biufc" and not array.dtype.type.__module__.startswith("ml_dtypes"):
            raise ValueError(f"dtype {array.dtype} does not hold numbers")
    with np.errstate(all="ignore"):
        counts: Counter[str] = Counter()
        left, right, error = _Side(), _Side(), _Side()
        for expected, found, gap in _finite_chunks(reference, actual, counts):
            left.bound(expected)
            right.bound(found)
            error.bound(gap)
        figures = _figures(reference, actual, left, right, error, outlier_error) if left.count else {}
        integers = reference.dtype.kind in "biu" and actual.dtype.kind in "biu"
        if (
            error.peak
            and not (integers and reference.dtype != np.uint8)
            and not _is_complex(reference, actual)
        ):
            figures["slice_error"], figures["slice_at"] = worst_slice(reference, actual, left.peak) or (
                None,
                None,
            )
    return TensorMetrics(
        elements=reference.size,
        compared=left.count,
        reference_nan=counts["reference_nan"],
        reference_inf=counts["reference_inf"],
        actual_nan=counts["actual_nan"],
        actual_inf=counts["actual_inf"],
        nonfinite_mismatches=counts["mismatches"],
        identical=not counts["mismatches"] and error.peak == 0,
        integers=integers,
        **figures,
    )


@dataclass
class _Side:
    """Running totals of one series. Sums are in units of 2 ** `exponent`, which is at least its peak."""

    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: float = 0.0
    squares: float = 0.0
    weight: float = 0.0
    deviations: float = 0.0

    @property
    def peak(self) -> float:
        return max(0.0, -self.low, self.high)

    @property
    def exponent(self) -> int:
        return max(math.frexp(self.peak)[1], sys.float_info.min_exp)

    def bound(self, values: Array) -> None:
        real = _real(values)
        self.count += real.size
        self.low, self.high = min(self.low, float(real.min())), max(self.high, float(real.max()))

    def scaled(self, values: Array) -> Array:
        return values * math.ldexp(1, -self.exponent)

    def add(self, values: Array) -> Array:
        scaled = self.scaled(values)
        real = _real(scaled)
        self.total += float(real.sum())
        self.squares += _dot(real, real)
        self.weight += float(self._weights(real).sum())
        return scaled

    def spread(self, values: Array) -> Array:
        """Add to the squared deviations, and return each value's share of the distribution."""
        real = _real(self.scaled(values))
        centred = real - self.total / self.count
        self.deviations += _dot(centred, centred)
        return self._weights(real) / self.weight

    def _weights(self, real: Array) -> Array:
        low, high = (math.ldexp(end, -self.exponent) for end in (self.low, self.high))
        return np.maximum((real - low) * (1 / ((high - low) or 1)), _KL_FLOOR)

    def unscaled(self, value: float) -> float:
        return _finite(np.ldexp(value, self.exponent))


def _figures(
    reference: Array, actual: Array, left: _Side, right: _Side, error: _Side, outlier_error: float
) -> dict[str, Any]:
    count = left.count
    dot, relative_sum, relative_max, nonzero = 0.0, 0.0, 0.0, 0
    for expected, found, gap in _finite_chunks(reference, actual, Counter()):
        dot += _dot(left.add(expected).view(np.float64), right.add(found).view(np.float64))
        error.add(gap)
        size = np.abs(expected)
        relative = np.divide(gap, size, out=np.zeros(gap.shape), where=size > 0)
        relative_sum += float(relative.sum())
        relative_max = max(relative_max, float(relative.max()))
        nonzero += int(np.count_nonzero(size))

    rms = left.unscaled(math.sqrt(left.squares / count))
    divergence, outliers = 0.0, 0
    for expected, found, gap in _finite_chunks(reference, actual, Counter()):
        wanted, got = left.spread(expected), right.spread(found)
        divergence += _dot(got, np.log(got / wanted))
        outliers += int(np.count_nonzero(gap > outlier_error * np.maximum(np.abs(expected), rms)))

    cosine: float | None = None
    if count > 1 or _is_complex(reference, actual):
        if error.peak == 0:
            cosine = 1.0
        elif left.squares and right.squares:
            cosine = min(1.0, max(-1.0, dot / math.sqrt(left.squares * right.squares)))
    relative_l2: float | None = 0.0 if error.peak == 0 else None
    if left.squares:
        ratio = math.sqrt(error.squares / left.squares)
        relative_l2 = _finite(np.ldexp(ratio, error.exponent - left.exponent))
    return {
        "cosine": cosine,
        "max_abs_error": error.peak,
        "relative_l2": relative_l2,
        "mean_abs_error": error.unscaled(error.total / count),
        "rmse": error.unscaled(math.sqrt(error.squares / count)),
        "max_relative_error": _finite(relative_max) if nonzero else None,
        "mean_relative_error": _finite(relative_sum / count) if nonzero else None,
        "accumulated_relative_error": _finite(relative_sum) if nonzero else None,
        "kl_divergence": max(divergence, 0.0) if count > 1 else None,
        "reference_mean": left.unscaled(left.total / count),
        "reference_std": left.unscaled(math.sqrt(left.deviations / count)),
        "actual_mean": right.unscaled(right.total / count),
        "actual_std": right.unscaled(math.sqrt(right.deviations / count)),
        "outliers": outliers,
    }


def _finite_chunks(
    reference: Array, actual: Array, counts: Counter[str]
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield both sides and their absolute difference where both are finite, and count the other places."""
    wide = np.complex128 if _is_complex(reference, actual) else np.float64
    integers = reference.dtype.kind in "iu" and actual.dtype.kind in "iu"
    for left, right in _chunks(reference, actual):
        expected, found = left.astype(wide), right.astype(wide)
        if integers:
            yield expected, found, _integer_gap(left, right)
            continue
        gap = np.abs(found - expected)
        if not math.isfinite(gap.max()):
            finite = np.isfinite(expected) & np.isfinite(found)
            _count_nonfinite(expected[~finite], found[~finite], counts)
            expected, found, gap = (
                expected[finite],
                found[finite],
                np.minimum(gap[finite], sys.float_info.max),
            )
        if expected.size:
            yield expected, found, gap


def _chunks(reference: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    if reference.size == 0:
        return
    if reference.ndim <= 1 or (reference.flags.c_contiguous and actual.flags.c_contiguous):
        reference, actual = reference.reshape(-1), actual.reshape(-1)
    rows = CHUNK // (reference.size // len(reference))
    if rows == 0:
        for left, right in zip(reference, actual, strict=True):
            yield from _chunks(left, right)
        return
    for start in range(0, len(reference), rows):
        yield reference[start : start + rows].reshape(-1), actual[start : start + rows].reshape(-1)


def _integer_gap(left: Array, right: Array) -> Array:
    """Subtract in 32-bit halves: float64 cannot tell neighbours apart above 2 ** 53."""
    halves = []
    for side in (left, right):
        wide = side.astype(np.uint64 if side.dtype.kind == "u" else np.int64)
        shift, mask = wide.dtype.type(32), wide.dtype.type(0xFFFFFFFF)
        halves.append(((wide >> shift).astype(np.float64), (wide & mask).astype(np.float64)))
    (high, low), (other_high, other_low) = halves
    gap: Array = np.abs((high - other_high) * 2.0**32 + (low - other_low))
    return gap


def _count_nonfinite(expected: Array, found: Array, counts: Counter[str]) -> None:
    for name, values in (("reference", expected), ("actual", found)):
        counts[f"{name}_nan"] += int(np.isnan(values).sum())
        counts[f"{name}_inf"] += int((np.isinf(values) & ~np.isnan(values)).sum())
    same = (expected == found) | (np.isnan(expected) & np.isnan(found))
    counts["mismatches"] += int((~same).sum())


def _is_complex(reference: Array, actual: Array) -> bool:
    return "complex" in reference.dtype.name or "complex" in actual.dtype.name


def _real(values: Array) -> Array:
    return np.minimum(np.abs(values), sys.float_info.max) if values.dtype.kind == "c" else values


def _dot(left: Array, right: Array) -> float:
    # Not np.dot: BLAS would wake its threads, which spin and disturb a measurement on the same machine.
    return float(np.einsum("i,i", left, right))


def _finite(value: float) -> float:
    return max(-sys.float_info.max, min(float(value), sys.float_info.max))
