"""Convolutions with a kernel of one element, as the matrix products that they are."""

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
        handle.replace(layer, partial(as_matmul, layer, layout))
    return handle


def as_matmul(layer: Any, layout: str, input: Tensor) -> Tensor:
    axes = len(layer.kernel_size)
    channel = -axes - 1
    # Given a weight that requires gradients, matmul transposes and copies the whole input.
    weight = (layer.weight if torch.is_grad_enabled() else layer.weight.detach()).flatten(1)
    channels_last = wants_channels_last(input, axes, layout)
    if max(layer.stride) > 1:
        strides: tuple[Any, ...] = (..., *(slice(None, None, step) for step in layer.stride))
        input = input[strides]
    if channels_last:
        rows = input.movedim(channel, -1).contiguous()
        return nn.functional.linear(rows, weight, layer.bias).movedim(-1, channel)
    output = torch.matmul(weight, input.flatten(-axes)).contiguous()
    if layer.bias is not None:
        output += layer.bias[:, None]
    return output.view(*output.shape[:-1], *input.shape[-axes:])
