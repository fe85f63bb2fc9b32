"""Finding where fused_conv_gate goes."""

from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, Settings, has_hooks, own_forward
from ..finding.flow import LayerCall, record
from ..finding.site import Site
from ..finding.trials import LayerSwap, tried
from ..runtime.unsupported import Unsupported
from ..traits import LayerOptions
from .apply import ConvGate, fused

_TAKES = {3: "tokens", 4: "images", 5: "frames"}


def find(site: Site, options: LayerOptions) -> Plan:
    findings, swaps = LayerFindings(site), []
    for block, (call, *_) in record(site, operators=False).calls.items():
        layers = _convolutions(call)
        # The smallest module that calls them all is the block.
        if not layers or not call.input or any(_convolutions(inner) for inner in call.inner):
            continue
        names = {layer: name for name, layer in block.named_modules()}
        if obstacle := _obstacle(call, layers):
            findings.leave(block, obstacle)
            continue
        for gate_first, channels_first in product((False, True), repeat=2):
            flags = {"gate_first": gate_first, "channels_first": channels_first}
            settings: Settings = {
                "layers": [names[layer] for layer in layers],
                "takes": _TAKES[len(call.input.shape)],
            }
            settings |= {flag: True for flag, on in flags.items() if on}
            mode = {"training": True} if block.training else {}
            swaps.append(
                LayerSwap(block, settings | mode, partial(_without_fallback, fused(block, **settings)))
            )
    findings.settle(tried(site, swaps, drawn=True))
    return findings.plan("blocks", "the step has no gated convolutional block")


def _convolutions(call: LayerCall) -> list[nn.Conv2d]:
    """Return those that it calls, if their shapes are those of such a block."""
    layers = [inner.layer for inner in call.descendants() if isinstance(inner.layer, nn.Conv2d)]
    if len(layers) not in (3, 4):
        return []
    expand, depthwise, project = layers[:3]
    pointwise = all(layer.kernel_size == (1, 1) and layer.groups == 1 for layer in (expand, project))
    halved = expand.out_channels == depthwise.groups == depthwise.out_channels == 2 * project.in_channels
    return layers if pointwise and halved else []


def _obstacle(call: LayerCall, layers: list[nn.Conv2d]) -> str | None:
    block = call.layer
    if not call.input or len(call.input.shape) not in _TAKES or not set(layers) <= set(block.modules()):
        return "its input or its layers are not laid out as Sana's are"
    if "forward" in vars(block) or any(own_forward(layer, nn.Conv2d) for layer in layers):
        return "it, or one of its convolutions, has a forward of its own"
    if has_hooks(*(inner.layer for inner in call.descendants())):
        return "its layers have hooks, which would no longer run"
    return None


def _without_fallback(swap: ConvGate, *args: Any, **kwargs: Any) -> Tensor:
    x, *further = [*args, *kwargs.values()]
    if swap.as_frames(x, further) is None:
        raise Unsupported("it takes further arguments than its input and the sizes of that")
    return swap.forward(*args, **kwargs)
