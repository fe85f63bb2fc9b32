"""Compute with copies of convolutions' weights that are stored channels last. The activations follow."""

import torch
from torch import nn

from ..runtime.handle import Handle
from ..runtime.selecting import select

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def apply(module: nn.Module, layers: list[str]) -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        handle.set_weight(layer, "weight", nn.Parameter(reordered(layer.weight), layer.weight.requires_grad))
    return handle


def reordered(weight: torch.Tensor) -> torch.Tensor:
    # `contiguous` would leave a kernel of one element as it is, and the convolution goes by its strides.
    return torch.empty_like(weight, memory_format=FORMATS[weight.dim()]).copy_(weight)
