import pytest

from fusebench import jobs
from fusebench.config.loading import config_from_data
from tests.benchmark.plain import counted_rounds, run_plain

# The worker's clock is the step's own, so that every time is known.
STEP = """
import time
import numpy as np

def build(device, fixed=0.0, each=0.01, wrong_on=None, after=0, sizes=(1, 1, 10, 100)):
    now, calls = [0.0], [0]
    time.perf_counter = lambda: now[0]

    def step(x):
        now[0] += fixed + each * len(x)
        calls[0] += 1
        return 3 * x if len(x) == wrong_on and calls[0] > after else 2 * x

    step.timed_inputs = [np.arange(1.0, size + 1) + at for at, size in enumerate(sizes)]
    step.further_inputs = [np.arange(5.0)]
    step.items_per_step = 2
    return step
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "step.py").write_text(STEP)

    def run(turns=4, **params):
        data = {"name": "traffic", "workload": {"kind": "python", "factory": f"{tmp_path}/step.py:build"}}
        data |= {"variants": [{"name": "v", "params": params}], "accuracy": {"calls": 2}}
        data |= {"measure": {"max_processes": 3, "budget_s": 600, "min_turns": turns}}
        with counted_rounds():
            run_dir, comparisons = run_plain(config_from_data(data | {"profile": {"enabled": False}}))
        return run_dir, comparisons["v"]

    return run


def test_the_verdict_is_for_the_total_and_the_shape_that_loses_is_named(run):
    run_dir, found = run(fixed=0.02, each=0.005)
    assert (found["verdict"], found["accuracy"]) == ("faster", "passed")
    assert (found["baseline_latency_s"], found["variant_latency_s"]) == pytest.approx((1.12, 0.64))
    assert found["metrics"]["items_per_s"]["baseline"] == pytest.approx(8 / 1.12)
    assert [(shape["shape"], shape["inputs"], shape["verdict"]) for shape in found["shapes"]] == [
        ("(1)", 2, "slower"),
        ("(10)", 1, "faster"),
        ("(100)", 1, "faster"),
    ]
    assert [shape["improvement_pct"] for shape in found["shapes"]] == pytest.approx([-150, 30, 48])
    assert "slower on 1 of 3 shapes: (1) takes 150.0% more time" in found["reason"]
    assert "on 4 timed inputs and on 1 further input" in found["accuracy_detail"]["reason"]
    jobs.write_reports(run_dir)
    assert "Gain by shape" in (run_dir / "report.html").read_text()


@pytest.mark.parametrize(
    ("params", "verdict", "words"),
    [
        ({"wrong_on": 10}, "wrong", "In timed_inputs[2], output is wrong"),
        ({"wrong_on": 5}, "wrong", "In further input 1,"),
        ({"wrong_on": 10, "after": 25, "turns": 16}, "wrong", "timing its output of timed_inputs[2]"),
        ({"sizes": [1, 1]}, "failed", "2 timed inputs and its reference has 4"),
        ({"sizes": []}, "failed", "1 to 256 timed inputs, and has 0"),
    ],
)
def test_every_timed_input_is_checked(run, params, verdict, words):
    _, found = run(**params)
    assert found["verdict"] == verdict and words in found["reason"]
