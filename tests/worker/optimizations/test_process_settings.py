import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fusebench.benchmark.sides import prepare
from fusebench.config.loading import config_from_data
from fusebench.config.variant import Variant
from fusebench.devices.discovery import resolve_device
from fusebench.measure.worker import SideFault
from fusebench.worker.errors import NotApplied
from tests.worker.optimizations.whole_model import arm_of, calls, exported, inference


@pytest.fixture
def workload(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2, 3})
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield inference(nn.Linear(2, 2), torch.ones(2))
    torch.set_num_threads(before)


def test_threads_are_set_by_the_variant_and_by_its_export(workload):
    arm = arm_of(workload, {"threads": 2})
    assert torch.get_num_threads() == 2 and calls(arm) == [None]
    torch.set_num_threads(1)
    with pytest.raises(NotApplied, match="sets the number of threads itself"):
        arm.prove()
    assert exported(arm, workload.module) is workload.module and torch.get_num_threads() == 2


@pytest.mark.parametrize(("count", "reason"), [(1, "already"), (5, "this run has 4")])
def test_a_count_that_cannot_help_is_refused(workload, count, reason):
    with pytest.raises(NotApplied, match=reason):
        arm_of(workload, {"threads": count})


def test_a_settings_variable_goes_to_its_side_alone_unless_the_baseline_has_it(tmp_path, monkeypatch):
    monkeypatch.delenv("TASK_QUEUE_ENABLE", raising=False)
    variant = Variant(name="queued", optimizations=["task_queue"])
    config = config_from_data({"name": "t", "workload": {}, "variants": [{"name": "control"}]})
    device = resolve_device("cpu", config.device_options)
    bench = SimpleNamespace(config=config, work=tmp_path, run_dir=tmp_path, device=device)
    baseline = prepare(bench, config.variants[0])
    assert "TASK_QUEUE_ENABLE" not in baseline.env
    assert prepare(bench, variant, baseline).env["TASK_QUEUE_ENABLE"] == "2"
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(SideFault, match="the baseline has TASK_QUEUE_ENABLE=2 already"):
        prepare(bench, variant, baseline)
