"""The shared cases in which a wrong output used to pass."""

import json

import pytest

from fusebench import jobs
from fusebench.config.loading import load_config
from tests.benchmark.plain import counted_rounds, run_plain

QUICK = ["measure.budget_s=0.001", "accuracy.find_module=false", "accuracy.calls=2"]
MODEL = """
import numpy as np

def build(device, draws=0, further=True):
    def step(x=1.0):
        return x * np.arange(4.0) + (np.random.rand(draws)[-4:] if draws else 0)

    step.further_inputs = [2.0] * further
    return step
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("long-positions-pass/fusebench.yaml", []),
        ("bf16-mistakes/bf16.yaml", ["variants=[{name: theta, params: {change: rope_theta}}]"]),
    ],
)
def test_a_mistake_under_bf16_is_wrong(cases, monkeypatch, case, overrides):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (found,) = run_plain(load_config(cases / "gate" / case, [*QUICK, *overrides]), time_wrong=False)[
        1
    ].values()
    assert found["verdict"] == "wrong", found["reason"]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [({"draws": 4}, {"draws": 5}, "random numbers"), ({}, {"further": False}, "further_inputs")],
)
def test_what_could_not_be_checked_passes_no_limit_on_the_slowdown(tmp_path, before, after, words):
    (tmp_path / "model.py").write_text(MODEL)
    data = {
        "device": "cpu",
        "workload": {"kind": "python", "factory": "model.py:build", "params": before},
        "variants": [{"name": "change", "params": after}],
        "measure": {"budget_s": 30, "max_processes": 3, "max_slowdown_pct": 1000},
        "accuracy": {"calls": 2},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(data))
    with counted_rounds():
        run_dir, found = run_plain(load_config(tmp_path / "job.yaml"))
    assert (found["change"]["accuracy"], words in found["change"]["reason"]) == ("not_checked", True)
    assert jobs.outcome_of(run_dir).summary["max_slowdown"]["passed"] is False
