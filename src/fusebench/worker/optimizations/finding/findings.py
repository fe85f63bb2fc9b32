"""Collects where a change goes and what it leaves alone, and writes both as a plan."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from ...errors import NotApplied
from ...protocol import Plan
from ..runtime.selecting import named_layers
from .places import shortened
from .site import Site

Settings = dict[str, Any]
"""Literal keyword arguments of an entry's `apply`."""

_MOST_REASONS = 3


class LayerFindings:
    def __init__(self, site: Site) -> None:
        self.root, self._allowed = site.module, site.allowed
        self.names = {layer: name for name, layer in named_layers(self.root)}
        self._places: dict[str, list[str]] = defaultdict(list)
        self._targets: list[str] = []
        self._left: dict[tuple[str, str], list[str]] = defaultdict(list)

    def take(self, place: nn.Module, settings: Settings, targets: Iterable[nn.Module] | None = None) -> None:
        changed = [place] if targets is None else list(targets)
        if all(layer in self._allowed for layer in changed):
            self._places[json.dumps(settings)].append(self.names[place])
            self._targets += [self.names[layer] for layer in changed]

    def leave(self, layer: nn.Module, why: str) -> None:
        if layer in self._allowed:
            self._left[type(layer).__name__, why].append(self.names[layer])

    def settle(self, outcomes: dict[nn.Module, Settings | str]) -> None:
        for layer, outcome in outcomes.items():
            if isinstance(outcome, str):
                self.leave(layer, outcome)
            else:
                self.take(layer, outcome)

    def block_of(self, layers: Iterable[nn.Module]) -> tuple[nn.Module, list[str]]:
        """Return the smallest module that holds all of several layers, and their names within it."""
        paths = [self.names[layer].split(".") for layer in layers]
        depth = 0
        while all(len(path) > depth + 1 and path[depth] == paths[0][depth] for path in paths):
            depth += 1
        return self.root.get_submodule(".".join(paths[0][:depth])), [".".join(path[depth:]) for path in paths]

    def plan(self, key: str, absent: str) -> Plan:
        """Return a plan with one step for each set of settings, with its places under `key`."""
        refused = [
            f"{len(names)} x {kind} left alone{_example(names)}: {why}"
            for (kind, why), names in self._left.items()
        ]
        if not self._places:
            raise NotApplied("; ".join(refused[:_MOST_REASONS]) or absent)
        steps = [
            {key: shortened(self.root, names), **json.loads(settings)}
            for settings, names in self._places.items()
        ]
        return {"steps": steps, "targets": self._targets, "refused": refused}


def _example(names: list[str]) -> str:
    return f" ({'such as ' if len(names) > 1 else ''}{names[0]})" if names[0] else ""


def own_forward(layer: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Return whether it is one of torch's `kinds`, but does not compute as that class does."""
    plain = next(kind for kind in kinds if isinstance(layer, kind))
    return any(
        method in vars(layer) or getattr(type(layer), method, None) is not getattr(plain, method, None)
        for method in ("forward", "_conv_forward")
    )


def has_hooks(*layers: nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(layer, kind) for layer in layers for kind in kinds)
