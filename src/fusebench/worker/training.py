"""The gradients and the updates of a step that trains, by the names of its parameters."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .outputs import Named, plain_tensor, stride_for

GRADIENT = "the gradient of "
UPDATE = "the update of "
# Of one parameter, so that the check costs little whatever the model's size.
_MOST_VALUES = 1 << 15
_ROUNDINGS = 4


class Training:
    """Made before the first call. Without a module it looks at all those that the process holds."""

    def __init__(self, module: Any) -> None:
        import torch

        roots = [("", module)] if module is not None else list(_all_roots())
        named = [item for prefix, root in roots for item in root.named_parameters(prefix)]
        self._parameters = {
            name: tensor
            for name, tensor in named
            if type(tensor) is torch.nn.Parameter and tensor.is_floating_point() and not tensor.is_meta
        }
        # A norm's running statistics are trained too, and decide the model's output afterwards.
        self._parameters |= {
            name: buffer
            for prefix, root in roots
            for name, buffer in root.named_buffers(prefix)
            if name.endswith(("running_mean", "running_var")) and not buffer.is_meta
        }
        self._initial = {name: _sample(tensor) for name, tensor in self._parameters.items()}
        # Left by a warm-up in the factory, unless a step changes them.
        self._stale = {
            name: _sample(tensor.grad) for name, tensor in self._parameters.items() if tensor.grad is not None
        }
        self._gradients: dict[str, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the gradients as each optimiser does, since a step may clear them before it returns."""
        import torch
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        names = {id(tensor): name for name, tensor in self._parameters.items()}

        def take(optimizer: Any, *_: object) -> None:
            # A fused optimiser is handed gradients that are still scaled.
            scale = getattr(optimizer, "grad_scale", None)
            for group in optimizer.param_groups:
                for tensor in group["params"]:
                    if tensor.grad is not None and id(tensor) in names:
                        gradient = _sample(tensor.grad)
                        self._gradients[names[id(tensor)]] = (
                            gradient if scale is None else gradient / float(scale)
                        )

        def untraced(optimizer: Any, *_: object) -> None:
            # Making an optimiser has imported the compiler, which is too slow to import for every step.
            torch.compiler.disable(take)(optimizer)

        self._gradients = {}
        with register_optimizer_step_pre_hook(untraced):
            yield

    def taken(self) -> list[Named]:
        """Returns the last call's gradients and the updates since the first, if it trained anything."""
        import torch

        gradients, updates = [], []
        for name, tensor in self._parameters.items():
            gradient = self._gradients.get(name)
            if gradient is None and tensor.grad is not None:
                gradient = _sample(tensor.grad)
                gradient = (
                    None if name in self._stale and torch.equal(gradient, self._stale[name]) else gradient
                )
            gradients.append(Named(GRADIENT + name, _or_zero(gradient)))
            now, initial = _sample(tensor), self._initial[name]
            # Adding a small update to a weight rounds it to the weight's own last digit.
            slack = _ROUNDINGS * torch.finfo(tensor.dtype).eps * float(now.abs().max()) if now.numel() else 0
            update = now - initial if now.shape == initial.shape else None
            updates.append(Named(UPDATE + name, _or_zero(update), slack if math.isfinite(slack) else 0))
        found = gradients + updates
        return found if any(torch.is_tensor(named.value) for named in found) else []


def _or_zero(tensor: Any) -> Any:
    return tensor if tensor is not None and tensor.any() else 0


def _sample(tensor: Any) -> Any:
    flat = tensor.detach().to_dense().reshape(-1)
    return plain_tensor(flat[:: stride_for(len(flat), _MOST_VALUES)].cpu()).clone()


def _all_roots() -> Iterator[tuple[str, Any]]:
    import torch

    gc.collect()
    modules = [module for module in gc.get_objects() if issubclass(type(module), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    roots = [
        module
        for module in modules
        if id(module) not in inner and next(module.parameters(), None) is not None
    ]
    # The collector's order is not the same in every process, but the initial weights are.
    roots.sort(key=lambda root: (type(root).__name__, _signature(root)))
    seen: Counter[str] = Counter()
    for root in roots:
        kind = type(root).__name__
        seen[kind] += 1
        yield kind if seen[kind] == 1 else f"{kind}#{seen[kind]}", root


def _signature(module: Any) -> list[float]:
    import torch

    first = next(module.parameters())
    return _sample(first)[:8].tolist() if type(first) is torch.nn.Parameter and not first.is_meta else []
