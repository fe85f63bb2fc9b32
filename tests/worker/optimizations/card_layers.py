"""The optimisations of single layers, on the real torch_npu."""

import pytest
import torch
import torch_npu
from diffusers.models.activations import GEGLU
from diffusers.models.normalization import RMSNorm
from torch import nn
from torch.nn import functional

from tests.worker.optimizations import layer_models as models
from tests.worker.optimizations.layer_arms import checked, drawn, refusal
from tests.worker.optimizations.on_card import DEVICE, card, kernels  # noqa: F401

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


FUSED = {"RmsNorm", "GemmaRmsNorm", "SwiGlu", "GeluMul", "GeGluV3", "GroupNormSilu"}
DECOMPOSED = {"Mean", "MeanV2", "Rsqrt", "Sqrt", "Gelu", "GeluV2", "Tanh", "GroupNorm", "BatchNorm"}


def launches(model, x, *names, dtype=torch.float32, gradients=False):
    """The changed model must give the unchanged one's output."""
    model, x = drawn(model).to(DEVICE, dtype), x.to(DEVICE, dtype)
    return kernels(
        checked(model, [x], *names, device=DEVICE, tolerance=TOLERANCES[dtype], gradients=gradients)
    )


def fused(*args, silus=0, **settings):
    before, after = launches(*args, **settings)
    assert (
        not FUSED & set(before)
        and not DECOMPOSED & set(after)
        and after["Silu"] + after["InplaceSilu"] == silus
    )
    return {name: after[name] for name in FUSED & set(after)}


@each_dtype
def test_a_norm_with_one_plus_its_weight(dtype):
    x = torch.randn(2, models.WIDTH, 5).mT
    assert fused(models.one_plus_norm(), x, "fused_rms_norm", dtype=dtype) == {"GemmaRmsNorm": 1}


def test_with_gradients_that_norm_takes_the_kernel_that_has_a_backward_pass():
    assert fused(models.one_plus_norm(), models.tokens(), "fused_rms_norm", gradients=True) == {"RmsNorm": 1}


@each_dtype
@pytest.mark.parametrize("first", [[], ["merged_linears"]])
def test_swiglu(dtype, first):
    model = models.two_layer_gate(functional.silu)
    assert fused(model, models.tokens(), *first, "fused_gate", dtype=dtype) == {"SwiGlu": 1}


@pytest.mark.parametrize("activation", [functional.gelu, models.tanh_gelu])
@pytest.mark.parametrize(
    ("gate_first", "hidden", "gradients", "kernel"),
    [
        (True, 512, False, "GeluMul"),
        (True, 520, False, "GeGluV3"),
        (True, 24, True, "GeGluV3"),
        (False, 24, False, "GeGluV3"),
    ],
)
def test_a_gelu_gate_takes_the_kernel_whose_limits_it_keeps(
    activation, gate_first, hidden, gradients, kernel
):
    model = models.one_layer_gate(activation, gate_first, hidden)
    assert fused(model, models.tokens(), "fused_gate", gradients=gradients) == {kernel: 1}


def test_a_release_without_npu_gelu_mul(monkeypatch):
    monkeypatch.delattr(torch_npu, "npu_gelu_mul")
    assert fused(models.two_layer_gate(functional.gelu), models.tokens(), "fused_gate") == {"GeGluV3": 1}


def test_a_card_without_the_kernel_is_not_applied(card):  # noqa: F811
    card("Ascend910A")
    model, x = drawn(models.two_layer_gate(functional.silu)).to(DEVICE), models.tokens().to(DEVICE)
    assert "CANN would refuse" in refusal(model, [x], "fused_gate", device=DEVICE)


@each_dtype
def test_sanas_block_gates_with_its_second_half(dtype):
    names = ("fused_conv_gate", "turned_temporal_conv")
    assert fused(*models.video(), *names, dtype=dtype, silus=1) == {"SwiGlu": 1}


@each_dtype
@pytest.mark.parametrize("affine", [True, False])
def test_group_norm_with_silu(dtype, affine):
    found = fused(models.normed_silu(affine=affine), models.images(), "fused_group_norm_silu", dtype=dtype)
    assert found == {"GroupNormSilu": 1}


def test_a_convolution_and_its_norm_become_one_product():
    model = nn.Sequential(nn.Conv2d(models.WIDTH, 8, 1, bias=False), nn.BatchNorm2d(8))
    before, after = launches(model, models.images(), "folded_batch_norm", "conv1x1_as_matmul")
    assert before["Convolution"] == before["BatchNorm"] == after["Matmul"] == 1
    assert not after["Convolution"] + after["BatchNorm"]


def test_merged_layers_are_one_product_and_a_turned_convolution_is_still_prebuilt():
    before, after = launches(models.two_layer_gate(functional.silu), models.tokens(), "merged_linears")
    assert (before["Addmm"], after["Addmm"]) == (3, 2)
    assert launches(*models.video(), "turned_temporal_conv")[1]["Convolution"] == 4


@pytest.mark.parametrize(
    ("layer", "name", "operator"),
    [(GEGLU(16, 24), "fused_gate", "npu_geglu"), (RMSNorm(16, 1e-5), "fused_rms_norm", "npu_rms_norm")],
)
def test_a_layer_that_diffusers_fuses_by_itself_is_refused_as_such(layer, name, operator):
    why = refusal(layer.to(DEVICE), [models.tokens().to(DEVICE)], name, device=DEVICE)
    assert f"already fused, by {operator}" in why
