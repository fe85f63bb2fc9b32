"""Finding where channels_last goes."""

from typing import Any

from torch import nn

from ...protocol import Plan
from ..finding.findings import Settings
from ..finding.inference import findings_of
from ..finding.site import Site
from ..traits import LayerOptions
from .apply import reordered

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def find(site: Site, options: LayerOptions) -> Plan:
    found = findings_of(site, _CONVOLUTIONS, _judge)
    plan = found.plan("layers", "the step calls no 2-D or 3-D convolution")
    # The layers between the convolutions get their inputs in the new order too.
    plan["also_affects"] = [entry["layer"] for entry in site.outline["entries"]]
    return plan


def _judge(layer: Any, input: object) -> Settings | str:
    stored = layer.weight.stride()
    return "it is channels-last already" if stored == reordered(layer.weight.to("meta")).stride() else {}
