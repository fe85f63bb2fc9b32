"""Finding where fused_optimizer goes."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.site import Proof, Site
from ..traits import NoOptions
from .apply import can_fuse

# AdamW first, since it is an Adam too.
_KERNELS = {
    torch.optim.AdamW: "_fused_adamw_",
    torch.optim.Adam: "_fused_adam_",
    torch.optim.SGD: "_fused_sgd_",
    torch.optim.Adagrad: "_fused_adagrad_",
}
_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}


def find(site: Site, options: NoOptions) -> Plan:
    ours = {id(weight) for weight in site.module.parameters()}
    faults: list[str] = []

    def note(optimizer: Any, *_: object) -> None:
        groups = [group for group in optimizer.param_groups if ours & set(map(id, group["params"]))]
        faults.extend(_fault(optimizer, group, site.device_kind) for group in groups)

    if site.workload.may_train:
        with register_optimizer_step_pre_hook(note):
            site.probe()
    if not faults:
        raise NotApplied("no optimiser of torch updates the model in a step")
    if fault := next(filter(None, faults), None):
        raise NotApplied(fault)
    return {"steps": [{}], "targets": [], "refused": []}


def _fault(optimizer: Any, group: dict[str, Any], device: str) -> str:
    name = type(optimizer).__name__
    kernel = next((kernel for kind, kernel in _KERNELS.items() if isinstance(optimizer, kind)), None)
    if group.get("fused"):
        return f"{name} is fused already"
    if not (kernel and can_fuse(group)):
        return f"torch has no fused form of {name} with these settings"
    # torch_npu would copy every parameter to the host for an operator that it lacks.
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{kernel}", _DISPATCH_KEYS[device]):
        return f"this torch has no {kernel} for {device}"
    return ""


def count(proof: Proof) -> int:
    return proof.rise_of("groups")
