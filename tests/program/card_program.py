import sys
from pathlib import Path

import torch

from fusebench.program.configs import config_data, tune_config
from fusebench.program.watching import Program, capture, has_true_copy
from fusebench.worker.program.stopwatch import Stopwatch
from fusebench.worker.workloads import Request, build_workload
from tests.hollow import launched

SCRIPT = """
import torch, torch_npu
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU()).to("npu:1").eval()
with torch.no_grad(), torch.autocast("npu", torch.float16):
    for rows in (2, 3):
        model(torch.ones(rows, 8, device="npu:1"))
"""


def test_a_call_is_timed_on_the_card_without_a_wait_for_it(monkeypatch):
    x, stopwatch = torch.ones(8, 8, device="npu:0"), Stopwatch()
    torch.npu.synchronize()
    monkeypatch.setenv("HOLLOW_KERNEL_US", "200000")
    with launched() as names, stopwatch.timing(x.device):
        x @ x
    assert "synchronize" not in names
    assert stopwatch.total_s() > 0.19, "the card's queue says how long its kernel takes"


def test_a_program_on_an_npu_becomes_a_workload_on_that_npu(tmp_path):
    found = capture(Program([sys.executable, "-c", SCRIPT], 300), tmp_path / "capture")
    ((model, record),) = found.worth_tuning
    assert has_true_copy(Program([], 300), found.process, record)
    config = tune_config(config_data("x", found.process, record, from_file=True), [])
    assert (config.device, model.calls) == ("npu:1", 2)
    params = config.workload.definition.complete(config.workload.params)
    output = build_workload("objects", Request("npu:1", params, {}, None, Path(tmp_path))).probe()
    assert (str(output.device), output.dtype) == ("npu:1", torch.float16)
