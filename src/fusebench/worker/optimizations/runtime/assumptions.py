"""What a handle assumes of a model's layers, and which weights it has copied."""

import zlib
from collections.abc import Callable, Collection
from operator import attrgetter
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .handle import Assumption, Handle
from .patch import Patch
from .writes import count_writes

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SIMPLE = (bool, int, float, str, tuple)


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's tensors by name, without those that a handle lays over them."""
    held = {**vars(layer), **layer._buffers, **layer._parameters}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def only_observes(function: Any) -> bool:
    # transformers adds hooks for good when a call first asks for hidden states. They only collect outputs.
    collects = getattr(function, "__module__", None) == "transformers.utils.output_capturing"
    return collects or getattr(function, "only_observes", None) is function


def foreign_forward(layer: nn.Module) -> Any:
    """Return what someone else has put in place of the layer's `forward`, or None."""
    forward = vars(layer).get("forward")
    while isinstance(forward, Patch) or (forward and only_observes(forward)):
        forward = forward.__wrapped__
    return None if forward is None or forward == MethodType(type(layer).forward, layer) else forward


def interceptors(layer: nn.Module) -> list[Any]:
    """Return the hooks and the wrapper that expect to see the layer's calls."""
    hooks = [hook for kind in HOOKS for hook in getattr(layer, kind).values()]
    return [found for found in (*hooks, foreign_forward(layer)) if found and not only_observes(found)]


def settings_of(layer: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, _SIMPLE) and name != "training" and not name.startswith("_")
    }


def kind_of(layer: nn.Module) -> str:
    """Return the layer's class, with a checksum of those settings that are no sizes."""
    settings = sorted(item for item in settings_of(layer).items() if isinstance(item[1], bool | float | str))
    return f"{type(layer).__name__}:{zlib.crc32(repr(settings).encode()):08x}"


def _weights(layer: nn.Module) -> object:
    held = layer._parameters.items()
    return {name: w if w is None else (type(w), w.shape, w.dtype, w.device) for name, w in held}


_READERS: dict[Assumption, tuple[Callable[[nn.Module], object], str]] = {
    "layers": (lambda layer: (type(layer), dict(layer._modules)), "had a layer replaced or added"),
    "settings": (settings_of, "has other settings"),
    "weights": (_weights, "has weights of another type, shape or device"),
    "hooks": (interceptors, "has a new hook or wrapper"),
    "no hooks": (interceptors, "has a hook or a wrapper"),
    "no wrapper": (foreign_forward, "has a wrapper round its forward"),
    "eval": (attrgetter("training"), "is in training mode"),
}
_REQUIRED: dict[Assumption, object] = {"no hooks": [], "no wrapper": None, "eval": False}


def equal(left: object, right: object) -> bool:
    try:
        return left == right
    except (RuntimeError, ValueError):
        # Two arrays that are not the same object.
        return False


class Basis:
    """What one handle was made from."""

    def __init__(self, handle: Handle, root: nn.Module, state: Collection[tuple[nn.Module, str]]) -> None:
        # The root's own hooks and wrappers run outside all changes.
        self.facts = {
            layer: {
                name: _REQUIRED[name] if name in _REQUIRED else _READERS[name][0](layer)
                for name in assumed
                if layer is not root or not name.endswith("hooks")
            }
            for layer, assumed in handle.assumptions.items()
        }
        self.keeps_state = bool(handle.resets)
        self._sources = {
            layer: {
                name: tensor
                for name, tensor in own_tensors(layer).items()
                if (name in names if names else (layer, name) not in state)
            }
            for layer, names in handle.copied.items()
        }
        self._derived = {
            layer: [value for value in values.values() if isinstance(value, Tensor)]
            for layer, values in handle.attributes.items()
        }
        count_writes(self, [tensor for layer in self._sources for tensor in self.tensors(layer)])
        self._versions = {id(t): t._version for layer in self._sources for t in self.tensors(layer)}

    def tensors(self, layer: nn.Module) -> list[Tensor]:
        return [*self._sources.get(layer, {}).values(), *self._derived.get(layer, ())]

    def broken(self, layer: nn.Module) -> str | None:
        """Say which assumption does not hold of the layer, if any."""
        for name, expected in self.facts.get(layer, {}).items():
            read, complaint = _READERS[name]
            if not equal(read(layer), expected):
                return complaint
        return None

    def is_stale(self, layer: nn.Module) -> bool:
        now, sources = own_tensors(layer), self._sources.get(layer, {}).items()
        return any(now.get(name) is not t or t._version != self._versions[id(t)] for name, t in sources)

    def was_overwritten(self, layer: nn.Module) -> bool:
        return any(t._version != self._versions[id(t)] for t in self._derived.get(layer, ()))
