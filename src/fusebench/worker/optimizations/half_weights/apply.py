"""Compute with 16-bit copies of the weights. The model still takes and gives fp32.

Buffers, such as rotary tables, and inputs, such as timesteps, stay precise until they reach a weight.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..autocast.apply import DTYPES, cast, lowered, widened
from ..runtime.handle import Handle
from ..runtime.selecting import SERVED_BY, named_layers, select, select_entries


def apply(
    module: nn.Module,
    entries: Sequence[Sequence[str]],
    dtype: str,
    entrances: Sequence[str] = (),
    mixed_on: str | None = None,
) -> Handle:
    """`entrances` are the layers that are handed fp32. With `mixed_on`, a device, autocast does the rest."""
    handle, narrow, places = Handle(), DTYPES[dtype], select_entries(module, entries)
    layers = layers_within(layer for layer, _ in places)
    # A new layer or a hook would meet 16-bit values unprepared.
    handle.assume(layers, "layers", "hooks")
    copies: dict[torch.Tensor, nn.Parameter] = {}
    for layer in layers:
        for name, weight in weights_of(layer).items():
            if weight not in copies:
                copies[weight] = nn.Parameter(weight.to(narrow), weight.requires_grad)
            handle.set_weight(layer, name, copies[weight])
    for layer in select(module, entrances):
        handle.convert_inputs(layer, partial(narrow_input, narrow))
    for layer, method in places:
        if mixed_on:
            handle.wrap(layer, partial(lowered, mixed_on, narrow, True), method)
        handle.wrap(layer, partial(widened, narrow), method)
    return handle


def layers_within(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(layer for block in blocks for _, layer in named_layers(block)))


def weights_of(layer: nn.Module) -> dict[str, torch.Tensor]:
    """A batch norm takes 16-bit input as it is, and its weights must match its running statistics."""
    if hasattr(layer, "running_var") or SERVED_BY in vars(layer):
        return {}
    held = {name: getattr(layer, name) for name in layer._parameters}
    return {name: weight for name, weight in held.items() if getattr(weight, "dtype", None) == torch.float32}


def narrow_input(narrow: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (cast(torch.float32, narrow, args[0]), *args[1:]), kwargs
    return args, {key: cast(torch.float32, narrow, value) for key, value in kwargs.items()}
