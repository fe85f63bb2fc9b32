"""Finding where int8_weights goes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.findings import Settings, own_forward
from ..finding.inference import findings_of
from ..finding.site import Site
from ..runtime.inline import FLOATS, is_a2_or_later
from . import Options
from .apply import quantised

_LEAST_VALUES = 128 * 128
# Layers that see so few rows make timestep embeddings and modulation: cheap, and every token depends on them.
_FEW_ROWS = 16
_LONGEST_NPU_AXIS = 65535
# Relative L2. Values without outliers lose about 1%.
_MOST_ERROR = 0.05


def find(site: Site, options: Options) -> Plan:
    on_npu = site.device.startswith("npu")
    settings = {"weights_only": True} if options.weights_only else {}
    if on_npu and settings:
        raise NotApplied("weights_only has no form for an NPU")
    if on_npu and not is_a2_or_later(torch.device(site.device)):
        raise NotApplied("npu_dynamic_quant needs an Atlas A2 or a later card")
    found = findings_of(site, (nn.Linear,), partial(_judge, on_npu, settings))
    return found.plan("layers", "the step calls no linear layer")


@torch.no_grad()
def _judge(on_npu: bool, settings: Settings, layer: Any, input: Tensor) -> Settings | str:
    if own_forward(layer, nn.Linear):
        return "it has a forward of its own"
    if layer.weight.dtype not in FLOATS or input.is_nested:
        return "it does not take a plain tensor of fp32, fp16 or bf16"
    if layer.weight.numel() < _LEAST_VALUES:
        return "the weight is too small to gain"
    if not settings and input.numel() <= _FEW_ROWS * layer.in_features:
        return f"its input has at most {_FEW_ROWS} rows"
    if on_npu and max(layer.weight.shape) > _LONGEST_NPU_AXIS:
        return f"npu_quant_matmul takes no axis over {_LONGEST_NPU_AXIS}"
    trial = quantised(layer, bool(settings))
    expected = layer.forward(input).float()
    if (trial(input).float() - expected).norm() <= _MOST_ERROR * expected.norm():
        return settings
    return f"int8 changes its output by over {_MOST_ERROR:.0%}"
