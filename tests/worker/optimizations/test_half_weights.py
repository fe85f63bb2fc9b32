import copy
import inspect

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.precision import of_parameters
from tests.worker.optimizations.whole_model import (
    arm_of,
    calls,
    error_of,
    exported,
    inference,
    sana,
    stepped,
    training,
)


class Timed(nn.Module):
    def __init__(self, between_layers=False):
        super().__init__()
        self.embed, self.mix = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("frequencies", torch.linspace(0.3, 1, 8))
        self.between_layers = between_layers

    def forward(self, timestep):
        table = torch.sin(timestep * self.frequencies)
        hidden = self.mix(self.embed(table))
        return hidden @ table.T @ hidden if self.between_layers else hidden


@pytest.mark.parametrize(("dtype", "name", "limit"), [("bf16", "bfloat16", 2e-2), ("fp16", "float16", 3e-3)])
@pytest.mark.parametrize("between_layers", [False, True])
def test_timesteps_and_tables_stay_precise_and_the_output_is_fp32(dtype, name, limit, between_layers):
    torch.manual_seed(0)
    model, timestep = Timed(between_layers), torch.tensor([[937.3], [501.1]])
    workload, fresh = inference(model, timestep), copy.deepcopy(model)
    expected = workload.probe()
    arm = arm_of(workload, {"half_weights": dtype})
    actual = stepped(arm)
    assert actual.dtype == torch.float32 and 0 < error_of(actual, expected) < limit
    assert (of_parameters(model), arm.optimizations[0].precision) == ({"float32"}, name) and calls(arm) == [
        4 if between_layers else 2
    ]
    assert arm.optimizations[0].steps[0]["plan"]["entrances"] == ["embed"]
    assert inference(exported(arm, fresh), timestep).probe().equal(actual)
    assert list(inspect.signature(fresh.forward).parameters) == ["timestep"]


def test_a_batch_norm_keeps_statistics_that_fp16_cannot_hold():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    model[1].running_var.fill_(1e5)
    workload = inference(model, 300 * torch.randn(1, 3, 5, 5))
    expected = workload.probe()
    assert error_of(stepped(arm_of(workload, {"half_weights": "fp16"})), expected) < 3e-3


def test_sana_video_runs_in_bf16_and_channels_last(tmp_path):
    workload = sana(tmp_path)
    expected = workload.probe()
    arm = arm_of(workload, "channels_last", "half_weights")
    assert all(calls(arm))
    with arm.active():
        assert 1e-3 < error_of(workload.probe(), expected) < 3e-2


def test_training_and_a_16_bit_model_are_refused_and_left_as_they_were():
    model = nn.Linear(4, 4)
    weight = model.weight.detach().clone()
    with pytest.raises(NotApplied, match="records gradients"):
        arm_of(training(model, torch.ones(4)), "half_weights")
    assert model.weight.equal(weight) and "forward" not in vars(model)
    with pytest.raises(NotApplied, match="not in fp32"):
        arm_of(inference(model.half(), torch.ones(4).half()), "half_weights")
