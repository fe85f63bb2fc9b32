from importlib.util import find_spec

import pytest

from fusebench import jobs, runs
from fusebench.config.loading import config_from_data
from tests.tune.plain import tune_plain

MODEL = """
import time, torch
from torch import nn

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 2)

    def forward(self, x):
        # Exporting leaves this out, so a runtime wins on any machine.
        time.sleep(0.01)
        return self.last(self.second(self.first(x).relu()).relu())

def build(device):
    model, x = Classifier().eval(), torch.randn(64, 256)
    return torch.no_grad()(lambda: model(x)), model

@torch.no_grad()
def margins(model):
    return model(torch.randn(100, 256))[:, 0] + 1
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("openvino"), reason="the runtimes are not installed")
@pytest.mark.long
def test_a_search_judges_int8_on_half_of_the_users_examples_and_confirms_on_all(tmp_path):
    (file := tmp_path / "model.py").write_text(MODEL)
    data = {
        "flow": "tune",
        "name": "t",
        "device": "cpu",
        "workload": {"kind": "python", "factory": f"{file}:build"},
        "variants": [{"name": "int8", "optimizations": [{"openvino": {"int8": True}}]}],
        "accuracy": {"evaluate": {"function": f"{file}:margins", "max_drop": 0.01}},
        "measure": {"budget_s": 1, "max_processes": 3},
        "tune": {"allow": "lossy", "only": [], "budget_s": 200},
    }
    run_dir, result = tune_plain(config_from_data(data), tmp_path)
    assert (result.trials[0].evaluation.examples, result.best.evaluation.examples) == (50, 100)
    assert 0 < abs(result.best.evaluation.drop) < 0.01
    assert "openvino::FullyConnected int8" in [operator.op_type for operator in result.best.operators]
    jobs.write_reports(run_dir)
    assert "Speed against quality" in (run_dir / runs.HTML).read_text(encoding="utf-8")
