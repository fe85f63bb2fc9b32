"""Finds a UNet's deep layers, and tests that the rest of it reads only the last one's output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.sampling import first_rise_of, loop_of
from ..finding.site import Proof, Site
from ..finding.swapping import watched_forwards
from . import Options

NEVER_RAN = "no step of a whole generation was reused. Its interval must be at least 2"
_STAGES = ("resnets", "attentions", "motion_modules")
# The outputs of the input layer and of the first stage each have a skip connection to one of the last stages.
_LAST_STAGES = 2


def find(site: Site, options: Options) -> Plan:
    root = site.module
    if not all(getattr(root, name, None) for name in ("down_blocks", "up_blocks")):
        raise NotApplied("the model is no UNet with down_blocks and up_blocks, as those of diffusers are")
    loop, _ = loop_of(site)
    names = {layer: name for name, layer in root.named_modules()}
    deep = [names[layer] for layer in _tested(site, list(_deep_layers(root)))]
    plan = {"deep": deep, "loop": loop, "interval": options.interval}
    return {"steps": [plan], "targets": deep, "refused": []}


def count(proof: Proof) -> int:
    return first_rise_of(proof, "steps")


def _deep_layers(unet: Any) -> Iterator[nn.Module]:
    (first, *down), (*up, last) = unet.down_blocks, unet.up_blocks
    yield from (*down, *up, *(getattr(first, "downsamplers", None) or ()))
    if getattr(unet, "mid_block", None) is not None:
        yield unet.mid_block
    for stage in _STAGES:
        yield from list(getattr(first, stage, ()))[_LAST_STAGES - 1 :]
        yield from list(getattr(last, stage, ()))[:-_LAST_STAGES]


def _tested(site: Site, layers: list[nn.Module]) -> list[nn.Module]:
    """Return the layers in the order of their calls, if only the last one's output is read."""
    order: list[nn.Module] = []

    def note(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if layer in outputs:
            raise NotApplied("a deep layer of the UNet runs twice in one call")
        outputs[layer] = forward(*args, **kwargs)
        order.append(layer)
        return tree_map_only(Tensor, Tensor.clone, outputs[layer])

    def stand_in(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if layer is order[-1]:
            return outputs[layer]
        return tree_map_only(Tensor, lambda value: torch.full_like(value, torch.nan), outputs[layer])

    def test(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if order:
            return forward(*args, **kwargs)
        with watched_forwards((layer, partial(note, layer)) for layer in layers):
            result = forward(*args, **kwargs)
        with watched_forwards((layer, partial(stand_in, layer)) for layer in order):
            spoilt = tree_leaves(forward(*args, **kwargs))
        if not order or any(leaf.isnan().any() for leaf in spoilt if isinstance(leaf, Tensor)):
            raise NotApplied("the UNet's deep layers do not reach its output through one layer alone")
        return result

    outputs: dict[nn.Module, Any] = {}
    with watched_forwards([(site.module, test)]):
        site.probe()
    return order
