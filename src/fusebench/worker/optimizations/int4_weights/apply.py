"""Linear layers in int4, with a scale and an offset for each group of a row's weights.

The kernels gain only on few rows, where a product waits for memory. With more, the layer runs as it did.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..int8_weights.apply import by_rows, matrix_of
from ..int8_weights.kernel import FEW_ROWS
from ..runtime.handle import Call, Handle
from ..runtime.selecting import select
from ..runtime.tracing import is_traced

GROUP = 32
_LEVELS, _MIDDLE = 15, 8


def apply(module: nn.Module, layers: list[str]) -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        handle.wrap(layer, partial(partial, quantised(layer, handle.counts)))
        handle.assume([layer], "no wrapper", "layers", "settings")
        handle.copies([layer])
    return handle


@torch.no_grad()
def quantised(layer: Any, counts: Counter[str] | None = None) -> Call:
    """Return a function of the layer's present call and its input."""
    weight = matrix_of(layer)
    groups = weight.float().reshape(len(weight), -1, GROUP)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # The kernels keep the scales in 16 bits, and the values are rounded against those.
    narrow = torch.float16 if weight.dtype == torch.float16 and not weight.is_cpu else torch.bfloat16
    scales = ((high - low).maximum(high.abs() / 64) / _LEVELS).clamp_min(torch.finfo(narrow).tiny).to(narrow)
    offsets = (low / scales + _MIDDLE).to(narrow)
    values = (groups / scales - offsets).round().clamp(-_MIDDLE, _LEVELS - _MIDDLE).int().flatten(1)
    pack = _packed_for_cpu if weight.is_cpu else _packed_for_npu
    product = pack(values, scales[..., 0].t().contiguous(), offsets[..., 0].t().contiguous())
    counts = Counter() if counts is None else counts
    bias = None if layer.bias is None else layer.bias.detach().float()
    return partial(_choose, partial(by_rows, product, len(weight), bias), weight.shape[1], counts)


def _choose(in_int4: Call, width: int, counts: Counter[str], forward: Call, input: Tensor) -> Any:
    fits = not input.is_nested and input.shape[-1] == width and input.numel() <= FEW_ROWS * width
    if not is_traced():
        counts["int4"] += fits
    return in_int4(input) if fits else forward(input)


def _packed_for_cpu(values: Tensor, scales: Tensor, offsets: Tensor) -> Call:
    packed = torch._convert_weight_to_int4pack_for_cpu((values + _MIDDLE).contiguous(), 1)
    pairs = torch.stack([scales, scales * offsets], -1)
    return lambda rows: torch._weight_int4pack_mm_for_cpu(rows.bfloat16().contiguous(), packed, GROUP, pairs)


def _packed_for_npu(values: Tensor, scales: Tensor, offsets: Tensor) -> Call:
    import torch_npu

    packed = torch_npu.npu_convert_weight_to_int4pack(values.t().contiguous())
    return lambda rows: torch_npu.npu_weight_quant_batchmatmul(
        rows.to(scales.dtype), packed, scales, offsets, antiquant_group_size=GROUP
    )
