import copy

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from tests.worker.optimizations.whole_model import arm_of, calls, exported, inference, stepped


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Conv2d(4, 6, 3), (4, 5, 5)), (nn.Conv2d(4, 6, 1), (4, 5, 5)), (nn.Conv3d(4, 6, 2), (4, 3, 5, 5))],
)
def test_the_output_has_its_channels_innermost_and_the_same_values(layer, shape):
    model, x = nn.Sequential(layer), torch.randn(2, *shape)
    fresh, expected = copy.deepcopy(model), model(x)
    arm = arm_of(inference(model, x), "channels_last")
    for actual in (stepped(arm), inference(exported(arm, fresh), x).probe()):
        torch.testing.assert_close(actual, expected)
        assert actual.stride(1) == 1
    assert calls(arm) == [1]
    model.to(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)
    with pytest.raises(NotApplied, match="already"):
        arm_of(inference(model, x), "channels_last")


def test_a_model_without_a_stored_kernel_is_refused():
    with pytest.raises(NotApplied, match="no 2-D or 3-D convolution"):
        arm_of(inference(nn.Conv1d(2, 2, 1), torch.ones(2, 3)), "channels_last")
    with pytest.raises(NotApplied, match="not a plain parameter"):
        arm_of(
            inference(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3)), torch.ones(2, 3, 3)),
            "channels_last",
        )
