"""Every row of the shared verdict cases. Each file's variants share one baseline."""

import pytest

from fusebench.config.loading import load_config
from tests.benchmark.plain import run_plain

pytestmark = pytest.mark.slow

# The counts are fixed, so that a loaded machine compares as many calls as an idle one.
QUICK = ["measure.budget_s=0.001", "profile.enabled=false", "accuracy.find_module=false"]
FURTHER = """
import threading, time
import numpy as np

def fixed(device, bug="none"):
    rng = np.random.default_rng(0)
    weight, inputs = rng.normal(size=(64, 64)), rng.normal(size=(3, 32, 64))
    cache, buffer = [], np.zeros((32, 64))

    def model(x):
        time.sleep(0.02)
        return np.tanh(x @ weight)

    def refresh(x):
        buffer[:] = model(x)

    def step(x=inputs[0]):
        if bug == "cache_nothing":
            cache.append(cache[0] if cache else model(x))
            return cache[0]
        if bug == "thread_buf":
            cache.append(threading.Thread(target=refresh, args=[x]))
            cache[-1].start()
            if len(cache) == 1:
                cache[0].join()
            return buffer
        return model(x)

    step.further_inputs = list(inputs[1:])
    return step
"""


@pytest.fixture
def run(cases, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(name, calls, *overrides):
        config = load_config(cases / "verdicts" / name, [*QUICK, f"accuracy.calls={calls}", *overrides])
        return run_plain(config, time_wrong=False)[1]

    return run


def assert_wrong(found, *words):
    assert (found["verdict"], found["accuracy"]) == ("wrong", "failed"), found["reason"]
    assert all(word in found["reason"] for word in words), found["reason"]


def test_a_stream_of_requests_is_checked_call_by_call(run):
    found = run("stream.yaml", 6)
    assert_wrong(found["nan_later"], "call 2", "NaN")
    assert_wrong(found["cache_shape"], "call 2")
    assert_wrong(found["one_shape"], "call 5", "shape (512, 256)")


def test_a_step_that_stops_working_is_not_passed_on_its_one_input(run):
    found = run("fixed.yaml", 4)
    assert_wrong(found["after_3"], "call 4", "all zeros")
    for name in ("cache_nothing", "thread_buf"):
        assert found[name]["accuracy"] == "not_checked"
        assert any("next to no work" in warning for warning in found[name]["warnings"])
    assert any("after the step returns" in warning for warning in found["thread_buf"]["warnings"])


def test_with_further_inputs_it_is_wrong(run, tmp_path):
    (tmp_path / "further.py").write_text(FURTHER)
    variants = (
        "[{name: cache_nothing, params: {bug: cache_nothing}}, {name: thread_buf, params: {bug: thread_buf}}]"
    )
    found = run("fixed.yaml", 3, f"workload.factory={tmp_path}/further.py:fixed", f"variants={variants}")
    assert_wrong(found["cache_nothing"], "further input 1")
    assert_wrong(found["thread_buf"], "further input 1")


def test_skipped_model_calls_of_a_sampler_are_wrong(run):
    assert_wrong(run("diffusion.yaml", 3)["cache10"], "call 2")


def test_one_damaged_row_under_bf16_is_named(run):
    assert_wrong(run("sliver.yaml", 2)["last_row"], "row 2047")


def test_a_wrong_tensor_is_found_inside_any_object(run):
    found = run("allmembers.yaml", 1)
    assert_wrong(found["object"], "output.object.aux")
    assert_wrong(found["modeloutput"], "output.mo.aux")


@pytest.mark.long
def test_a_step_that_trains_only_its_head_is_wrong_and_sound_changes_pass(run):
    found = run("train.yaml", 4)
    assert_wrong(found["detach-bug"], "the gradient of ")
    for name in ("fused-adam", "ckpt"):
        assert found[name]["accuracy"] == "passed", found[name]["reason"]
        assert "gradients and updates" in found[name]["accuracy_detail"]["reason"]


@pytest.mark.long
def test_autocast_and_the_compiler_pass_on_a_step_that_returns_its_weights(run):
    found = run("grads.yaml", 4)
    assert [(one["accuracy"], one["verdict"] == "wrong") for one in found.values()] == [("passed", False)] * 2


@pytest.mark.parametrize(
    ("kind", "verdict", "accuracy"),
    [
        ("opaque", "wrong", "failed"),
        ("late", "wrong", "failed"),
        ("late_both", "failed", "not_checked"),
        ("uint8", "inconclusive", "not_checked"),
        ("empty_text", "inconclusive", "not_checked"),
    ],
)
def test_nan_and_nothing_never_pass(run, kind, verdict, accuracy):
    found = run("empty.yaml", 3, f"workload.params.kind={kind}")["bad"]
    assert (found["verdict"], found["accuracy"]) == (verdict, accuracy), found["reason"]
