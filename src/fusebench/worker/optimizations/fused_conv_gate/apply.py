"""Sana's feed-forward block, with matrix products on the tokens as they lie, and a fused gate.

The block is: 1x1 convolution, SiLU, depthwise convolution, SiLU gate, 1x1 convolution, and for a video a
convolution over the frames that is added on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..fused_gate.kernel import gated_halves
from ..runtime.handle import Handle
from ..runtime.selecting import select


def apply(module: nn.Module, blocks: Sequence[str], training: bool = False, **settings: Any) -> Handle:
    """With `training` it also holds in training mode, where a block may otherwise drop values out."""
    handle = Handle()
    for block in select(module, blocks):
        handle.replace(block, fused(block, **settings).forward)
        handle.assume([] if training else block.modules(), "eval")
    return handle


def fused(block: nn.Module, layers: Sequence[str], **settings: Any) -> "ConvGate":
    """`layers` name the block's convolutions, in the order of their calls."""
    return ConvGate(block, tuple(select(block, layers)), **settings)


@dataclass(frozen=True, eq=False)
class ConvGate:
    block: nn.Module
    layers: tuple[Any, ...]
    takes: str
    """`frames` is (batch, frames, height, width, channels), and `images` (batch, channels, height, width).
    `tokens` is (batch, tokens, channels), with the frames, height and width in a second argument."""
    gate_first: bool = False
    channels_first: bool = False
    """The order in memory of the output: as a contiguous convolution's, and not with the channels last."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x, *further = [*args, *kwargs.values()]
        frames = self.as_frames(x, further)
        if frames is None:
            plain: Tensor = type(self.block).forward(self.block, *args, **kwargs)
            return plain
        y = self._on_frames(frames)
        if self.channels_first:
            y = y.movedim(-1, 1).contiguous().movedim(1, -1)
        if self.takes == "images":
            return y.squeeze(1).movedim(-1, 1)
        return y.flatten(1, 3) if self.takes == "tokens" else y

    def as_frames(self, x: Tensor, further: list[Any]) -> Tensor | None:
        """Return None for a call of another form than the one that was tested."""
        if self.takes == "frames":
            return x if x.dim() == 5 and not further else None
        if self.takes == "images":
            return x.movedim(1, -1).unsqueeze(1) if x.dim() == 4 and not further else None
        sizes = further[0] if len(further) == 1 and isinstance(further[0], (tuple, list)) else ()
        if x.dim() != 3 or len(sizes) not in (2, 3):
            return None
        return x.reshape(x.shape[0], -1, sizes[-2], sizes[-1], x.shape[-1])

    def _on_frames(self, x: Tensor) -> Tensor:
        expand, depthwise, project, *temporal = self.layers
        # The NPU's kernel gates with the first half. The weights are far less to move than the values.
        turn = x.device.type == "npu" and not self.gate_first
        weight, bias = _weights(expand, turn)
        hidden = nn.functional.linear(x.flatten(0, 1).contiguous(), weight.flatten(1), bias)
        hidden = nn.functional.silu(hidden, inplace=not hidden.requires_grad).permute(0, 3, 1, 2)
        hidden = depthwise._conv_forward(hidden, *_weights(depthwise, True)) if turn else depthwise(hidden)
        hidden = gated_halves(hidden, "silu", self.gate_first or turn, dim=1).permute(0, 2, 3, 1)
        y = nn.functional.linear(hidden.contiguous(), project.weight.flatten(1), project.bias)
        y = y.view(*x.shape[:-1], -1)
        if temporal:
            over_frames = temporal[0](y.flatten(2, 3).permute(0, 3, 1, 2))
            y = (y + over_frames.permute(0, 2, 3, 1).unflatten(2, y.shape[2:4])).contiguous()
        return y


def _weights(layer: Any, turn: bool) -> list[Any]:
    """With `turn`, the two halves of its output change places."""
    held = (layer.weight, layer.bias)
    return [torch.cat(tensor.chunk(2)[::-1]) if turn and tensor is not None else tensor for tensor in held]
