import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import nn
from torch.nn.functional import silu

from fusebench.worker.labels import TARGET, labelled
from tests.worker.optimizations.layer_arms import calls, checked, drawn, operators, refusal
from tests.worker.optimizations.layer_models import WIDTH, images, normed_silu

NAME = "fused_group_norm_silu"


def test_both_norms_of_a_diffusion_block_are_found_and_each_runs_once():
    block = drawn(ResnetBlock2D(in_channels=WIDTH, temb_channels=4, groups=4))
    arm = checked(block, [images(), torch.randn(2, 4)], NAME)
    assert calls(arm) == [2]
    assert [operators(arm).count(name) for name in ("group_norm", "silu_")] == [2, 2]


def overwritten(self, x):
    y = self.n(x)
    silu(y, inplace=True)
    return y + 1


def used_twice(self, x):
    y = self.n(x)
    return silu(y) + y


def kept(self, x):
    self.last = self.n(x)
    return silu(self.last)


def test_silu_may_work_in_place():
    assert calls(checked(drawn(normed_silu(overwritten)), [images()], NAME)) == [1]


@pytest.mark.parametrize("wiring", [used_twice, kept, lambda self, x: silu(2 * self.n(x))])
def test_a_norm_whose_output_goes_elsewhere_is_left_alone(wiring):
    assert "does not go straight to SiLU" in refusal(drawn(normed_silu(wiring)), [images()], NAME)


@torch.no_grad()
def test_a_path_that_the_step_never_took_still_gets_the_norms_own_values():
    model, x = drawn(normed_silu()), images()
    arm, expected = checked(model, [x], NAME), used_twice(model, x)
    with arm.active():
        torch.testing.assert_close(used_twice(model, x), expected)


def test_a_step_with_gradients_is_told_why():
    assert "no backward pass" in refusal(drawn(normed_silu()), [images()], NAME, gradients=True)


def test_the_time_of_the_silu_that_it_takes_over_is_measured_with_the_norms():
    model = drawn(nn.Sequential(nn.GroupNorm(4, WIDTH), nn.SiLU(), nn.Tanh()))
    arm = checked(model, [images()], "fused_group_norm_silu")
    with arm.active(), labelled(arm, arm.options, modules=False), torch.profiler.profile() as profile:
        arm.step()
    assert [event.name for event in profile.events()].count(TARGET) == 2 and calls(arm) == [1]
