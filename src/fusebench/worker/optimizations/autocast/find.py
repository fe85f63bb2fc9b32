"""Finding the calls that autocast goes round: the model's own, and none of the code before and after it."""

from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import NotApplied
from ...precision import dtype_name, products_by_dtype
from ...protocol import Plan
from ..finding.inference import RECORDS_GRADIENTS
from ..finding.layer_precision import (
    chosen,
    errors_at_output,
    in_16_bits,
    left_alone,
    products_of,
    savings,
    scores_of,
    time_saved_s,
)
from ..finding.places import shortened
from ..finding.site import Proof, Site
from . import Options
from .apply import DTYPES, lowered

NEVER_RAN = "no matrix product or convolution changed its precision"


def find(site: Site, options: Options) -> Plan:
    precision, entries = dtype_name(DTYPES[options.dtype]), site.entries(methods=True)
    step: dict[str, Any] = {"entries": entries, "device": site.device_kind, "dtype": options.dtype}
    if site.workload.module is None:
        step["cache"] = not _updates_weights(site)
    else:
        step["widen"] = not any(precision in entry["returns"] for entry in site.outline["entries"])
    targets = list(dict.fromkeys(layer for layer, _ in entries))
    plan: Plan = {"steps": [step], "targets": targets, "refused": [], "precision": precision}
    if options.share:
        scores = scores_of(site, f"autocast {options.dtype}", partial(_measure, site, DTYPES[options.dtype]))
        names = chosen(scores, options.share)
        step["exempt"] = shortened(site.module, [score.name for score in scores if score.name not in names])
        plan["refused"] = left_alone(scores, names, options.dtype)
    return plan


def _measure(site: Site, narrow: torch.dtype) -> tuple[dict[Any, float], dict[Any, float]]:
    if any(entry["gradients"] for entry in site.outline["entries"]):
        raise NotApplied(f"with a share {RECORDS_GRADIENTS}")
    lower = partial(lowered, site.device_kind, narrow, True)

    def saving_s(layer: Any, given: torch.Tensor) -> float:
        plain = partial(type(layer).forward, layer)
        # Under autocast a layer's input mostly comes in 16 bits already.
        narrowed = partial(lower(plain), given.to(narrow))
        return time_saved_s(partial(plain, given), narrowed, site.device_kind)

    layers = products_of(site)
    errors = errors_at_output(site, dict.fromkeys(layers, partial(in_16_bits, narrow)))
    return errors, savings(site, layers, saving_s)


def _updates_weights(site: Site) -> bool:
    updates: list[object] = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: updates.append(optimizer)):
        site.probe()
    return bool(updates)


def count(proof: Proof) -> int:
    name = dtype_name(DTYPES[proof.options.dtype])
    return max(0, products_by_dtype(proof.step)[name] - products_by_dtype(proof.step_without)[name])
