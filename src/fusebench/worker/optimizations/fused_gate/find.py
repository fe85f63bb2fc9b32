"""Finding where fused_gate goes."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, Settings, has_hooks
from ..finding.flow import DataFlow, LayerCall, Seen, record
from ..finding.site import Site
from ..finding.swapping import swapped_forwards
from ..finding.trials import LayerSwap, draw, error_of, tried
from ..traits import LayerOptions
from .apply import fused
from .kernel import ACTIVATIONS, activated

_ROWS = 64
_NPU_GATES = ("npu_swiglu", "npu_geglu", "npu_gelu_mul")
_INLINE = "its gate is one part of a longer forward. For Sana's convolutional one, use fused_conv_gate"


def find(site: Site, options: LayerOptions) -> Plan:
    findings, flow = LayerFindings(site), record(site)
    gating, swaps = _gating_layers(flow), []
    for block, calls in flow.calls.items():
        operator = flow.fused_operator(block, _NPU_GATES)
        found = f"it is already fused, by {operator}" if operator else _recognised(calls[0])
        if isinstance(found, dict):
            for settings in (found, found | {"cast": True}):
                mode = {"training": True} if block.training else {}
                swaps.append(LayerSwap(block, settings | mode, fused(block, **settings).forward))
        elif found or block in gating:
            findings.leave(block, found or _INLINE)
    findings.settle(tried(site, swaps))
    return findings.plan("blocks", "the step has no gated MLP")


def _gating_layers(flow: DataFlow) -> set[nn.Module]:
    """Return the layers whose own code multiplies by an activation's output."""
    return {
        read.caller.layer
        for reads in flow.reads.values()
        for read in reads
        if read.caller
        and read.operator.rstrip("_") == "mul"
        and flow.writers.get((read.tensor.memory, read.tensor.writes), "").rstrip("_") in ("silu", "gelu")
    }


def _has_weights(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None


def _recognised(call: LayerCall) -> Settings | str | None:
    """Return its settings, or why it is left alone. None if it does not have the shape of a gated MLP."""
    block, x = call.layer, call.input
    weighted = [inner for inner in call.inner if _has_weights(inner.layer)]
    sources = [inner for inner in weighted if inner.input == x]
    rest = [inner for inner in weighted if inner.input != x]
    if not (x and x.shape and 1 <= len(sources) <= 2 and len(rest) <= 1):
        return None
    hidden = rest[0].input if rest else call.output
    if not (hidden and hidden.shape) or call.further_arguments:
        return None
    shape = (*hidden.shape[:-1], hidden.shape[-1] * (3 - len(sources)))
    names = {layer: name for name, layer in block.named_modules()}
    layers = [inner.layer for inner in weighted]
    if any(not inner.output or inner.output.shape != shape for inner in sources):
        return None
    if len(set(layers)) < len(layers) or not names.keys() >= set(layers):
        return None
    skipped = [inner.layer for inner in call.inner if inner not in weighted]
    if rest and has_hooks(*(inner for layer in skipped for inner in layer.modules())):
        return "its activation has hooks, which would no longer run"
    gate = _gate(block, x, shape[-1], [inner.layer for inner in sources], [inner.layer for inner in rest])
    if not gate:
        return "on test inputs it is not a plain SiLU or GELU gate" if rest else None
    if "forward" in vars(block) or has_hooks(*skipped):
        return "its forward is already replaced, or its activation has hooks"
    activation, gate_first = gate
    order = [names[inner.layer] for inner in sources]
    settings: Settings = {"activation": activation, "layers": order if gate_first else order[::-1]}
    return (
        settings
        | ({"down": names[rest[0].layer]} if rest else {})
        | ({} if gate_first or len(sources) == 2 else {"gate_first": False})
    )


@torch.no_grad()
def _gate(
    block: nn.Module, x: Seen, width: int, sources: list[nn.Module], down: list[nn.Module]
) -> tuple[str, bool] | None:
    """Return the activation, and whether the first values are the gate.

    Real values may be too small to tell one activation from another, or too coarse in 16 bits. The expected
    values come from the CPU, since an NPU by default computes both forms of GELU with tanh.
    """
    rows = (*[1] * (len(x.shape) - 2), _ROWS)[-len(x.shape) + 1 :] if len(x.shape) > 1 else ()
    errors = dict.fromkeys(
        ((activation, first) for activation in ACTIVATIONS for first in (True, False)), 0.0
    )
    with suppress(Exception):
        # The larger values show any clipping.
        for scale in (2, 50):
            given = [scale * draw((*rows, width), seed) for seed in range(len(sources))]
            stubs = [
                (layer, _giving(tensor.to(x.device))) for layer, tensor in zip(sources, given, strict=True)
            ]
            with swapped_forwards([*stubs, *((layer, lambda hidden: hidden) for layer in down)]):
                actual = block.forward(draw((*rows, x.shape[-1]), 2).to(x.device)).cpu()
            halves = given if len(given) == 2 else given[0].chunk(2, -1)
            for activation, first in errors:
                gate, up = halves if first else halves[::-1]
                expected = (activated(gate, activation) * up).to(actual.dtype)
                errors[activation, first] += error_of(actual.view(expected.shape), expected)
        best = min(errors, key=errors.__getitem__)
        if errors[best] < max(2e-5, torch.finfo(actual.dtype).eps / 4):
            return best
    return None


def _giving(values: Tensor) -> Any:
    return lambda *args, **kwargs: values.clone()
