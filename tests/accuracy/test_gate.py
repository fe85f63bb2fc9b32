import collections
import dataclasses
import functools
import resource
import threading
import types

import ml_dtypes
import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

from fusebench.kinds.command.output import read_output
from tests.accuracy.judging import judge_outputs

X = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)


@pytest.fixture
def calls(tmp_path_factory):
    return lambda *sides, **settings: judge_outputs(tmp_path_factory.mktemp("calls"), *sides, **settings)


@pytest.fixture
def gate(calls):
    def gate(reference, actual, again=None, **settings):
        return calls([reference], [actual], None if again is None else [again], **settings)

    return gate


def noisy(size, seed):
    return (X + size * np.random.default_rng(seed).normal(size=X.shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("actual", "reason"),
    [
        (X[:8], "shape"),
        (X.reshape(-1), "shape"),
        (X * 1.001, "relative L2"),
        (np.where(X > 2, np.nan, X), "NaN and 0 Inf"),
        (np.where(X > 2, np.inf, X), ": 0 NaN and"),
        (None, "missing"),
        ([X], "output"),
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
    assert gate([X, 0 * X], [X, 0 * X]).status == "passed"
    assert gate(0 * X, X).status == "failed"
    assert gate(np.arange(10**5), np.arange(10**5).clip(1)).status == "failed"
    assert gate(["yes", X], ["no", X]).status == "failed"


def test_the_tolerance_is_no_tighter_than_the_baselines_own_repeatability(gate):
    assert gate(noisy(0.01, 1), noisy(0.01, 2), again=noisy(0.01, 3)).status == "passed"
    assert gate(noisy(0.01, 1), noisy(0.2, 2), again=noisy(0.01, 3)).status == "failed"


def test_a_baseline_that_never_repeats_itself_passes_nothing(gate):
    assert gate(noisy(9, 1), noisy(9, 2), again=noisy(9, 3)).status == "not_checked"


def test_integers_can_be_compared_as_numbers(gate):
    assert gate(np.uint8([200, 100]), np.uint8([201, 100]), max_relative_l2=0.01).status == "passed"


def test_the_users_own_limits_apply(gate):
    assert gate(X, X * 1.001, max_relative_l2=0.01).status == "passed"
    assert "absolute" in gate(X, X * 1.001, max_relative_l2=0.01, max_abs_error=1e-4).reason
    assert "cosine" in gate(X, noisy(0.1, 1), max_relative_l2=1, min_cosine=0.9999).reason


@pytest.mark.parametrize("noise", [(1.0, 1.02, 1.05), (1.0, 5.0, 9.0), ("10:01", "10:02", "10:03")])
def test_an_output_that_never_repeats_excuses_no_other(gate, noise):
    first, second, third = ({"elapsed": one, "y": X} for one in noise)
    assert gate(first, second, again=third).status != "failed"
    found = gate(first, second | {"y": X * 1.01}, again=third)
    assert found.status == "failed"
    assert "output.y" in found.reason


def test_more_outputs_than_files_can_be_open(gate):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    gradients = [X[0]] * 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 80, limits[1]))
    try:
        assert gate(gradients, gradients).status == "passed"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: pd.DataFrame({"label": ["a", str(n)], "score": [0.5, 1.5]}),
        lambda n: [X, np.array(["a", str(n)])],
        lambda n: 7**500 + n,
    ],
    ids=["table", "array of text", "huge integer"],
)
def test_tables_text_arrays_and_huge_integers_are_compared(gate, make):
    assert gate(make(1), make(1)).status == "passed"
    assert gate(make(1), make(2)).status == "failed"


class Plain:
    def __init__(self, value):
        self.value, self.lock, self.itself = value, threading.Lock(), self


class Slots:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value


def behind_a_property(value, kind=property):
    return type("Hidden", (), {"value": kind(lambda _: value), "broken": property(lambda _: 1 / 0)})()


class Endless:
    def __init__(self, value):
        self.value = value

    next = property(lambda self: Endless(self.value))


