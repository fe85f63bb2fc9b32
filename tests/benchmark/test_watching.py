"""What only the timing shows, a variant's own criteria, and what is left on disk."""

import json

import pytest

from fusebench import runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.loading import load_config
from fusebench.errors import InputError
from tests.benchmark.plain import counted_rounds, run_plain

MODEL = """
import itertools, time
import numpy as np

def build(device, stream=False, late=None, scale=1.0, period=10**9, reuse=False):
    x, calls = np.random.default_rng(0).normal(size=(400, 50)), itertools.count(1)
    buffer = np.zeros_like(x) if reuse else None

    def step():
        call = next(calls)
        time.sleep(0.006)
        y = np.multiply(scale, np.sin(x * (1 + call % 3 * stream + call // period)), out=buffer)
        if late and call > 6:
            y[np.s_[:] if stream else 201] = float(late)
        return {"y": y, "label": "fine"}

    return step

def top1(reference, actual):
    return (reference.y.argmax(-1) == actual["y"].argmax(-1)).mean()

def broken(reference, actual):
    return reference.z
"""
# The least number of turns holds on a loaded machine too.
MEASURE = {"budget_s": 30, "max_processes": 3, "warmup_steps": 0, "min_turns": 16, "min_effect_pct": 50}


def config(folder, variants, measure=None, **params):
    (folder / "model.py").write_text(MODEL)
    data = {
        "device": "cpu",
        "workload": {"kind": "python", "factory": "model.py:build", "params": params},
        "variants": [{"name": name, **variant} for name, variant in variants.items()],
        "measure": measure or {"budget_s": 0.001},
        "accuracy": {"calls": 3},
    }
    (folder / "job.yaml").write_text(json.dumps(data))
    return load_config(folder / "job.yaml")


@pytest.fixture(autouse=True)
def short_rounds():
    with counted_rounds():
        yield


@pytest.mark.parametrize(("stream", "layout"), [(False, "auto"), (True, "auto"), (True, "in_turn")])
def test_a_fault_late_in_a_process_is_wrong_and_ends_the_timing(tmp_path, stream, layout):
    variants = {late: {"params": {"late": late}} for late in ("nan", "0.5")}
    _, found = run_plain(config(tmp_path, variants, MEASURE | {"layout": layout}, stream=stream))
    for one in found.values():
        assert (one["verdict"], one["measurement"]["processes"]) == ("wrong", 1), one["reason"]
        assert "during the timing its output.y" in one["reason"]


def test_a_late_nan_in_the_reference_fails_the_trial(tmp_path):
    _, found = run_plain(config(tmp_path, {"control": {}}, MEASURE, late="nan"))
    assert (found["control"]["verdict"], "baseline failed" in found["control"]["reason"]) == ("failed", True)


def test_an_output_that_changes_late_on_both_sides_is_no_fault(tmp_path):
    _, found = run_plain(config(tmp_path, {"control": {}}, MEASURE, period=12))
    assert found["control"]["accuracy"] == "passed", found["control"]["reason"]


def test_a_variant_has_criteria_of_its_own_and_its_outputs_go_once_it_is_checked(tmp_path):
    top1 = {"function": "model.py:top1", "min": 0.99}
    criteria = {
        "usual": (1.01, "check"),
        "loose": (1.01, {"max_relative_l2": 0.02}),
        "beside": (2, {"quality": top1}),
        "instead": (2, {"quality": top1, "closeness": False}),
        "poor": (-1, {"quality": top1, "closeness": False}),
    }
    variants = {
        name: {"params": {"scale": scale}, "accuracy": own} for name, (scale, own) in criteria.items()
    }
    job = config(tmp_path, variants)
    bench, found = open_bench(job, runs.start_run("benchmark", "own", job)), {}
    with working_files(bench):
        reference = inspect(bench, prepare(bench, UNCHANGED))
        for variant in job.variants:
            seen = inspect(bench, prepare(bench, variant, reference.side), reference)
            found[variant.name] = check_accuracy(bench, reference, seen)
            assert [folder.name for folder in (bench.work / "outputs").iterdir()] == ["baseline"]
    assert [name for name, one in found.items() if one.status == "passed"] == ["loose", "instead"]
    assert found["poor"].detail.reason == "top1() gives 0 in call 1, and must be at least 0.99."
    assert (bench.run_dir / "outputs/usual/call/0.npy").is_file()


def test_a_quality_function_that_raises_fails_its_variant(tmp_path):
    own = {"accuracy": {"quality": {"function": "model.py:broken", "max": 1}}}
    found = run_plain(config(tmp_path, {"one": own}))[1]["one"]
    assert (found["verdict"], "broken() failed" in found["reason"], "no 'z'" in found["reason"]) == (
        "failed",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("accuracy", "words"),
    [
        ("skipp", "accuracy: 'skipp' is not valid"),
        ({"max_relative": 1}, "accuracy.max_relative: unknown key. Did you mean 'max_relative_l2'"),
        ({"closeness": False}, "nothing would be checked"),
        ({"quality": {"function": "model.py:top1"}}, "needs a limit"),
        ({"quality": {"function": "model.py:top2", "min": 1}}, "has no function 'top2'"),
    ],
)
def test_bad_criteria_are_refused(tmp_path, accuracy, words):
    with pytest.raises(InputError, match=words):
        config(tmp_path, {"one": {"accuracy": accuracy}})


@pytest.mark.parametrize(
    ("stream", "reference_reuses", "accuracy", "words"),
    [
        (True, False, "failed", "overwrites output.y"),
        (False, False, "not_checked", "output.y is the same buffer"),
        (True, True, "passed", "matches"),
    ],
)
def test_a_reused_buffer_passes_only_if_the_reference_reuses_it(
    tmp_path, stream, reference_reuses, accuracy, words
):
    job = config(tmp_path, {"buffer": {"params": {"reuse": True}}}, stream=stream, reuse=reference_reuses)
    found = run_plain(job)[1]["buffer"]
    assert (found["accuracy"], words in found["accuracy_detail"]["reason"]) == (accuracy, True)
