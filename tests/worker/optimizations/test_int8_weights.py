import copy
import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from tests.conftest import require
from tests.worker.optimizations.whole_model import arm_of, calls, error_of, exported, inference, stepped


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation, self.plain, self.outliers = (nn.Linear(128, 128) for _ in range(3))
        self.outliers.weight.data[:, 0] = 0
        self.head = nn.Linear(128, 4)

    def forward(self, x):
        hidden = self.plain(x) + self.modulation(x[:, :1])
        hidden[..., 0] = 1e3
        return self.head(self.outliers(hidden))


@pytest.mark.parametrize(
    ("options", "changed", "reasons"),
    [
        ({}, {"plain"}, ["at most 16 rows", "by over 5%", "too small"]),
        ({"weights_only": True}, {"plain", "modulation", "outliers"}, ["too small"]),
    ],
)
def test_layers_that_would_suffer_or_not_gain_are_left_alone(options, changed, reasons):
    require(find_spec("torchao"), "torchao is not installed")
    torch.manual_seed(0)
    model, x = Layers(), torch.randn(2, 20, 128)
    workload, fresh = inference(model, x), copy.deepcopy(model)
    expected = workload.probe()
    arm = arm_of(workload, {"int8_weights": options})
    actual = stepped(arm)
    assert calls(arm) == [len(changed)] and 1e-3 < error_of(actual, expected) < 3e-2
    assert set(arm.optimizations[0].plan["targets"]) == changed
    assert all(
        reason in one for reason, one in zip(reasons, arm.optimizations[0].plan["refused"], strict=True)
    )
    assert inference(exported(arm, fresh), x).probe().equal(actual)


def test_without_torchao_the_reason_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(NotApplied, match="pip install torchao"):
        arm_of(inference(Layers(), torch.randn(2, 20, 128)), "int8_weights")
