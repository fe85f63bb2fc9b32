import copy
import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.int8_weights.apply import quantised
from fusebench.worker.optimizations.static_cache import sums
from tests.conftest import require
from tests.worker.optimizations import writers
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


@pytest.mark.parametrize("rows", [0, 1, 8, 9, 40])
@pytest.mark.parametrize("width", [128, 130])
def test_with_weights_only_an_outlier_in_the_input_costs_no_accuracy(rows, width):
    torch.manual_seed(0)
    layer, x = nn.Linear(width, 128), torch.randn(rows, width)
    layer.weight.data[:, 0], x[:, 0] = 0, 50
    actual = quantised(layer, weights_only=True)(x)
    assert actual.shape == (rows, 128) and (not rows or error_of(actual, layer(x).detach()) < 1e-2)
    with pytest.raises(RuntimeError, match=f"takes {width} features"):
        quantised(layer, weights_only=True)(torch.randn(1, 64))


@writers.needs_recent
@pytest.mark.parametrize(
    ("others", "vectors"),
    [([], "AVX2"), *((["static_cache"], name) for name in ("DEFAULT", "AVX2", "AVX512"))],
)
@pytest.mark.parametrize(
    ("entry", "most"), [({"int8_weights": {"weights_only": True}}, 0.04), ("int4_weights", 0.35)]
)
def test_gpt2s_layers_and_the_output_layer_are_quantised(monkeypatch, entry, most, others, vectors):
    def logits(model):
        options = {"max_new_tokens": 4, "logits_processor": [writers.quoting(inputs)]}
        return torch.stack(writers.written(model, inputs, **options).logits)

    writers.without_inductor(monkeypatch)
    monkeypatch.setattr(sums, "VECTORS", vectors)
    model, inputs = writers.writer("gpt2", layers=1, width=128, vocabulary=128), writers.prompts(12)
    arm = arm_of(writers.writing(model, inputs), entry, *others)
    assert len(arm.optimizations[0].plan["targets"]) == 5
    assert 1e-3 < error_of(logits(exported(arm, copy.deepcopy(model))), logits(model)) < most


def test_a_share_of_int4_leaves_out_the_layer_that_suffers_most(monkeypatch):
    monkeypatch.setattr("fusebench.worker.optimizations.finding.layer_precision.time_saved_s", lambda *_: 1.0)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3)))
    # One large weight in each group takes up its whole range, and meets only zeros.
    model[0].weight.data[::32], model[1].weight.data[:, ::32] = 0, 5
    plan = (
        arm_of(inference(model, torch.randn(2, 128)), {"int4_weights": {"share": 0.7}}).optimizations[0].plan
    )
    assert sorted(plan["targets"]) == ["0", "2"] and "1 of 3 layers are not in int4" in plan["refused"][0]
    with pytest.raises(NotApplied, match="always has over 8 rows"):
        arm_of(inference(model, torch.randn(9, 128)), "int4_weights")
