"""The guards: noticing, before each call of a model, that something has changed which a handle relies on.

A step leaves none of the model's Python objects in the processor's caches, so the cost is that of touching
them. The check therefore reads only the entries that matter, through flat lists and with no loop in Python.
Only a layer that differs is then looked at closely.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.hooks import RemovableHandle

from .assumptions import HOOKS, Basis, equal, only_observes, own_tensors, settings_of

Overlay = Mapping[nn.Module, Mapping[str, Any]]
"""The attributes that layers have only while a call of the model runs."""

_GLOBAL_HOOKS = [getattr(torch_modules, f"_global{kind}") for kind in HOOKS]
_TORCHS_ATTRIBUTES = {*vars(nn.Module()), "forward"} - {"training"}
# A longer list or dictionary is data, such as a vocabulary, and too slow to compare at each call.
_MOST_SETTINGS = 64
_version = attrgetter("_version")


@dataclass
class _Snapshot:
    holders: list[dict[str, Any]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    sized: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    sizes_in_call: list[int] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)
    contents: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def follow(self, holder: Any, keys: Sequence[str]) -> None:
        self.holders += [holder] * len(keys)
        self.keys += keys
        self.values += map(holder.get, keys)

    def follow_size(self, holder: Any, size: int, added_in_call: int = 0) -> None:
        self.sized.append(holder)
        self.sizes.append(size)
        self.sizes_in_call.append(size + added_in_call)

    def holds(self, in_call: bool) -> bool:
        return (
            equal(list(map(dict.get, self.holders, self.keys)), self.values)
            and list(map(len, self.sized)) == (self.sizes_in_call if in_call else self.sizes)
            and equal(self.containers, self.contents)
            and list(map(_version, self.tensors)) == self.versions
        )

    def has_state_of(self, other: "_Snapshot") -> bool:
        """Compare two snapshots of one layer, apart from its hooks and from `forward`, which comes first."""
        return equal(
            (self.keys, self.values[1:], self.contents), (other.keys, other.values[1:], other.contents)
        )


class Watch:
    """Follows the layers that some handles rely on."""

    def __init__(self, bases: Sequence[Basis], overlay: Overlay, names: Mapping[nn.Module, str]) -> None:
        self._bases, self._overlay, self._names = bases, overlay, names
        self._layers: dict[nn.Module, _Snapshot | None] = dict.fromkeys(
            layer for basis in bases for layer in basis.facts
        )
        self._whole: _Snapshot | None = None
        # Each new hook, of any layer, raises this number. That saves reading four dictionaries a layer.
        self._next_hook = -1
        self._broken: dict[nn.Module, str | None] = {}
        self._minds_hooks = any("hooks" in " ".join(facts) for b in bases for facts in b.facts.values())
        self.obstacle: str | None = None
        """Why the plain model must run."""
        self.first_stale: int | None = None
        """The number of the first handle that must be made anew."""

    def update(self, in_call: bool) -> bool:
        """Look at the model, and return whether one of its attributes has changed since the last look."""
        new_hooks = self._next_hook != RemovableHandle.next_id
        if not new_hooks and self._whole and self._whole.holds(in_call):
            return False
        self._next_hook, changed, overwritten = RemovableHandle.next_id, False, None
        for layer, before in self._layers.items():
            if before and before.holds(in_call) and not (new_hooks and any(map(vars(layer).get, HOOKS))):
                continue
            self._layers[layer] = now = self._snapshot(layer)
            changed |= bool(before and not now.has_state_of(before))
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
        bases, laid = [basis for basis in self._bases if layer in basis.facts], self._overlay.get(layer, {})
        assumed = {name for basis in bases for name in basis.facts[layer]}
        plain = {name: value for name, value in vars(layer).copy().items() if name not in laid}
        snapshot, keeps_state = _Snapshot(), any(basis.keeps_state for basis in bases)
        names = ["training"] * ("eval" in assumed) + list(settings_of(layer)) * ("settings" in assumed)
        if keeps_state:
            names = [name for name in plain if name not in _TORCHS_ATTRIBUTES]
            small = (plain[name] for name in names if type(plain[name]) in (dict, list))
            snapshot.containers = [container for container in small if len(container) <= _MOST_SETTINGS]
            snapshot.contents = [container.copy() for container in snapshot.containers]
        elif "weights" in assumed:
            names += [name for name in own_tensors(layer) if name in plain]
        snapshot.follow(vars(layer), ["forward", *names])
        if keeps_state or "settings" in assumed:
            snapshot.follow_size(vars(layer), len(plain), len(laid))
        if "layers" in assumed and (layer._modules or isinstance(layer, nn.Sequential | nn.ModuleList)):
            snapshot.follow(layer._modules, list(layer._modules))
            snapshot.follow_size(layer._modules, len(layer._modules))
        for held in (layer._parameters, layer._buffers) if "weights" in assumed else ():
            snapshot.follow(held, list(held))
        for hooks in filter(None, map(plain.get, HOOKS)):
            snapshot.follow_size(hooks, len(hooks))
        snapshot.tensors = [tensor for basis in bases for tensor in basis.tensors(layer)]
        snapshot.versions = list(map(_version, snapshot.tensors))
        return snapshot

    def _summarise(self) -> None:
        whole, shared = _Snapshot(), [hooks for hooks in _GLOBAL_HOOKS if hooks and self._minds_hooks]
        for hooks in shared:
            whole.follow_size(hooks, len(hooks))
        for part in filter(None, self._layers.values()):
            for name, items in vars(part).items():
                getattr(whole, name).extend(items)
        self._whole = whole
        reasons = (f"{self._name(layer)} {why}" for layer, why in self._broken.items() if why)
        hooked = not all(only_observes(hook) for hooks in shared for hook in hooks.values())
        self.obstacle = "a hook is registered for all modules" if hooked else next(reasons, None)

    def _name(self, layer: nn.Module) -> str:
        return self._names.get(layer) or type(layer).__name__
