"""Finding the calls that autocast goes round: the model's own, and none of the code before and after it."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...precision import dtype_name, products_by_dtype
from ...protocol import Plan
from ..finding.site import Proof, Site
from . import Options
from .apply import DTYPES

NEVER_RAN = "no matrix product or convolution changed its precision"


def find(site: Site, options: Options) -> Plan:
    precision, entries = dtype_name(DTYPES[options.dtype]), site.entries(methods=True)
    step: dict[str, Any] = {"entries": entries, "device": site.device_kind, "dtype": options.dtype}
    if site.workload.module is None:
        step["cache"] = not _updates_weights(site)
    else:
        step["widen"] = not any(precision in entry["returns"] for entry in site.outline["entries"])
    targets = list(dict.fromkeys(layer for layer, _ in entries))
    return {"steps": [step], "targets": targets, "refused": [], "precision": precision}


def _updates_weights(site: Site) -> bool:
    updates: list[object] = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: updates.append(optimizer)):
        site.probe()
    return bool(updates)


def count(proof: Proof) -> int:
    name = dtype_name(DTYPES[proof.options.dtype])
    return max(0, products_by_dtype(proof.step)[name] - products_by_dtype(proof.step_without)[name])
