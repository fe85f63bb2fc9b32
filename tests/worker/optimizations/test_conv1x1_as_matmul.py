import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from tests.worker.optimizations.layer_arms import arm_for


def prepared(module, x):
    return arm_for(module, [x], "conv1x1_as_matmul")


def operators(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.key for event in profile.key_averages()}


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("kind", "shape", "layout"),
    [
        (nn.Conv1d, (2, 4, 5), torch.contiguous_format),
        (nn.Conv2d, (4, 5, 7), torch.contiguous_format),
        (nn.Conv2d, (2, 4, 5, 7), torch.contiguous_format),
        (nn.Conv2d, (2, 4, 5, 7), torch.channels_last),
        (nn.Conv3d, (2, 4, 3, 5, 7), torch.contiguous_format),
    ],
)
def test_the_product_has_the_convolutions_values_and_memory_order(kind, shape, layout, stride, bias):
    torch.manual_seed(0)
    layer, x = kind(4, 6, 1, stride=stride, bias=bias), torch.randn(shape).to(memory_format=layout)
    expected, arm = layer(x), prepared(layer, x)
    for gradients in (True, False):
        with arm.active(), torch.set_grad_enabled(gradients):
            torch.testing.assert_close(layer(x), expected, check_stride=True)
    assert arm.prove()[0]["calls_per_step"] == 1


def test_no_convolution_runs_until_it_is_switched_off():
    layer, x = nn.Conv2d(4, 6, 1), torch.randn(1, 4, 3, 3)
    with prepared(layer, x).active():
        assert "aten::convolution" not in operators(lambda: layer(x))
    assert "aten::convolution" in operators(lambda: layer(x))


def test_under_autocast_the_output_has_the_convolutions_precision():
    layer, x = nn.Conv2d(4, 6, 1), torch.randn(1, 4, 3, 3)
    with prepared(layer, x).active(), torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


def test_layers_whose_meaning_would_change_are_named_and_left_alone():
    refused = [nn.Conv2d(4, 4, 1, groups=2), nn.Conv2d(4, 4, 1, padding=1), Doubled(4, 4, 1)]
    model = nn.Sequential(nn.Conv2d(4, 4, 1, padding="same"), nn.Conv2d(4, 4, (3, 1)), *refused)
    arm = prepared(model, torch.randn(1, 4, 5, 5))
    assert arm.optimizations[0].plan["targets"] == ["0"]
    assert arm.optimizations[0].plan["refused"] == [
        "1 x Conv2d left alone (2): it has 2 groups",
        "1 x Conv2d left alone (3): it pads its input",
        "1 x Doubled left alone (4): it has a forward of its own",
    ]


def test_a_model_without_one_is_not_applied():
    with pytest.raises(NotApplied, match="no 1x1 convolution"):
        prepared(nn.Conv2d(4, 4, 3), torch.randn(1, 4, 5, 5))
