"""Finding the layers at which fp32 values meet 16-bit weights."""

from typing import Any

import torch
from torch import nn

from ...errors import NotApplied
from ...precision import dtype_name, products_by_dtype
from ...protocol import Plan
from ..autocast.apply import DTYPES
from ..finding.inference import first_input, run_inference
from ..finding.places import shortened
from ..finding.site import Proof, Site
from . import Options
from .apply import apply, narrow_input, weights_of


def find(site: Site, options: Options) -> Plan:
    wide = sum(weight.numel() for layer in site.allowed for weight in weights_of(layer).values())
    if 2 * wide <= sum(
        weight.numel() for weight in {w for layer in site.allowed for w in layer.parameters(False)}
    ):
        raise NotApplied("most of the model's weights are not in fp32")
    entries = site.entries(methods=True)
    # Where a precise table meets 16-bit values in a product between the layers, autocast has to join them.
    for mixing in ({}, {"mixed_on": site.device_kind}):
        step: dict[str, Any] = {"entries": entries, "dtype": options.dtype, **mixing}
        try:
            step["entrances"] = shortened(site.module, _entrances(site, step))
        except RuntimeError as error:
            fault = str(error).partition("\n")[0]
            continue
        targets = list(dict.fromkeys(layer for layer, _ in entries))
        return {
            "steps": [step],
            "targets": targets,
            "refused": [],
            "precision": dtype_name(DTYPES[options.dtype]),
        }
    raise NotApplied(f"the model does not run with {options.dtype} weights: {fault}")


def count(proof: Proof) -> int:
    found = products_by_dtype(proof.step)
    return found["bfloat16"] + found["float16"]


def _entrances(site: Site, step: dict[str, Any]) -> list[str]:
    """Run the step with 16-bit weights, and note the layers that are handed fp32."""
    # A block with a weight of its own is none: its input may be a timestep or a table.
    leaves = [layer for layer in site.allowed if weights_of(layer) and next(layer.children(), None) is None]
    found: dict[str, None] = {}

    def narrow(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(first_input(args, kwargs), "dtype", None) != torch.float32:
            return None
        found[site.allowed[layer]] = None
        return narrow_input(DTYPES[step["dtype"]], args, kwargs)

    with site.trying(apply, [step]):
        run_inference(site, leaves, narrow)
    return list(found)
