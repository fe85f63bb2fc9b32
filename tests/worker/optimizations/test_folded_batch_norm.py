import pytest
import torch
from torch import nn

from tests.worker.optimizations.layer_arms import calls, checked, drawn, operators, refusal
from tests.worker.optimizations.layer_models import WIDTH, Wired, images, linear

NAME = "folded_batch_norm"


def pair(wiring=lambda self, x: self.n(self.c(x)), norm=None):
    return drawn(Wired(wiring, c=nn.Conv2d(WIDTH, WIDTH, 1), n=norm or nn.BatchNorm2d(WIDTH)))


def per_channel(then=lambda y: y):
    vectors = {name: nn.Parameter(torch.ones(WIDTH)) for name in "pq"}
    return Wired(lambda self, x: then(x * self.p[:, None, None] + self.q[:, None, None]), **vectors)


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Conv2d(WIDTH, 8, 3, groups=2, bias=False), nn.BatchNorm2d(8, eps=0.1), (2, WIDTH, 4, 5)),
        (nn.ConvTranspose2d(WIDTH, 8, 2, groups=2), nn.BatchNorm2d(8), (2, WIDTH, 4, 5)),
        (nn.Conv1d(WIDTH, 8, 3), nn.BatchNorm1d(8, affine=False), (2, WIDTH, 5)),
        (linear(), nn.BatchNorm1d(WIDTH), (3, WIDTH)),
    ],
)
def test_the_norm_no_longer_runs(layer, norm, shape):
    arm = checked(drawn(nn.Sequential(layer, norm, nn.ReLU(inplace=True))), [torch.randn(shape)], NAME)
    assert calls(arm) == [1]
    assert "batch_norm" not in operators(arm)


def test_any_layer_that_scales_and_shifts_each_channel_is_folded():
    assert "mul" not in operators(checked(pair(norm=per_channel()), [images()], NAME))


def test_one_that_also_clips_is_not():
    model = pair(norm=per_channel(lambda y: y.clamp(max=100)))
    assert "no batch norm" in refusal(model, [images()], NAME)


def with_shortcut(self, x):
    y = self.c(x)
    return self.n(y) + y


@pytest.mark.parametrize(
    ("wiring", "why"),
    [
        (with_shortcut, "also used elsewhere"),
        (lambda self, x: self.n(self.c(x).relu_()), "does not come straight from"),
        (lambda self, x: self.n(self.c(x)) + self.c(x), "also serves elsewhere"),
        (lambda self, x: self.n(self.c(x)) + self.c.bias.sum(), "uses or changes its weights"),
    ],
)
def test_a_fold_that_would_change_another_path_is_not_made(wiring, why):
    assert why in refusal(pair(wiring), [images()], NAME)


def test_a_norm_over_another_axis_than_a_linear_layers_outputs_is_left_alone():
    model = drawn(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH)))
    assert "another axis" in refusal(model, [torch.randn(2, WIDTH, WIDTH)], NAME)


def test_training_mode_is_refused():
    assert "statistics of each batch" in refusal(pair().train(), [images()], NAME)


def test_a_layer_that_shares_the_weight_keeps_its_values():
    model = pair(lambda self, x: self.n(self.c(x)))
    model.twin = nn.Conv2d(WIDTH, WIDTH, 1)
    model.twin.weight = model.c.weight
    before = model.c.weight.detach().clone()
    checked(model, [images()], NAME)
    assert torch.equal(model.twin.weight, before)
