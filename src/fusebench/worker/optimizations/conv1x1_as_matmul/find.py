"""Finding where conv1x1_as_matmul goes."""

from typing import Any

from torch import nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, own_forward
from ..finding.site import Site
from ..finding.trials import in_each_layout, tried
from ..traits import LayerOptions
from .apply import as_matmul

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def find(site: Site, options: LayerOptions) -> Plan:
    findings, swaps = LayerFindings(site), []
    for layer in site.allowed:
        if not isinstance(layer, _CONVOLUTIONS) or set(layer.kernel_size) != {1}:
            continue
        if obstacle := _obstacle(layer):
            findings.leave(layer, obstacle)
        else:
            swaps += in_each_layout(layer, as_matmul)
    findings.settle(tried(site, swaps))
    return findings.plan("layers", "the model has no 1x1 convolution")


def _obstacle(layer: Any) -> str | None:
    if own_forward(layer, *_CONVOLUTIONS):
        return "it has a forward of its own"
    if layer.groups != 1:
        return f"it has {layer.groups} groups"
    if not isinstance(layer.padding, str) and any(layer.padding):
        return "it pads its input"
    return None
