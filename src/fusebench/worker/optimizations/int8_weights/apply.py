"""Linear layers in int8: a scale for each row of the weight, and for each token of the input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Call, Handle
from ..runtime.selecting import select
from ..runtime.unsupported import Unsupported

_LARGEST = 127


def apply(module: nn.Module, layers: list[str], weights_only: bool = False) -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        handle.replace(layer, quantised(layer, weights_only))
        handle.copies([layer])
    return handle


@torch.no_grad()
def quantised(layer: Any, weights_only: bool) -> Call:
    """Return a function that does the layer's work in int8."""
    if layer.weight.device.type != "npu":
        return _by_torchao(layer, weights_only).forward
    weight = layer.weight.float()
    scales = weight.abs().amax(1).clamp_min(torch.finfo(torch.float32).tiny) / _LARGEST
    values = (weight / scales[:, None]).round().to(torch.int8).t().contiguous()
    return partial(_on_npu, values, scales, None if layer.bias is None else layer.bias.detach().float())


def _by_torchao(layer: Any, weights_only: bool) -> nn.Linear:
    try:
        from torchao.quantization import (
            Int8DynamicActivationInt8WeightConfig,
            Int8WeightOnlyConfig,
            quantize_,
        )
    except ImportError as error:
        raise Unsupported(f"it needs torchao ({error}). Run: pip install torchao") from None
    copy = nn.Linear(layer.in_features, layer.out_features, device="meta")
    copy.weight, copy.bias = layer.weight, layer.bias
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
