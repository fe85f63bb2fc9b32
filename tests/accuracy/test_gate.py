import ml_dtypes
import numpy as np
import pytest

from fusebench.accuracy.gate import judge, lowest_precision
from fusebench.accuracy.outputs import difference, read_outputs
from fusebench.config.benchmark import Accuracy
from fusebench.worker.outputs import save

X = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)


@pytest.fixture
def gate(tmp_path_factory):
    def stored(output):
        folder = tmp_path_factory.mktemp("output")
        save(output, folder)
        return read_outputs(folder)

    def gate(reference, actual, again=None, **settings):
        first, second, third = map(stored, (reference, actual, reference if again is None else again))
        precision = lowest_precision(first.dtypes | second.dtypes)
        return judge(
            difference(first, second), precision, Accuracy(**settings), lambda: difference(first, third)
        )

    return gate


def noisy(size, seed):
    return (X + size * np.random.default_rng(seed).normal(size=X.shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("actual", "reason"),
    [
        (X[:8], "shape"),
        (X.reshape(-1), "shape"),
        (X * 1.001, "relative L2"),
        (np.where(X > 2, np.nan, X), "NaN or Inf"),
        (np.where(X > 2, np.inf, X), "NaN or Inf"),
        (None, "missing"),
        ([X], "missing"),
    ],
)
def test_a_changed_output_fails(gate, actual, reason):
    found = gate(X, actual)
    assert found.status == "failed"
    assert reason in found.reason


def test_the_tolerance_follows_the_lower_precision(gate):
    rounded = X.astype(ml_dtypes.bfloat16)
    assert gate(X, rounded).status == "passed"
    assert gate(X, rounded).precision == "bfloat16"
    assert gate(X, rounded.astype(np.float32)).status == "failed"


def test_a_small_wrong_output_is_not_hidden_by_a_large_right_one(gate):
    found = gate({"big": X * 1e9, "small": X}, {"big": X * 1e9, "small": -X})
    assert found.status == "failed"
    assert "output.small" in found.reason


def test_zeros_integers_and_text_must_match_exactly(gate):
    assert gate(0 * X, 0 * X).status == "passed"
    assert gate(0 * X, X).status == "failed"
    assert gate(np.arange(10**5), np.arange(10**5).clip(1)).status == "failed"
    assert gate(["yes", X], ["no", X]).status == "failed"


def test_the_tolerance_is_no_tighter_than_the_baselines_own_repeatability(gate):
    assert gate(noisy(0.01, 1), noisy(0.01, 2), again=noisy(0.01, 3)).status == "passed"
    assert gate(noisy(0.01, 1), noisy(0.2, 2), again=noisy(0.01, 3)).status == "failed"


def test_a_baseline_that_never_repeats_itself_passes_nothing(gate):
    assert gate(noisy(9, 1), noisy(9, 2), again=noisy(9, 3)).status == "not_checked"


def test_the_users_own_limits_apply(gate):
    assert gate(X, X * 1.001, max_relative_l2=0.01).status == "passed"
    assert "absolute" in gate(X, X * 1.001, max_relative_l2=0.01, max_abs_error=1e-4).reason
    assert "cosine" in gate(X, noisy(0.1, 1), max_relative_l2=1, min_cosine=0.9999).reason
