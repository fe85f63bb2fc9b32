"""Finding where folded_batch_norm goes."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, has_hooks, own_forward
from ..finding.flow import DataFlow, LayerCall, Seen, record
from ..finding.site import Site
from ..finding.trials import LayerSwap, draw, error_of, tried
from ..traits import LayerOptions
from .apply import exact_copy, folded, scale_and_shift

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FOLDABLE = (*_CONVOLUTIONS, nn.Linear)
_BatchNorm = nn.modules.batchnorm._BatchNorm


def find(site: Site, options: LayerOptions) -> Plan:
    findings, flow = LayerFindings(site), record(site)
    made_by = {
        call.output: call
        for layer, calls in flow.calls.items()
        for call in calls
        if isinstance(layer, _FOLDABLE) and call.output
    }
    norms: dict[nn.Module, nn.Module] = {}
    for norm, calls in flow.calls.items():
        feeding = [made_by.get(call.input) if call.input else None for call in calls]
        if not (isinstance(norm, _BatchNorm) or (feeding[0] and _may_be_a_norm(calls[0]))):
            continue
        if obstacle := _obstacle(flow, calls, feeding):
            findings.leave(norm, obstacle)
        elif feeding[0]:
            norms[feeding[0].layer] = norm
    swaps = [
        LayerSwap(layer, {}, partial(_run_folded, layer, norm), partial(_after, norm))
        for layer, norm in norms.items()
    ]
    for layer, outcome in tried(site, swaps).items():
        if isinstance(outcome, str):
            findings.leave(norms[layer], outcome)
        else:
            block, names = findings.block_of([layer, norms[layer]])
            findings.take(block, {"layer": names[0], "norm": names[1]}, [norms[layer]])
    return findings.plan("blocks", "the step calls no batch norm")


def _may_be_a_norm(call: LayerCall) -> bool:
    x, y, held = call.input, call.output, [*call.layer.parameters(), *call.layer.buffers()]
    if not (x and y and x.shape == y.shape and len(x.shape) > 1 and held):
        return False
    return all(tensor.numel() <= x.shape[1] for tensor in held) and _scales_and_shifts(call.layer, x)


@torch.no_grad()
def _scales_and_shifts(norm: nn.Module, x: Seen) -> bool:
    with suppress(Exception):
        ones = [1] * (len(x.shape) - 2)
        scale, shift = (tensor.view(-1, *ones) for tensor in scale_and_shift(norm, len(x.shape), x.shape[1]))
        drawn, trial = draw((3, x.shape[1], *[2] * len(ones))).double(), exact_copy(norm)
        return all(
            error_of(trial.forward(size * drawn), size * drawn * scale + shift) < 1e-5 for size in (1, 1e3)
        )
    return False


def _obstacle(flow: DataFlow, calls: list[LayerCall], feeding: list[LayerCall | None]) -> str | None:
    norm, x, first = calls[0].layer, calls[0].input, feeding[0]
    if isinstance(norm, _BatchNorm) and (norm.training or norm.running_mean is None):
        return "it uses the statistics of each batch, as it does in training mode"
    if flow.trains:
        return "the step computes gradients"
    if not (x and first):
        return "its input does not come straight from a convolution or a linear layer"
    layer: Any = first.layer
    made = flow.calls[layer]
    if len(made) != len(calls) or set(made) != set(feeding):
        return "it, or the layer before it, also serves elsewhere"
    if has_hooks(layer, norm):
        return "it, or the layer before it, has hooks"
    if own_forward(layer, *_FOLDABLE) or "forward" in vars(norm) or "weight" not in layer._parameters:
        return "it, or the layer before it, has a forward or a weight of its own making"
    if any(not call.input or len(call.input.shape) != layer.weight.dim() for call in calls):
        return "it normalises another axis than the outputs of the layer before it"
    if any(call.further_arguments for call in calls) or not _scales_and_shifts(norm, x):
        return "it does more than scale and shift each channel"
    for call in made:
        readers = {read.caller and read.caller.layer for read in flow.later_reads(call)}
        if (
            not readers
            or not readers <= set(norm.modules())
            or (call.output and call.output.memory in flow.kept)
        ):
            return "its input is also used elsewhere"
    if not flow.weights_are_private(layer) or not flow.weights_are_private(norm):
        return "the step uses or changes its weights, or those of the layer before it, elsewhere"
    return None


def _run_folded(layer: nn.Module, norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
    trial = copy.copy(layer)
    trial._parameters = dict(zip(("weight", "bias"), folded(layer, norm), strict=True))
    return type(layer).forward(trial, *args, **kwargs)


def _after(norm: nn.Module, output: Tensor) -> Any:
    # The step still needs the output, which the norm might overwrite.
    return norm.forward(output.clone())
