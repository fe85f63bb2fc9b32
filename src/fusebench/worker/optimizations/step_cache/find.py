"""Finding where step_cache goes."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.places import shortened
from ..finding.sampling import by_name, first_rise_of, loop_of
from ..finding.site import Proof, Site
from . import Options
from .apply import as_list

NEVER_RAN = "no step of a whole generation was reused. Raise its threshold"


def find(site: Site, options: Options) -> Plan:
    root = site.module
    lists = [
        layer
        for layer in root.modules()
        if isinstance(layer, nn.ModuleList | nn.Sequential) and len(layer) > 1
    ]
    chains = [_Chain(list(blocks)) for blocks in lists]
    with ExitStack() as stack:
        for chain in chains:
            for block in chain.blocks:
                stack.enter_context(block.register_forward_hook(chain.note, with_kwargs=True))
        loop, calls = loop_of(site)
    whole = [found for found in chains if found.carried and found.passes == calls]
    if not whole:
        raise NotApplied("the model has no list of blocks in which each takes just the last one's outputs")
    chain = max(
        whole, key=lambda found: sum(w.numel() for block in found.blocks[1:] for w in block.parameters())
    )
    names = {layer: name for name, layer in root.named_modules()}
    blocks = [names[block] for block in chain.blocks]
    plan: dict[str, Any] = {"blocks": shortened(root, blocks), "carried": chain.carried, "loop": loop}
    plan |= {"threshold": options.threshold, "extrapolate": options.extrapolate}
    return {"steps": [plan], "targets": blocks[1:], "refused": []}


def count(proof: Proof) -> int:
    """Count the blocks skipped in the first step that skips any."""
    return first_rise_of(proof, "blocks")


class _Chain:
    """Watches whether blocks run in turn, each on the outputs of the one before."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks = blocks
        self.carried: list[str] | None = []
        """The arguments that take those outputs. None once it is known to be no chain."""
        self.passes = 0
        self._next = 0
        self._outputs: list[Tensor] = []
        self._input_shapes: dict[str, object] = {}

    def note(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self.carried is None:
            return
        named, outputs = by_name(block, args, kwargs), as_list(output)
        fits = block is self.blocks[self._next] and type(block) is type(self.blocks[0])
        fits &= all(
            isinstance(argument, Tensor) and all(argument is not x for x in named.values())
            for argument in outputs
        )
        if fits and self._next:
            takers = [next((name for name in named if named[name] is tensor), "") for tensor in self._outputs]
            shapes = [[tensor.shape for tensor in these] for these in (self._outputs, outputs)]
            fits = self.carried in ([], takers) and shapes == [list(map(self._input_shapes.get, takers))] * 2
            self.carried = takers
        if not fits:
            self.carried, self._outputs = None, []
            return
        self._next = (self._next + 1) % len(self.blocks)
        self.passes += not self._next
        self._outputs = outputs if self._next else []
        self._input_shapes = {name: getattr(argument, "shape", None) for name, argument in named.items()}
