"""The guards: whether a model is still as its handles assume, and whether their copied weights are current.

Before each call of the model, the dictionaries that hold its state are compared with copies, which Python
does without running any bytecode. Only a layer that differs is then looked at closely.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .handle import Assumption, Handle
from .patch import Patch
from .writes import count_writes

Overlay = Mapping[nn.Module, Mapping[str, Any]]
"""The attributes that layers have only while a call of the model runs."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_modules, f"_global{kind}") for kind in _HOOKS]
_SIMPLE = (bool, int, float, str, tuple)
_version = attrgetter("_version")


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's tensors by name, without those that a handle lays over them."""
    held = {**vars(layer), **layer._buffers, **layer._parameters}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def _only_observes(function: Any) -> bool:
    # transformers adds hooks for good when a call first asks for hidden states. They only collect outputs.
    collects = getattr(function, "__module__", None) == "transformers.utils.output_capturing"
    return collects or getattr(function, "only_observes", None) is function


def foreign_forward(layer: nn.Module) -> Any:
    """Return what someone else has put in place of the layer's `forward`, or None."""
    forward = vars(layer).get("forward")
    while isinstance(forward, Patch) or (forward and _only_observes(forward)):
        forward = forward.__wrapped__
    return None if forward is None or forward == MethodType(type(layer).forward, layer) else forward


def interceptors(layer: nn.Module) -> list[Any]:
    """Return the hooks and the wrapper that expect to see the layer's calls."""
    hooks = [hook for kind in _HOOKS for hook in getattr(layer, kind).values()]
    return [found for found in (*hooks, foreign_forward(layer)) if found and not _only_observes(found)]


def _settings(layer: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, _SIMPLE) and name != "training" and not name.startswith("_")
    }


def _weights(layer: nn.Module) -> object:
    held = layer._parameters.items()
    return {name: w if w is None else (type(w), w.shape, w.dtype, w.device) for name, w in held}


_READERS: dict[Assumption, tuple[Callable[[nn.Module], object], str]] = {
    "layers": (lambda layer: (type(layer), dict(layer._modules)), "had a layer replaced or added"),
    "settings": (_settings, "has other settings"),
    "weights": (_weights, "has weights of another type, shape or device"),
    "hooks": (interceptors, "has a new hook or wrapper"),
    "no hooks": (interceptors, "has a hook or a wrapper"),
    "no wrapper": (foreign_forward, "has a wrapper round its forward"),
    "eval": (attrgetter("training"), "is in training mode"),
}
_REQUIRED: dict[Assumption, object] = {"no hooks": [], "no wrapper": None, "eval": False}


def _equal(left: object, right: object) -> bool:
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
            if not _equal(read(layer), expected):
                return complaint
        return None

    def is_stale(self, layer: nn.Module) -> bool:
        now, sources = own_tensors(layer), self._sources.get(layer, {}).items()
        return any(now.get(name) is not t or t._version != self._versions[id(t)] for name, t in sources)

    def was_overwritten(self, layer: nn.Module) -> bool:
        return any(t._version != self._versions[id(t)] for t in self._derived.get(layer, ()))


@dataclass
class _Snapshot:
    live: list[Any]
    copies: tuple[list[Any], list[Any]]
    """As `live` is between calls, and as it is during one."""
    tensors: list[Tensor]
    versions: list[int]

    def holds(self, in_call: bool) -> bool:
        return _equal(self.live, self.copies[in_call]) and list(map(_version, self.tensors)) == self.versions


class Watch:
    """Follows the layers that some handles rely on."""

    def __init__(self, bases: Sequence[Basis], overlay: Overlay, names: Mapping[nn.Module, str]) -> None:
        self._bases, self._overlay, self._names = bases, overlay, names
        self._layers: dict[nn.Module, _Snapshot | None] = dict.fromkeys(
            layer for basis in bases for layer in basis.facts
        )
        self._whole: _Snapshot | None = None
        self._broken: dict[nn.Module, str | None] = {}
        self._minds_hooks = any("hooks" in " ".join(facts) for b in bases for facts in b.facts.values())
        self.obstacle: str | None = None
        """Why the plain model must run."""
        self.first_stale: int | None = None
        """The number of the first handle that must be made anew."""

    def update(self, in_call: bool) -> bool:
        """Look at the model, and return whether one of its attributes has changed since the last look."""
        if self._whole and self._whole.holds(in_call):
            return False
        changed, overwritten = False, None
        for layer, before in self._layers.items():
            if before and before.holds(in_call):
                continue
            self._layers[layer] = now = self._snapshot(layer)
            changed |= bool(before and not _equal(_values(before), _values(now)))
            self._broken[layer] = next(filter(None, (basis.broken(layer) for basis in self._bases)), None)
            for number, basis in enumerate(self._bases[: self.first_stale]):
                overwritten = layer if basis.was_overwritten(layer) else overwritten
                if overwritten is layer or basis.is_stale(layer):
                    self.first_stale = number
                    break
        self._summarise()
        if overwritten is not None:
            raise RuntimeError(
                f"A weight of {self._name(overwritten)} was written to while the model ran. That reached "
                "only the optimised copy. Change weights between calls, or with load_state_dict."
            )
        return changed

    def _snapshot(self, layer: nn.Module) -> _Snapshot:
        laid = self._overlay.get(layer, {})
        plain = {name: value for name, value in vars(layer).copy().items() if name not in laid}
        held: list[Any] = [
            layer._modules,
            layer._parameters,
            layer._buffers,
            *(plain[kind] for kind in _HOOKS),
        ]
        held += [value for name, value in plain.items() if type(value) in (dict, list) and name[0] != "_"]
        copies = [dict(value) if isinstance(value, dict) else list(value) for value in held]
        tensors = [tensor for basis in self._bases for tensor in basis.tensors(layer)]
        both = [plain, *copies], [{**plain, **laid}, *copies]
        return _Snapshot([vars(layer), *held], both, tensors, list(map(_version, tensors)))

    def _summarise(self) -> None:
        shared = _GLOBAL_HOOKS if self._minds_hooks else []
        whole = _Snapshot(list(shared), (list(map(dict, shared)), list(map(dict, shared))), [], [])
        for part in filter(None, self._layers.values()):
            whole.live += part.live
            whole.copies[0].extend(part.copies[0])
            whole.copies[1].extend(part.copies[1])
            whole.tensors += part.tensors
            whole.versions += part.versions
        self._whole = whole
        reasons = (f"{self._name(layer)} {why}" for layer, why in self._broken.items() if why)
        hooked = not all(_only_observes(hook) for hooks in shared for hook in hooks.values())
        self.obstacle = "a hook is registered for all modules" if hooked else next(reasons, None)

    def _name(self, layer: nn.Module) -> str:
        return self._names.get(layer) or type(layer).__name__


def _values(snapshot: _Snapshot) -> list[Any]:
    """Return what a layer holds, apart from its hooks and wrappers."""
    return [
        {name: value for name, value in held.items() if not callable(value)} if type(held) is dict else held
        for held in snapshot.copies[0]
    ]