HOLDERS = {
    "plain": Plain,
    "slots": Slots,
    "property": behind_a_property,
    "cached property": lambda value: behind_a_property(value, functools.cached_property),
    "endless": Endless,
    "dataclass": dataclasses.make_dataclass("Out", ["value"], slots=True),
    "namedtuple": collections.namedtuple("Out", "value"),
    "namespace": lambda value: types.SimpleNamespace(value=collections.deque([value])),
    "image": lambda value: {"value": Image.fromarray(np.uint8(128 + 30 * np.nan_to_num(value)))},
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_whatever_holds_a_tensor_is_looked_into(gate, hold):
    assert gate(hold(X), hold(X + 1e-7)).status == "passed"
    for spoilt in (X[::-1], X * np.nan):
        found = gate(hold(X), hold(spoilt))
        assert (found.status, "value" in found.output) == ("failed", True)


def test_what_cannot_be_compared_is_named_and_can_be_ignored(gate):
    found = gate(Plain(X), Plain(X))
    assert (found.not_compared, "Not compared: output.lock is a lock" in found.reason) == (
        ["output.lock"],
        True,
    )
    assert gate([X, {"t": X}], [X, {"t": -X}], ignore="output[1]").status == "passed"


@pytest.mark.parametrize(
    "nothing",
    [
        None,
        "",
        " ",
        b"",
        {},
        [],
        X[:0],
        0 * X,
        np.full((8, 8), 127, np.uint8),
        "loss nan",
        [X, "loss: -inf"],
        {"frames": threading.Lock(), "batch": 1},
        {"frame": 0 * X, "seconds": 0.5},
    ],
    ids=lambda value: repr(value)[:20].partition("<")[0],
)
def test_nothing_to_compare_is_not_checked(gate, nothing):
    assert gate(nothing, nothing).status == "not_checked"


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        *(("a.bin", np.full(9, np.nan).astype(one).tobytes(), "not_checked") for one in ("f2", "f4", "f8")),
        ("a.bin", np.where(X > 1, -np.nan, X).tobytes(), "not_checked"),
        ("a.bin", X.tobytes(), "passed"),
        ("a.json", b'{"logits": [null, null], "step": 3}', "not_checked"),
        ("a.json", b'{"loss": "NaN", "step": 3}', "not_checked"),
        ("a.json", b'{"error": null, "logits": [0.5, 1.5]}', "passed"),
        ("a.txt", b"step 3, loss nan\n", "not_checked"),
        ("a.txt", b"\n", "not_checked"),
        ("a.txt", b"banana information, loss 0.25\n", "passed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_commands_file_of_nan_is_no_match(gate, tmp_path, name, content, status):
    (tmp_path / name).write_bytes(content)
    assert gate(read_output(tmp_path / name, None), read_output(tmp_path / name, None)).status == status


@pytest.mark.parametrize(
    ("place", "words"),
    [(np.s_[1, 700], "row [1, 700]"), (np.s_[..., 5], "index 5 of the last axis"), (np.s_[:, 9], "9")],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_damaged_token_or_channel_is_named(gate, place, words, masked):
    reference = np.random.default_rng(0).normal(size=(2, 800, 256)).astype(np.float32)
    actual = reference.astype(ml_dtypes.bfloat16)
    actual[place] *= 0.6
    if masked:
        reference[..., -1] = actual[..., -1] = -(2.0**30)
    found = gate(reference, actual)
    assert (found.status, words in found.reason) == ("failed", True), found.reason


def test_a_mask_of_minus_inf_matches_and_nan_never_does(gate):
    assert gate(np.where(X > 1, -np.inf, X), np.where(X > 1, -np.inf, X)).status == "passed"
    assert gate(np.where(X > 1, np.nan, X), np.where(X > 1, np.nan, X)).status == "not_checked"


def test_the_time_that_a_step_reports_is_not_its_result(calls):
    reference, actual, again = (
        [{"y": X, "s": one} for one in s] for s in ([1.0, 1.1], [0.5, 0.5], [1.0, 1.2])
    )
    found = calls(reference, actual, again)
    assert (found.status, found.not_compared) == ("passed", ["output.s"])


def test_an_error_that_creeps_up_is_not_wrong_where_rounding_cannot_be_tried(calls):
    reference = [X + step for step in range(8)]
    assert (
        calls(reference, [one * (1 + 1e-6 * 4**at) for at, one in enumerate(reference)]).status
        == "not_checked"
    )
    assert (
        calls(reference, [one * (1 + 1e-6 + (at > 5)) for at, one in enumerate(reference)]).call == "call 7"
    )
