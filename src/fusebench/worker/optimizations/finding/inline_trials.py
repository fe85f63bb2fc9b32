"""Trying an entry that fuses inline code on the real step, against the original code's results."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..runtime import inline
from ..runtime.handle import Handle
from .places import shortened
from .site import Site
from .swapping import watched_forwards


@contextmanager
def running_layers(root: nn.Module) -> Iterator[list[str]]:
    """Yield the names of the layers that are running, innermost last."""
    running: list[str] = []

    def entered(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            running.pop()

    with watched_forwards((layer, partial(entered, name)) for name, layer in root.named_modules()):
        yield running


@dataclass
class Tried:
    fused: Counter[str] = field(default_factory=Counter)
    """Calls that gave the original's result, by layer."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why some call of a layer was not fused."""
    wrong: dict[str, str] = field(default_factory=dict)
    output: Any = None

    def passed(self) -> list[str]:
        return [name for name in self.fused if name not in self.wrong]

    def left_alone(self, candidates: Sequence[str], otherwise: str) -> dict[str, str]:
        reasons = self.reasons | self.wrong
        return {name: reasons.get(name, otherwise) for name in candidates if name not in self.passed()}


def try_steps(
    site: Site,
    kind: str,
    apply: Callable[..., Handle],
    steps: Sequence[dict[str, Any]],
    layers: Sequence[str],
) -> Tried:
    """An outcome counts for the innermost of `layers` that is running, or else for the last that ran."""
    tried, latest = Tried(), [layers[0]]

    def judge(outcome: inline.Outcome) -> None:
        name = next((open_layer for open_layer in reversed(running) if open_layer in layers), None)
        name = latest[0] if name is None else name
        latest[0] = name
        if isinstance(outcome, str):
            tried.reasons.setdefault(name, outcome)
            return
        with torch.no_grad():
            difference = _difference(outcome[0], outcome[1]())
        if difference:
            tried.wrong[name] = f"on the step's own inputs the fused form gave {difference}"
        else:
            tried.fused[name] += 1

    with site.trying(apply, steps), running_layers(site.module) as running, _listening(kind, judge):
        tried.output = tree_leaves(site.probe())
    return tried


def _difference(actual: Tensor, expected: Tensor) -> str | None:
    if actual.dtype != expected.dtype:
        return f"{actual.dtype} for {expected.dtype}"
    device = actual.device.type
    narrow = [torch.get_autocast_dtype(device)] if torch.is_autocast_enabled(device) else []
    return None if inline.agree(actual, expected, *narrow) else "other values"


def count_fused(kind: str, step: Callable[[], object]) -> int:
    fused: list[bool] = []
    with _listening(kind, lambda outcome: fused.append(not isinstance(outcome, str))):
        step()
    return sum(fused)


@contextmanager
def _listening(wanted: str, hear: Callable[[inline.Outcome], None]) -> Iterator[None]:
    def listener(kind: str, outcome: inline.Outcome) -> None:
        if kind == wanted:
            hear(outcome)

    inline.listeners.append(listener)
    try:
        yield
    finally:
        inline.listeners.remove(listener)


def sentences(root: nn.Module, reasons: Mapping[str, str]) -> list[str]:
    """Return one sentence for each reason, from the reason of each layer."""
    layers = defaultdict(list)
    for name, reason in reasons.items():
        layers[reason].append(name)
    said = []
    for reason, names in layers.items():
        patterns = [pattern or type(root).__name__ for pattern in shortened(root, names)]
        listed = ", ".join(patterns[:3]) + (f" and {len(patterns) - 3} more" if patterns[3:] else "")
        said.append(f"{listed} left alone: {reason}.")
    return said
