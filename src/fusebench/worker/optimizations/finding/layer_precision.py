"""Chooses the layers that take a lower precision, by the time that each saves and the error that it adds.

The layers are put in order of saving per squared error, since independent errors add as squares. An entry's
option `share` takes the start of that order, and a search bisects `share` with the real accuracy gate.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import seeds
from ...errors import NotApplied
from ...leaves import leaves
from ..plans import PlanStore
from ..runtime.handle import Call
from .inference import first_input
from .site import Site
from .swapping import watched_forwards
from .trials import error_of

Distance = Callable[[Sequence[Tensor], Sequence[Tensor]], float]
"""Takes the changed outputs and the plain ones. Independent changes must add as squares."""

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_ERRORS_S = 15
_LEAST_GROUPS = 8
_REPEATS = 5
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class LayerScore:
    name: str
    error: float
    """Of the step's output, with this layer alone lowered."""
    saving_s: float
    """In one call of the step."""


def relative_l2(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = list(zip(actual, expected, strict=False))
    if len(actual) != len(expected) or any(ours.shape != theirs.shape for ours, theirs in pairs):
        return math.inf
    return max((error_of(*pair) for pair in pairs), default=0.0, key=lambda error: (math.isnan(error), error))


def products_of(site: Site) -> list[nn.Module]:
    """Return the linear layers and the convolutions that may be changed, and that the step calls."""
    called: dict[nn.Module, None] = {}

    def note(layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        called[layer] = None
        return forward(*args, **kwargs)

    layers = [layer for layer in site.allowed if isinstance(layer, _PRODUCTS)]
    with watched_forwards((layer, partial(note, layer)) for layer in layers):
        site.probe()
    return list(called)


def in_16_bits(narrow: torch.dtype, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
    """Make one layer's call in 16 bits, for `errors_at_output`."""
    given = first_input(args, kwargs)
    with torch.autocast(given.device.type, narrow):
        output: Tensor = forward(*args, **kwargs)
    return output.to(given.dtype)


def errors_at_output(
    site: Site, lowered: Mapping[nn.Module, Call], distance: Distance = relative_l2
) -> dict[nn.Module, float]:
    """Run the step once for each layer, with that layer's calls made as `lowered(forward, *args, **kwargs)`.

    Where that would take too long, neighbouring layers are lowered together and share their error.
    """
    start, expected = time.perf_counter(), _outputs(site)
    runs = max(_LEAST_GROUPS, int(_MOST_ERRORS_S / (time.perf_counter() - start)))
    layers, size = list(lowered), max(1, math.ceil(len(lowered) / runs))
    errors: dict[nn.Module, float] = {}
    for at in range(0, len(layers), size):
        group = layers[at : at + size]
        with watched_forwards((layer, lowered[layer]) for layer in group):
            error = distance(_outputs(site), expected)
        errors |= dict.fromkeys(group, error / math.sqrt(len(group)) if math.isfinite(error) else math.inf)
    return errors


def _outputs(site: Site) -> list[Tensor]:
    seeds.seed_now()
    found = (value for _, value in leaves(site.probe()))
    return [
        value.detach().clone() for value in found if isinstance(value, Tensor) and value.is_floating_point()
    ]


def savings(
    site: Site, layers: Sequence[nn.Module], saving_s: Callable[[Any, Tensor], float]
) -> dict[nn.Module, float]:
    """Add up `saving_s(layer, input)` over the step's calls. Calls that are alike are timed once."""
    known: dict[object, float] = {}
    calls: defaultdict[nn.Module, Counter[object]] = defaultdict(Counter)

    def note(layer: nn.Module) -> Call:
        def around(forward: Call, /, *args: Any, **kwargs: Any) -> Any:
            given = first_input(args, kwargs)
            shapes = [weight.shape for weight in layer.parameters()]
            alike = type(layer), layer.extra_repr(), *shapes, given.shape, given.dtype
            if alike not in known:
                # First, since the timing may call this very layer.
                known[alike] = 0.0
                counted = calls[layer].copy()
                known[alike], calls[layer] = saving_s(layer, given), counted
            calls[layer][alike] += 1
            return forward(*args, **kwargs)

        return around

    with watched_forwards((layer, note(layer)) for layer in layers):
        site.probe()
    return {layer: sum(known[alike] * count for alike, count in calls[layer].items()) for layer in layers}


def time_saved_s(before: Callable[[], object], after: Callable[[], object], device: str = "cpu") -> float:
    """Time two calls in turns, and return the difference of their best times."""
    wait = nullcontext if device == "cpu" else torch.get_device_module(device).synchronize
    best = [math.inf, math.inf]
    # The first calls may build kernels.
    for turn in range(2 * (1 + _REPEATS)):
        wait()
        start = time.perf_counter()
        (before, after)[turn % 2]()
        wait()
        best[turn % 2] = min(best[turn % 2], time.perf_counter() - start)
    return best[0] - best[1]


def scores_of(
    site: Site, key: str, measure: Callable[[], tuple[Mapping[Any, float], Mapping[Any, float]]]
) -> list[LayerScore]:
    """`measure` returns the errors and the savings. A run does that once for each `key` and set of layers."""
    about = {"scores": key, "layers": site.layers, "of": site.identity}
    store = PlanStore(site.folder, about) if site.folder else None
    if stored := store.get([]) if store else None:
        return [LayerScore(**score) for score in stored["scores"]]
    errors, saved_s = measure()
    scores = [LayerScore(site.allowed[layer], errors[layer], saved_s[layer]) for layer in errors]
    if store:
        store.put([], {"scores": list(map(asdict, scores))})
    return scores


def chosen(scores: Sequence[LayerScore], share: float) -> list[str]:
    """Name the layers that give at most this share of the possible saving, for the least error."""
    useful = [score for score in scores if score.saving_s > 0 and math.isfinite(score.error)]
    useful.sort(key=lambda score: score.error**2 / score.saving_s)
    left_s, names = share * sum(max(0.0, score.saving_s) for score in scores) * (1 + 1e-9), []
    for score in useful:
        if score.saving_s <= left_s:
            left_s -= score.saving_s
            names.append(score.name)
        elif names:
            break
    if not names:
        raise NotApplied("no layer saves time in that precision within the share")
    return names


def left_alone(scores: Sequence[LayerScore], names: Sequence[str], precision: str) -> list[str]:
    """Say which layers were not chosen and why, for a plan's `refused`."""
    left = sorted((score for score in scores if score.name not in names), key=lambda score: -score.error)
    sensitive = [f"{score.name} ({score.error:.1e})" for score in left if score.saving_s > 0]
    slow = [score.name for score in left if score.saving_s <= 0]
    reasons = {"they add the most error for the time saved": sensitive, "they save no time": slow}
    return [
        f"{len(layers)} of {len(scores)} layers are not in {precision}, since {why}: "
        + ", ".join(layers[:_NAMES_SHOWN] + ["..."] * (len(layers) > _NAMES_SHOWN))
        for why, layers in reasons.items()
        if layers
    ]
