import dataclasses
import json

import ml_dtypes
import numpy as np
import pytest

from fusebench.accuracy.metrics import compare_tensors


def noisy(shape, seed=0):
    random = np.random.default_rng(seed)
    reference = random.normal(3, 2, shape)
    return reference, reference + random.normal(0, 0.05, shape)


@pytest.mark.parametrize("shape", [(7,), (3, 5, 4), (3, 70_001)])
def test_figures_equal_their_textbook_formulas(shape):
    reference, actual = noisy(shape)
    gap, relative = np.abs(actual - reference), np.abs((actual - reference) / reference)
    weights = (np.maximum((x - x.min()) / np.ptp(x), 2.0**-23) for x in (reference, actual))
    wanted, got = (weight / weight.sum() for weight in weights)
    expected = {
        "cosine": (reference * actual).sum() / np.linalg.norm(reference) / np.linalg.norm(actual),
        "max_abs_error": gap.max(),
        "relative_l2": np.linalg.norm(gap) / np.linalg.norm(reference),
        "mean_abs_error": gap.mean(),
        "rmse": np.sqrt((gap**2).mean()),
        "max_relative_error": relative.max(),
        "mean_relative_error": relative.mean(),
        "accumulated_relative_error": relative.sum(),
        "kl_divergence": (got * np.log(got / wanted)).sum(),
        "reference_mean": reference.mean(),
        "reference_std": reference.std(),
        "actual_mean": actual.mean(),
        "actual_std": actual.std(),
    }
    metrics = compare_tensors(reference, actual)
    assert {name: getattr(metrics, name) for name in expected} == pytest.approx(expected, rel=1e-9)
    assert (metrics.compared, metrics.identical) == (reference.size, False)


def test_memory_order_does_not_matter():
    reference, actual = noisy((2, 300, 301))
    plain = dataclasses.asdict(compare_tensors(reference, actual))
    assert dataclasses.asdict(compare_tensors(np.asfortranarray(reference), actual)) == pytest.approx(plain)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_magnitudes_neither_overflow_nor_vanish(scale):
    reference, actual = noisy(100)
    plain, scaled = compare_tensors(reference, actual), compare_tensors(reference * scale, actual * scale)
    assert (scaled.cosine, scaled.relative_l2) == pytest.approx((plain.cosine, plain.relative_l2))
    assert scaled.rmse / scale == pytest.approx(plain.rmse)


def test_a_difference_beyond_float64_is_still_json():
    metrics = compare_tensors(np.array([1.7e308, 5e-324]), np.array([-1.7e308, 1e300]))
    assert metrics.max_abs_error > 1.7e308
    assert metrics.cosine == pytest.approx(-1)
    json.dumps(dataclasses.asdict(metrics), allow_nan=False)


def test_zeros_agree_only_with_zeros():
    zeros, ones = np.zeros(4), np.ones(4)
    same, from_zero, to_zero = (compare_tensors(*p) for p in [(zeros, zeros), (zeros, ones), (ones, zeros)])
    assert (same.cosine, same.relative_l2, same.identical) == (1, 0, True)
    assert (from_zero.cosine, from_zero.relative_l2, from_zero.max_relative_error) == (None, None, None)
    assert (from_zero.max_abs_error, from_zero.outliers) == (1, 4)
    assert (to_zero.cosine, to_zero.relative_l2) == (None, 1)


def test_a_scalar_has_no_cosine_to_hide_behind():
    metrics = compare_tensors(np.float32(2), np.float32(200))
    assert (metrics.cosine, metrics.relative_l2, metrics.max_abs_error) == (None, 99, 198)


def test_empty_tensors_are_identical_and_have_no_figures():
    metrics = compare_tensors(np.zeros((0, 3)), np.zeros((0, 3), np.int8))
    assert (metrics.identical, metrics.cosine, metrics.relative_l2) == (True, None, None)


def test_nan_and_inf_are_counted_and_left_out_of_the_figures():
    reference = np.array([1, 2, np.nan, np.inf, -np.inf, 3])
    actual = np.array([1, 2, np.nan, np.inf, np.inf, np.nan])
    m = compare_tensors(reference, actual)
    assert (m.reference_nan, m.reference_inf, m.actual_nan, m.actual_inf) == (1, 2, 2, 2)
    assert (m.compared, m.nonfinite_mismatches, m.identical, m.relative_l2) == (2, 2, False, 0)


@pytest.mark.parametrize(
    ("reference", "actual", "gap"),
    [
        (np.array([True, False]), np.array([True, True]), 1),
        (np.array([0, 255], np.uint8), np.array([255, 0], np.uint8), 255),
        (np.array([-128, 0], np.int8), np.array([127, 0], np.int8), 255),
        (np.array([2**62, -(2**62)]), np.array([2**62 + 1, -(2**62)]), 1),
        (np.array([2**63, 0], np.uint64), np.array([2**63 - 1, 0]), 1),
        (np.array([6e4, 1], np.float16), np.array([-6e4, 1], np.float16), 120_000),
        (np.array([1, 2], ml_dtypes.bfloat16), np.array([1, 2.5], np.float32), 0.5),
        (np.array([1, 2], ml_dtypes.float8_e4m3fn), np.array([1, 3], ml_dtypes.int4), 1),
        (np.array([1, 3j]), np.array([1, 4.0]), 5),
        (np.array([1, 2], ">f4"), np.array([1, 4], "<f4"), 2),
    ],
)
def test_every_kind_of_number_is_compared_exactly(reference, actual, gap):
    metrics = compare_tensors(reference, actual)
    assert (metrics.max_abs_error, metrics.identical) == (gap, False)


def test_a_complex_rotation_lowers_the_cosine():
    reference = np.array([1 + 2j, 3 - 1j], np.complex64)
    assert compare_tensors(reference, reference * 1j).cosine == pytest.approx(0)


def test_one_wild_value_is_an_outlier():
    reference, actual = noisy(10_000)
    actual[17] += 5
    assert compare_tensors(reference, actual).outliers == 1


def test_unequal_shapes_and_text_are_refused():
    with pytest.raises(ValueError, match="shapes differ"):
        compare_tensors(np.zeros(3), np.zeros((3, 1)))
    with pytest.raises(ValueError, match="does not hold numbers"):
        compare_tensors(np.array(["a"]), np.array(["a"]))
