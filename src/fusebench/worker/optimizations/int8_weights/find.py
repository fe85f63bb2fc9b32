"""Finding where int8_weights goes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding import layer_precision
from ..finding.findings import Settings, own_forward
from ..finding.generating import can_generate
from ..finding.inference import findings_of
from ..finding.places import shortened
from ..finding.site import Site
from ..runtime.assumptions import foreign_forward
from ..runtime.handle import Call
from ..runtime.inline import FLOATS, is_a2_or_later
from ..runtime.outline import pattern_of
from ..runtime.selecting import select
from . import Options
from .apply import is_conv1d, quantised

_LEAST_VALUES = 128 * 128
# Layers that see so few rows make timestep embeddings and modulation: cheap, and every token depends on them.
_FEW_ROWS = 16
_LONGEST_NPU_AXIS = 65535
# Relative L2. Values without outliers lose about 1%.
_MOST_ERROR = 0.05


def find(site: Site, options: Options) -> Plan:
    settings = {"weights_only": True} if options.weights_only else {}
    if site.device_kind == "npu" and not is_a2_or_later(torch.device(site.device)):
        raise NotApplied("int8 needs an Atlas A2 or a later card")
    in_int8 = cache(partial(quantised, weights_only=options.weights_only))
    # A language model's first token upsets single layers to no effect. Its own gate judges it, by `share`.
    is_trusted = options.weights_only and _generates(site)
    found = findings_of(site, linear_kinds(site), partial(_judge, settings, in_int8, is_trusted))
    plan = found.plan("layers", "the step calls no linear layer")
    precision = "int8 weights" if settings else "int8"
    return within_share(site, plan, options.share, precision, lambda layer: lambda _, x: in_int8(layer)(x))


def _generates(site: Site) -> bool:
    return any(map(can_generate, site.module.modules()))


def linear_kinds(site: Site) -> tuple[type[nn.Module], ...]:
    return nn.Linear, *{type(layer) for layer in site.allowed if is_conv1d(layer)}


def unfit(layer: Any, input: Tensor) -> str | None:
    """Say why no quantised kernel can stand in for a layer, if none can."""
    is_plain = is_conv1d(layer) or type(layer).forward is nn.Linear.forward
    if not is_plain or foreign_forward(layer):
        return "it has a forward of its own"
    if type(layer.weight) is not nn.Parameter or layer.weight.dtype not in FLOATS or input.is_nested:
        return "it does not take a plain tensor of fp32, fp16 or bf16"
    if layer.weight.numel() < _LEAST_VALUES:
        return "the weight is too small to gain"
    if input.device.type == "npu" and max(layer.weight.shape) > _LONGEST_NPU_AXIS:
        return f"the NPU's operator takes no axis over {_LONGEST_NPU_AXIS}"
    return None


@torch.no_grad()
def _judge(
    settings: Settings, in_int8: Callable[[Any], Call], is_trusted: bool, layer: Any, input: Tensor
) -> Settings | str:
    if own_forward(layer, type(layer) if is_conv1d(layer) else nn.Linear):
        return "it has a forward of its own"
    if reason := unfit(layer, input):
        return reason
    if not settings and input.numel() <= _FEW_ROWS * input.shape[-1]:
        return f"its input has at most {_FEW_ROWS} rows"
    if is_trusted:
        return settings
    expected = layer.forward(input).float()
    if (in_int8(layer)(input).float() - expected).norm() <= _MOST_ERROR * expected.norm():
        return settings
    return f"int8 changes its output by over {_MOST_ERROR:.0%}"


def within_share(
    site: Site, plan: Plan, share: float | None, precision: str, lowered: Callable[[Any], Call]
) -> Plan:
    """Keep a plan to the layers that give this share of its saving, for the least error.

    `lowered(layer)` takes the layer's present call and its input.
    """
    if not share:
        return plan
    (step,) = plan["steps"]

    def measure() -> tuple[dict[Any, float], dict[Any, float]]:
        arounds = {layer: lowered(layer) for layer in select(site.module, step["layers"])}
        forwards = {layer: layer.forward for layer in arounds}

        def saving_s(layer: Any, input: Tensor) -> float:
            plain = partial(type(layer).forward, layer, input)
            after = partial(arounds[layer], forwards[layer], input)
            return layer_precision.time_saved_s(plain, after, site.device_kind)

        distance = _root_of_kl if _generates(site) else layer_precision.relative_l2
        errors = layer_precision.errors_at_output(site, arounds, distance)
        return errors, layer_precision.savings(site, list(arounds), saving_s)

    scores = layer_precision.scores_of(site, precision, measure)
    names = _alike_together(scores, share) if _generates(site) else layer_precision.chosen(scores, share)
    return {
        "steps": [step | {"layers": shortened(site.module, names)}],
        "targets": names,
        "refused": [*plan["refused"], *layer_precision.left_alone(scores, names, precision)],
    }


def _alike_together(scores: Sequence[layer_precision.LayerScore], share: float) -> list[str]:
    """Choose a layer in all blocks or in none, so that the blocks still share their compiled code."""
    groups = defaultdict(list)
    for score in scores:
        groups[pattern_of(score.name)].append(score)
    joined = [
        layer_precision.LayerScore(
            pattern, math.hypot(*(each.error for each in alike)), sum(each.saving_s for each in alike)
        )
        for pattern, alike in groups.items()
    ]
    return [score.name for pattern in layer_precision.chosen(joined, share) for score in groups[pattern]]


def _root_of_kl(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """A language model is judged by its probabilities. The root adds as squares, as an error must."""
    total = 0.0
    for ours, theirs in zip(actual, expected, strict=False):
        if ours.shape != theirs.shape:
            return math.inf
        ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
        total += float((theirs.exp() * (theirs - ours)).masked_fill(theirs.isinf(), 0).sum(-1).mean())
    return math.sqrt(abs(total))
