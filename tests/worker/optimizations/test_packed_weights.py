import copy
from functools import partial

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.packed_weights.apply import supported_dtypes
from fusebench.worker.precision import around_products
from tests.worker.optimizations.whole_model import (
    arm_of,
    calls,
    error_of,
    exported,
    inference,
    stepped,
    training,
)

pytestmark = pytest.mark.skipif(not supported_dtypes(), reason="this torch has no oneDNN")


def operators(call):
    seen = []
    with around_products(lambda product, args: seen.append(product.func.name()) or product(*args)):
        call()
    return seen


@pytest.mark.parametrize(
    ("layer", "shape", "before"),
    [
        (nn.Linear(128, 160), (2, 3, 128), []),
        (nn.Linear(128, 160, bias=False), (1, 128), []),
        (nn.Conv2d(64, 64, 3, stride=2, padding=(1, 2), dilation=2, groups=2), (2, 64, 9, 8), []),
        (nn.Conv2d(128, 128, 1, bias=False), (1, 128, 4, 5), ["channels_last"]),
    ],
)
def test_the_result_and_its_layout_are_kept_and_the_weight_is_packed_once(layer, shape, before):
    model, x = nn.Sequential(layer), torch.randn(shape)
    fresh = copy.deepcopy(model)
    expected = stepped(arm_of(inference(copy.deepcopy(model), x), *before))
    arm = arm_of(inference(model, x), "packed_weights", *before)
    for step in (partial(stepped, arm), inference(exported(arm, fresh), x).probe):
        torch.testing.assert_close(step(), expected, atol=1e-4, rtol=1e-4)
        assert step().is_contiguous() == expected.is_contiguous()
        (used,) = operators(step)
        assert used.startswith("mkldnn::") and used.endswith("_pointwise")
    assert calls(arm)[-1] == 1


def test_new_weights_other_sizes_autocast_and_training_are_followed():
    model, other = nn.Linear(128, 128), nn.Linear(128, 128)
    inference(
        exported(arm_of(inference(model, torch.randn(4, 128)), "packed_weights"), model), torch.randn(4, 128)
    ).probe()
    model.load_state_dict(other.state_dict())
    with torch.no_grad():
        for x in (torch.randn(128), torch.randn(0, 128), torch.randn(128, 300).T):
            torch.testing.assert_close(model(x), other(x), atol=1e-4, rtol=1e-4)
        with torch.autocast("cpu"):
            assert model(x).dtype == torch.bfloat16 and error_of(model(x), other(x)) < 1e-2
    model(x).sum().backward()
    assert model.weight.grad is not None


@pytest.mark.parametrize(
    ("workload", "reason"),
    [
        (inference(nn.Linear(8, 8), torch.ones(1, 8)), "too small"),
        (inference(nn.Linear(128, 128).double(), torch.ones(1, 128).double()), "has no torch.float64"),
        (inference(nn.Conv2d(64, 64, 3, padding="same"), torch.ones(1, 64, 4, 4)), "padding"),
        (inference(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), torch.ones(4)), "plain parameter"),
        (training(nn.Linear(128, 128), torch.ones(1, 128)), "records gradients"),
    ],
)
def test_the_reason_for_leaving_a_layer_alone_is_given(workload, reason):
    with pytest.raises(NotApplied, match=reason):
        arm_of(workload, "packed_weights")
