"""Let the optimisers that train this model update all its parameters in one fused kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..runtime.handle import Handle


def apply(module: nn.Module) -> Handle:
    """The optimiser may be made before or after this call. Between its steps, its settings are its own."""
    handle = Handle()
    handle.contexts.append(_Fuser(module, handle).fusing)
    return handle


class _Fuser:
    def __init__(self, module: nn.Module, handle: Handle) -> None:
        self._ours, self._counts = set(module.parameters()), handle.counts
        self._optimizers: WeakSet[Any] = WeakSet()
        self._changed: dict[Any, list[tuple[dict[str, Any], dict[str, Any]]]] = {}

    @contextmanager
    def fusing(self) -> Iterator[None]:
        self._move_counters(fused=True)
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield
        self._move_counters(fused=False)

    def _groups(self, optimizer: Any) -> list[dict[str, Any]]:
        return [g for g in optimizer.param_groups if can_fuse(g) and not self._ours.isdisjoint(g["params"])]

    def _before(self, optimizer: Any, *_: object) -> None:
        # A step that raised has left them changed.
        self._after(optimizer)
        self._optimizers.add(optimizer)
        self._move_counters(fused=True)
        groups = self._groups(optimizer)
        self._changed[optimizer] = [
            (group, {key: group[key] for key in ("fused", "foreach")}) for group in groups
        ]
        for group in groups:
            group.update(fused=True, foreach=False)
        self._counts["groups"] += len(groups)

    def _after(self, optimizer: Any, *_: object) -> None:
        for group, settings in self._changed.pop(optimizer, ()):
            group.update(settings)

    def _move_counters(self, fused: bool) -> None:
        """The fused kernel counts its steps on the device, and the others on the host."""
        for optimizer in self._optimizers:
            for group in self._groups(optimizer):
                for weight in group["params"]:
                    if torch.is_tensor(step := optimizer.state.get(weight, {}).get("step")):
                        on_device = fused or group.get("capturable")
                        optimizer.state[weight]["step"] = step.to(weight.device if on_device else "cpu")


def can_fuse(group: dict[str, Any]) -> bool:
    if group.get("fused", True) or group.get("differentiable") or "foreach" not in group:
        return False
    # torch_npu's fused SGD raises without momentum.
    if group.get("momentum") == 0 and any(w.device.type == "npu" for w in group["params"]):
        return False
    return all(w.is_floating_point() and not getattr(w.grad, "is_sparse", False) for w in group["params"])
