"""Finding where packed_weights goes."""

from typing import Any

import torch
from torch import Tensor, nn

from ...protocol import Plan
from ..finding.findings import Settings, own_forward
from ..finding.inference import findings_of
from ..finding.site import Site
from ..runtime.inline import agree
from ..traits import LayerOptions
from .apply import Packed, computing_dtype, supported_dtypes

# Below this, the call itself costs more than the reordering.
_LEAST_VALUES = 128 * 128
_TOO_SMALL = "the weight is too small to gain"


def find(site: Site, options: LayerOptions) -> Plan:
    if site.device.startswith("npu"):
        found = findings_of(site, (nn.Linear,), _on_npu)
        return found.plan("layers", "the step calls no linear layer")
    found = findings_of(site, (nn.Linear, nn.Conv2d), _on_cpu)
    return found.plan("layers", "the step calls no linear layer or 2-D convolution")


def _on_npu(layer: Any, input: Tensor) -> Settings | str:
    if layer.weight.dtype not in (torch.float16, torch.bfloat16):
        return "FRACTAL_NZ is for 16-bit weights"
    return {} if layer.weight.numel() >= _LEAST_VALUES and min(layer.weight.shape) > 1 else _TOO_SMALL


def _on_cpu(layer: Any, input: Tensor) -> Settings | str:
    if own_forward(layer, nn.Linear, nn.Conv2d):
        return "it has a forward of its own"
    if layer.weight.numel() < _LEAST_VALUES:
        return _TOO_SMALL
    if (dtype := computing_dtype(layer.weight)) not in supported_dtypes():
        return f"oneDNN has no {dtype} on this processor"
    if isinstance(layer, nn.Conv2d) and (layer.padding_mode != "zeros" or isinstance(layer.padding, str)):
        return "its padding is not a number of zeros"
    if input.is_nested or input.dim() < (2 if isinstance(layer, nn.Linear) else 4):
        return "its input is not a plain batch"
    with torch.no_grad():
        expected, actual = layer.forward(input), Packed(layer).forward(input)
    if actual.is_contiguous() != expected.is_contiguous():
        return "its output would change its layout"
    return {} if agree(actual, expected) else "its result differs on the step's own input"
