"""Finding the layers that decode, and choosing among them."""

from typing import Any

import torch
from torch import Tensor

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.findings import LayerFindings, Settings
from ..finding.inference import first_input, run_inference
from ..finding.site import Site
from ..int8_weights.apply import matrix_of
from ..int8_weights.find import linear_kinds, unfit, within_share
from ..int8_weights.kernel import FEW_ROWS
from ..runtime.inline import is_a2_or_later
from ..runtime.selecting import SERVED_BY
from . import Options
from .apply import GROUP, quantised

# torch's kernel packs this many outputs together, and the NPU's half as many.
_OUTPUTS = 16


def find(site: Site, options: Options) -> Plan:
    if site.device_kind == "npu" and not is_a2_or_later(torch.device(site.device)):
        raise NotApplied("int4 needs an Atlas A2 or a later card")
    outcomes: dict[Any, Settings | str] = {}

    def judge(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # It goes where any call has few rows, since a prompt's call has many.
        if outcomes.get(layer) != {}:
            outcomes[layer] = _obstacle(layer, first_input(args, kwargs)) or {}

    kinds, found = linear_kinds(site), LayerFindings(site)
    run_inference(site, [x for x in site.allowed if isinstance(x, kinds) and SERVED_BY not in vars(x)], judge)
    found.settle(outcomes)
    plan = found.plan("layers", "the step calls no linear layer")
    return within_share(site, plan, options.share, "int4", quantised)


def _obstacle(layer: Any, input: Tensor) -> str | None:
    if reason := unfit(layer, input):
        return reason
    outputs, inputs = matrix_of(layer).shape
    if outputs % _OUTPUTS or inputs % GROUP or inputs == GROUP:
        return f"the kernel needs a multiple of {_OUTPUTS} outputs, and of {GROUP} inputs"
    return f"its input always has over {FEW_ROWS} rows" if input.numel() > FEW_ROWS * inputs else None
