"""Finding where turned_temporal_conv goes."""

from torch import nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, own_forward
from ..finding.site import Site
from ..finding.trials import in_each_layout, tried
from ..traits import LayerOptions
from .apply import turned


def find(site: Site, options: LayerOptions) -> Plan:
    findings, swaps = LayerFindings(site), []
    for layer in site.allowed:
        if not isinstance(layer, nn.Conv2d) or not layer.kernel_size[0] > layer.kernel_size[1] == 1:
            continue
        if own_forward(layer, nn.Conv2d):
            findings.leave(layer, "it has a forward of its own")
        elif layer.padding_mode != "zeros":
            findings.leave(layer, "it does not pad with zeros")
        else:
            swaps += in_each_layout(layer, turned)
    findings.settle(tried(site, swaps, drawn=True))
    return findings.plan("layers", "the model has no convolution with a kernel of (k, 1)")
