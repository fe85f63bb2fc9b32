"""Finding where fused_group_norm_silu goes."""

import inspect
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, has_hooks
from ..finding.flow import DataFlow, LayerCall, record
from ..finding.site import Site
from ..finding.trials import LayerSwap, tried
from ..runtime.unsupported import Unsupported
from ..traits import LayerOptions
from .apply import forward, obstacle


def find(site: Site, options: LayerOptions) -> Plan:
    findings, flow, swaps = LayerFindings(site), record(site), []
    for layer, calls in flow.calls.items():
        if not isinstance(layer, nn.GroupNorm):
            continue
        if "forward" in vars(layer) or len(inspect.signature(layer.forward).parameters) != 1:
            findings.leave(layer, "its forward takes further arguments or is already replaced")
        elif has_hooks(layer):
            findings.leave(layer, "it has hooks, which need its own output")
        elif not all(_only_silu_follows(flow, call) for call in calls):
            findings.leave(layer, "its output does not go straight to SiLU and nowhere else")
        else:
            swaps.append(LayerSwap(layer, {}, partial(_fused, layer, layer.forward), nn.functional.silu))
    findings.settle(tried(site, swaps, drawn=True))
    plan = findings.plan("layers", "the step calls no GroupNorm")
    # The saving is in SiLU: a layer, or a call in the block that holds the norm.
    fused = (call for name in plan["targets"] for call in flow.calls[site.module.get_submodule(name)])
    readers = filter(None, (flow.later_reads(call)[0].caller for call in fused))
    plan["also_affects"] = list(dict.fromkeys(findings.names[reader.layer] for reader in readers))
    return plan


def _only_silu_follows(flow: DataFlow, call: LayerCall) -> bool:
    reads = flow.later_reads(call)
    if not reads or reads[0].tensor != call.output:
        return False
    alone = len(reads) == 1 and reads[0].tensor.memory not in flow.kept
    return reads[0].operator == "silu_" or (reads[0].operator == "silu" and alone)


def _fused(layer: nn.Module, original: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = args or kwargs.values()
    if why := obstacle(layer, x):
        raise Unsupported(why)
    return nn.functional.silu(forward(layer, original, x))
