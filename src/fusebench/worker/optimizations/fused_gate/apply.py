"""A gated MLP, down(activation(gate(x)) * up(x)), with the activation and the product fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..runtime.assumptions import interceptors
from ..runtime.handle import Handle
from ..runtime.selecting import SERVED_BY, select
from .kernel import gated, gated_halves


def apply(module: nn.Module, blocks: Sequence[str], training: bool = False, **settings: Any) -> Handle:
    """With `training` it also holds in training mode, where a block may otherwise drop values out."""
    handle = Handle()
    for block in select(module, blocks):
        mlp = fused(block, **settings)
        called = [*([] if mlp.whole else mlp.layers), *([] if mlp.down is None else [mlp.down])]
        handle.replace(block, mlp.forward, called)
        handle.assume([] if training else block.modules(), "eval")
    return handle


def fused(block: nn.Module, layers: Sequence[str], down: str | None = None, **settings: Any) -> "GatedMlp":
    """`layers` name the gate and up within the block, or the one layer that gives both."""
    last = select(block, [down])[0] if down else None
    sources = tuple(select(block, layers))
    pieces: list[Any] = [vars(layer).get(SERVED_BY) for layer in sources]
    if len(pieces) == 2 and all(pieces) and not any(map(interceptors, sources)):
        gate, up = pieces
        if gate.whole is up.whole and gate.whole.out_features == gate.width + up.width:
            return GatedMlp(block, sources, gate.whole, last, **settings | {"gate_first": gate.start == 0})
    return GatedMlp(block, sources, None, last, **settings)


@dataclass(frozen=True, eq=False)
class GatedMlp:
    block: nn.Module
    layers: tuple[nn.Module, ...]
    whole: nn.Module | None
    """The two layers as one, if they are merged."""
    down: Any
    activation: str
    gate_first: bool = True
    """Which half is the gate, where one layer gives both."""
    cast: bool = False
    """The product is cast to the type of `down`'s weight."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) + len(kwargs) != 1:
            plain: Tensor = type(self.block).forward(self.block, *args, **kwargs)
            return plain
        (x,) = args or kwargs.values()
        hidden = self._hidden(x)
        if self.down is None:
            return hidden
        output: Tensor = self.down(hidden.to(self.down.weight.dtype) if self.cast else hidden)
        return output

    def _hidden(self, x: Tensor) -> Tensor:
        if self.whole is not None or len(self.layers) == 1:
            return gated_halves((self.whole or self.layers[0])(x), self.activation, self.gate_first)
        gate, up = self.layers
        return gated(gate(x), up(x), self.activation)
