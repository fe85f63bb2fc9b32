"""A batch norm with fixed statistics, folded into the weights of the layer before it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Handle
from ..runtime.selecting import holders, select

# Far from zero, so that the difference of two outputs keeps the digits of the slope.
_FAR = 2.0**16


def apply(module: nn.Module, blocks: Sequence[str], layer: str, norm: str) -> Handle:
    """`layer` and `norm` are names within each block."""
    handle = Handle()
    for block in select(module, blocks):
        before, after = select(block, [layer, norm])
        for name, value in zip(("weight", "bias"), folded(before, after), strict=True):
            handle.set_weight(before, name, value)
        handle.replace(after, _already_done)
        handle.copies(after.modules())
        handle.assume([before, *holders(block, [layer, norm])], "layers")
        handle.assume([before, after], "settings", "no hooks")
        if isinstance(after, nn.modules.batchnorm._BatchNorm):
            handle.assume([after], "eval")
    return handle


@torch.no_grad()
def folded(layer: Any, norm: nn.Module) -> tuple[nn.Parameter, nn.Parameter]:
    """Return the weight and the bias that do the work of both."""
    weight = layer.weight
    scale, shift = scale_and_shift(norm, weight.dim(), output_channels(layer))
    values = weight.cpu().double()
    ones = [1] * (weight.dim() - 2)
    if getattr(layer, "transposed", False):
        grouped = values.unflatten(0, (layer.groups, -1)) * scale.view(layer.groups, 1, -1, *ones)
        values = grouped.flatten(0, 1)
    else:
        values = values * scale.view(-1, 1, *ones)
    bias = shift if layer.bias is None else shift + scale * layer.bias.cpu().double()
    return (
        nn.Parameter(torch.empty_like(weight).copy_(values.to(weight.dtype)), weight.requires_grad),
        nn.Parameter(bias.to(weight.dtype).to(weight.device), weight.requires_grad),
    )


def output_channels(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)


def exact_copy(norm: nn.Module) -> nn.Module:
    return copy.deepcopy(norm).to("cpu").double().eval()


@torch.no_grad()
def scale_and_shift(norm: nn.Module, dims: int, channels: int) -> tuple[Tensor, Tensor]:
    """Read both off its outputs, so that any class will do, whatever it calls its tensors."""
    x = torch.zeros(2, channels, *[1] * (dims - 2), dtype=torch.float64, device="cpu")
    x[1] = _FAR
    shift, far = exact_copy(norm).forward(x).flatten(1)
    return (far - shift) / _FAR, shift


def _already_done(*args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = args or kwargs.values()
    return x
