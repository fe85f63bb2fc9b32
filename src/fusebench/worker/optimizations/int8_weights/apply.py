"""Linear layers in int8: a scale for each row of the weight, and for each token of the input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Call, Handle
from ..runtime.selecting import select
from ..runtime.unsupported import Unsupported
from .kernel import LARGEST, scaled_product


def apply(module: nn.Module, layers: list[str], weights_only: bool = False) -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        handle.replace(layer, quantised(layer, weights_only))
        handle.copies([layer])
    return handle


@torch.no_grad()
def quantised(layer: Any, weights_only: bool) -> Call:
    """Return a function that does the layer's work in int8."""
    device = layer.weight.device.type
    if device != "npu" and not (weights_only and device == "cpu"):
        return _by_torchao(layer, weights_only).forward
    weight = matrix_of(layer).float()
    scales = weight.abs().amax(1).clamp_min(torch.finfo(torch.float32).tiny) / LARGEST
    values = (weight / scales[:, None]).round().to(torch.int8).contiguous()
    bias = None if layer.bias is None else layer.bias.detach().float()
    if device == "cpu":
        ones = torch.ones_like(scales, dtype=torch.bfloat16)
        return partial(by_rows, partial(_on_cpu, values, scales, ones), len(values), bias)
    if not weights_only:
        return partial(_on_npu, values.t().contiguous(), scales, bias)
    # The operator takes 16 bits, and only bf16 has the range of fp32.
    narrow = torch.float16 if layer.weight.dtype == torch.float16 else torch.bfloat16
    return partial(by_rows, partial(_weights_only_on_npu, values.t(), scales.to(narrow)), len(values), bias)


def is_conv1d(layer: object) -> bool:
    """Return whether it is GPT-2's linear layer, whose weight is transposed."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def matrix_of(layer: Any) -> Tensor:
    """Return the weight with one row for each output."""
    weight: Tensor = layer.weight.t() if is_conv1d(layer) else layer.weight
    return weight


def by_rows(product: Call, width: int, bias: Tensor | None, input: Tensor) -> Tensor:
    """Do a linear layer's work with a product of two axes."""
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
    if not input.numel():
        return input.new_empty(*input.shape[:-1], width, dtype=dtype)
    output: Tensor = product(input.reshape(-1, input.shape[-1]))
    return (output if bias is None else output + bias).to(dtype).view(*input.shape[:-1], width)


def _on_cpu(values: Tensor, scales: Tensor, ones: Tensor, rows: Tensor) -> Tensor:
    # The kernels read as many columns as the weight has, without a check.
    if rows.shape[1] != values.shape[1]:
        raise RuntimeError(f"The layer takes {values.shape[1]} features, and was given {rows.shape[1]}.")
    return scaled_product(rows, values, scales, ones)


def _weights_only_on_npu(weight: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
    import torch_npu

    output: Tensor = torch_npu.npu_weight_quant_batchmatmul(rows.to(scales.dtype), weight, scales)
    return output


def _by_torchao(layer: Any, weights_only: bool) -> nn.Linear:
    try:
        from torchao.quantization import (
            Int8DynamicActivationInt8WeightConfig,
            Int8WeightOnlyConfig,
            quantize_,
        )
    except ImportError as error:
        raise Unsupported(f"it needs torchao ({error}). Run: pip install torchao") from None
    weight = matrix_of(layer)
    copy = nn.Linear(weight.shape[1], len(weight), device="meta")
    copy.weight, copy.bias = nn.Parameter(weight.contiguous(), requires_grad=False), layer.bias
    kind = Int8WeightOnlyConfig if weights_only else Int8DynamicActivationInt8WeightConfig
    # Its settings for Inductor would hold for the whole process, and turn on TF32.
    quantize_(nn.Sequential(copy), kind(set_inductor_config=False))
    return copy


def _on_npu(weight: Tensor, weight_scales: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    import torch_npu

    dtype = torch.get_autocast_dtype("npu") if torch.is_autocast_enabled("npu") else input.dtype
    shape = (*input.shape[:-1], len(weight_scales))
    if not input.numel():
        return input.new_empty(shape, dtype=dtype)
    # The operators take and give 16 bits, and only bf16 has the range of fp32.
    narrow = torch.float16 if dtype == torch.float16 else torch.bfloat16
    values, scales = torch_npu.npu_dynamic_quant(input.reshape(-1, input.shape[-1]).to(narrow))
    output: Tensor = torch_npu.npu_quant_matmul(
        values, weight, weight_scales, pertoken_scale=scales, bias=bias, output_dtype=narrow
    )
    return output.to(dtype).view(shape)
