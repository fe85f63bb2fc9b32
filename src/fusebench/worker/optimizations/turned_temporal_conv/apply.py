"""A convolution with a kernel of (k, 1), run as one of (1, k) on transposed weights and values."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Handle
from ..runtime.layouts import wants_channels_last
from ..runtime.selecting import select


def apply(module: nn.Module, layers: Sequence[str], layout: str = "input") -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        handle.replace(layer, partial(turned, layer, layout))
    return handle


def turned(layer: Any, layout: str, input: Tensor) -> Tensor:
    order = torch.channels_last if wants_channels_last(input, 2, layout) else torch.contiguous_format
    padding = layer.padding if isinstance(layer.padding, str) else layer.padding[::-1]
    output = nn.functional.conv2d(
        input.transpose(-2, -1).contiguous(memory_format=order),
        layer.weight.transpose(-2, -1),
        layer.bias,
        layer.stride[::-1],
        padding,
        layer.dilation[::-1],
        layer.groups,
    )
    return output.transpose(-2, -1).contiguous(memory_format=order)
