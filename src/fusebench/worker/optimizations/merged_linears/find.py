"""Finding where merged_linears goes."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.findings import LayerFindings, own_forward
from ..finding.flow import DataFlow, record, step_with
from ..finding.site import Site
from ..finding.trials import LayerSwap, tried
from . import Options
from .apply import merged


def find(site: Site, options: Options) -> Plan:
    findings, flow = LayerFindings(site), record(site)
    views = options.pieces == "views"
    groups = _groups(site, flow, findings)
    outcomes = tried(
        site, [LayerSwap(layer, {}, partial(_piece, group, layer)) for group in groups for layer in group]
    )
    taken = []
    for group in groups:
        if fault := next((outcomes[layer] for layer in group if outcomes[layer]), None):
            findings.leave(group[0], str(fault))
        else:
            block, names = findings.block_of(group)
            findings.take(block, {"layers": names} | ({"views": True} if views else {}), group)
            taken += group
    plan = findings.plan("blocks", "no two linear layers of a block get the same input")
    if views:
        try:
            step_with(site, dict.fromkeys(taken, _as_view))
        except RuntimeError as error:
            raise NotApplied(
                f"the model needs contiguous outputs, so use `pieces: copies` ({error})"
            ) from None
    return plan


def _groups(site: Site, flow: DataFlow, findings: LayerFindings) -> list[list[nn.Linear]]:
    alike: dict[object, list[nn.Linear]] = defaultdict(list)
    for layer, calls in flow.calls.items():
        if isinstance(layer, nn.Linear) and layer in site.allowed and all(call.input for call in calls):
            inputs = tuple((call.input, call.with_gradients, call.autocast) for call in calls)
            alike[_repeated_block(findings.names[layer]), inputs, layer.weight.dtype].append(layer)
    groups = []
    for group in (group for group in alike.values() if len(group) > 1):
        obstacles = {layer: _obstacle(flow, layer) for layer in group}
        for layer, obstacle in obstacles.items():
            if obstacle:
                findings.leave(layer, obstacle)
        groups.append([layer for layer in group if not obstacles[layer]])
    return [group for group in groups if len(group) > 1]


def _repeated_block(name: str) -> tuple[str, ...]:
    """Every block's K and V may get the same text. Merged across blocks, all would be in memory at once."""
    parents = name.split(".")[:-1]
    return tuple(parents[: max((at + 1 for at, part in enumerate(parents) if part.isdecimal()), default=0)])


def _obstacle(flow: DataFlow, layer: nn.Linear) -> str | None:
    if flow.trains:
        return "the step computes gradients"
    held = dict(layer.named_parameters())
    if own_forward(layer, nn.Linear) or "weight" not in held or type(held["weight"]) is not nn.Parameter:
        return "it has a forward or a weight of its own making"
    if not flow.weights_are_private(layer):
        return "the step uses or changes its weights elsewhere"
    return None


def _piece(group: list[nn.Linear], layer: nn.Linear, input: Tensor) -> Any:
    return (
        merged(group)(input)
        .split([member.out_features for member in group], -1)[group.index(layer)]
        .contiguous()
    )


def _as_view(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    output = forward(*args, **kwargs)
    return torch.cat([output, output], -1).narrow(-1, 0, output.shape[-1])
