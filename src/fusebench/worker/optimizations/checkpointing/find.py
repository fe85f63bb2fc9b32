"""Finding where checkpointing goes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.places import shortened
from ..finding.site import Proof, Site
from ..finding.swapping import watched_forwards
from ..traits import LayerOptions

NEVER_RAN = "no backward pass computed a block again. It is for a step that trains"


def count(proof: Proof) -> int:
    """Count the calls of the blocks that were made a second time."""
    inner: list[list[object]] = [[] for _ in proof.targets]

    def note(calls: list[object], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append(forward)
        return forward(*args, **kwargs)

    blocks = zip(proof.targets, inner, strict=True)
    with watched_forwards(
        (layer, partial(note, calls)) for block, calls in blocks for layer in list(block.modules())[1:]
    ):
        once = proof.calls_of(proof.targets)
    return max(0, sum(calls.count(calls[0]) for calls in inner if calls) - once)


def find(site: Site, options: LayerOptions) -> Plan:
    found = {name: block for name, block in _blocks(site.module, "") if block in site.allowed}
    # Its running statistics would take each batch twice.
    normed = [
        name
        for name, block in found.items()
        if any(hasattr(layer, "running_var") for layer in block.modules())
    ]
    blocks = [name for name in found if name not in normed]
    if not blocks:
        raise NotApplied(
            "each of its blocks has a batch norm" if normed else "the model has no list of like blocks"
        )
    refused = [f"checkpointing left {len(normed)} blocks alone: they have a batch norm."] if normed else []
    return {"steps": [{"blocks": shortened(site.module, blocks)}], "targets": blocks, "refused": refused}


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost members of a list that share their class with another, and hold layers."""
    kinds = (
        [type(child) for child in module.children()]
        if isinstance(module, nn.ModuleList | nn.Sequential)
        else []
    )
    for name, child in module.named_children():
        if kinds.count(type(child)) > 1 and list(child.children()) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
