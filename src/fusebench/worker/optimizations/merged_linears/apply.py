"""Linear layers that get the same input, such as Q, K and V, as one matrix product."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Handle
from ..runtime.selecting import DERIVED, SERVED_BY, holders, select


def apply(module: nn.Module, blocks: Sequence[str], layers: Sequence[str], views: bool = False) -> Handle:
    """`layers` are names within each block, in the order of their calls."""
    handle = Handle()
    for block in select(module, blocks):
        group = select(block, layers)
        whole, start, pieces = merged(group), 0, []
        for layer in group:
            pieces.append(Piece(whole, start, layer.out_features, views))
            start += layer.out_features
        pieces[0].others = pieces[1:]
        for layer, piece in zip(group, pieces, strict=True):
            handle.replace(layer, piece.forward)
            handle.attributes[layer] = {SERVED_BY: piece}
        handle.attributes[group[0]][DERIVED] = whole
        handle.copies(group)
        handle.assume(holders(block, layers), "layers")
    return handle


@torch.no_grad()
def merged(group: Sequence[Any]) -> nn.Linear:
    weight = torch.cat([layer.weight for layer in group])
    whole = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta").train(group[0].training)
    whole.weight = nn.Parameter(weight, group[0].weight.requires_grad)
    if any(layer.bias is not None for layer in group):
        biases = [
            weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in group
        ]
        whole.bias = nn.Parameter(torch.cat(biases), whole.weight.requires_grad)
    return whole


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.result: tuple[Tensor, bool, Tensor] | None = None
        """What the first piece was last given, whether under autocast, and the whole's output."""


class Piece:
    """One of the merged layers. The first computes for all."""

    def __init__(self, whole: nn.Linear, start: int, width: int, views: bool) -> None:
        self.whole, self.start, self.width = whole, start, width
        self.views = views
        """Its output is a slice of the whole's, and so not contiguous."""
        self.others: list[Piece] = []
        self.waiting = _Waiting()

    def forward(self, input: Tensor) -> Tensor:
        autocast = torch.is_autocast_enabled(input.device.type)
        waiting, self.waiting.result = self.waiting.result, None
        if waiting is not None and waiting[0] is input and waiting[1] == autocast:
            output = waiting[2]
        else:
            output = self.whole(input)
            for other in self.others:
                other.waiting.result = (input, autocast, output)
        piece = output.narrow(-1, self.start, self.width)
        return piece if self.views else piece.clone(memory_format=torch.contiguous_format)
