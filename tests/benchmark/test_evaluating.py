"""`accuracy.evaluate`, and a check without timing, through real workers."""

import json
from dataclasses import replace

import pytest

from fusebench import jobs, runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.loading import load_config
from tests.benchmark.plain import run_plain

MODEL = """
import torch

def build(device, shift=0.0):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    model.weight.fill_(1), model.bias.fill_(shift)
    return (lambda: model(torch.ones(4, 1))), model

def right(model, log):
    with open(log, "a") as file:
        print(float(model.bias), file=file)
    x = torch.arange(-19.5, 20)[:, None]
    return ((model(x) > 0) == (x > 0))[:, 0]
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    evaluate = {"function": "model.py:right", "params": {"log": str(tmp_path / "log")}, "max_drop": 0.01}
    data = {
        "device": "cpu",
        "workload": {"kind": "python", "factory": "model.py:build"},
        "variants": [
            {"name": name, "params": {"shift": shift}} for name, shift in (("near", 0.25), ("far", 4))
        ],
        "accuracy": {"calls": 1, "closeness": False, "evaluate": evaluate, "only": True},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(data))
    return load_config(tmp_path / "job.yaml")


@pytest.mark.slow
def test_each_side_is_scored_once_and_nothing_is_timed(job, tmp_path):
    run_dir, found = run_plain(job)
    assert (tmp_path / "log").read_text().split() == ["0.0", "0.25", "4.0"]
    near, far = jobs.outcome_of(run_dir).summary["comparisons"]
    assert (near["verdict"], near["accuracy"], far["verdict"]) == ("not_timed", "passed", "wrong")
    assert "40 examples cannot resolve" in near["warnings"][0] and not found["near"].get("measurement")
    figures = [far["evaluation"][key] for key in ("baseline", "variant", "drop", "examples")]
    assert figures == pytest.approx([1, 0.9, 0.1, 40])
    assert far["evaluation"]["ci_low"] < 0.1 < far["evaluation"]["ci_high"]
    jobs.write_reports(run_dir)
    assert "Your examples" in (run_dir / runs.HTML).read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_search_sees_half_of_the_examples(job):
    bench = open_bench(job, runs.start_run("benchmark", "half", job))
    with working_files(bench):
        reference = inspect(bench, prepare(bench, UNCHANGED))
        seen = replace(reference, side=replace(reference.side, holds_out=True))
        assert check_accuracy(bench, reference, seen).evaluation.examples == 20
