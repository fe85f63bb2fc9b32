"""Watches the traffic's calls of the model, to learn which dimensions vary and how far."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ...errors import NotApplied
from ...workloads.traffic import FEW_SHAPES
from ..runtime.handle import Call
from ..runtime.shapes import Form
from ..runtime.structure import Structure, name_of, split_call
from .flow import eagerly
from .site import Site
from .swapping import watched_forwards

# Production will bring larger inputs than a sample held.
_HEADROOM = 8

Calls = dict[tuple[str, str], list[Structure]]
"""The inputs of each call, by the layer's name and the `name_of` the inputs."""


@dataclass(frozen=True)
class SeenCall:
    layer: str
    forward: Call
    inputs: Structure
    tensors: list[Tensor]

    @property
    def key(self) -> tuple[str, str]:
        return self.layer, name_of(self.inputs)


def at_each_call(site: Site, entries: Sequence[Sequence[str]], visit: Callable[[SeenCall], object]) -> None:
    """Visit the calls where they are made, since the step may have turned autocast on."""
    depth = 0

    def watched(layer: str, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            if depth == 1:
                visit(SeenCall(layer, forward, *split_call(args, kwargs)))
            return forward(*args, **kwargs)
        finally:
            depth -= 1

    with watched_forwards((site.module.get_submodule(name), partial(watched, name)) for name, _ in entries):
        site.run_traffic()


def at_each_form(
    site: Site,
    entries: Sequence[Sequence[str]],
    forms: Sequence[Form],
    visit: Callable[[Form, Call, Structure, list[Tensor]], object],
) -> None:
    """Visit each form once, within a real call that differs from it by its sizes at most."""
    waiting = list(forms)

    def visit_its_forms(call: SeenCall) -> None:
        for form in [form for form in waiting if (form["layer"], form["name"]) == call.key]:
            waiting.remove(form)
            visit(form, call.forward, call.inputs, call.tensors)

    at_each_call(site, entries, visit_its_forms)


def calls_of(site: Site, entries: Sequence[Sequence[str]]) -> Calls:
    """Raises Unsupported if a call takes more than tensors and constants."""
    calls: Calls = defaultdict(list)
    with eagerly():
        at_each_call(site, entries, lambda call: calls[call.key].append(call.inputs))
    if len(calls) > FEW_SHAPES * len(entries):
        raise NotApplied(f"it is called in {len(calls)} ways that differ by more than their sizes")
    return calls


def forms_of(site: Site, entries: Sequence[Sequence[str]], shapes: str | None = None) -> list[Form]:
    """Return the forms to compile. Unless `shapes` says which, a few shapes that recur are static."""
    calls = calls_of(site, entries)
    obstacle = _obstacle_to_static(site, calls)
    if shapes == "dynamic" or (obstacle and not shapes):
        return [varying(key, inputs, wide=True) for key, inputs in calls.items()]
    if obstacle:
        raise NotApplied(obstacle)
    distinct = {(key, str(inputs.shapes)): inputs for key, alike in calls.items() for inputs in alike}
    return [varying(key, [inputs]) for (key, _), inputs in distinct.items()]


def _obstacle_to_static(site: Site, calls: Calls) -> str | None:
    counts = Counter((key, str(inputs.shapes)) for key, alike in calls.items() for inputs in alike)
    if len(counts) > FEW_SHAPES:
        return (
            f"the model is called with {len(counts)} shapes, and at most {FEW_SHAPES} are compiled as static"
        )
    # As Good and Turing have it: shapes that came only once show that there are more to come.
    if site.workload.inputs.unseen_shapes and 1 in counts.values():
        return "the traffic's shapes do not recur, so static code would miss most of its calls"
    return None


def varying(key: tuple[str, str], calls: Sequence[Structure], wide: bool = False) -> Form:
    """Return one form for all these calls. Axes whose sizes agree in every call are one dimension.

    A `wide` form goes beyond the sizes that were seen, and lets the batch and the length of text vary.
    """
    columns = [
        list(zip(*shapes, strict=True)) for shapes in zip(*(call.shapes for call in calls), strict=True)
    ]
    likely = _likely_to_vary(calls[0], columns) if wide else set()
    dims: dict[tuple[int, ...], str] = {}
    shapes: list[list[Any]] = [
        [
            dims.setdefault(sizes, f"d{len(dims)}")
            if len(set(sizes)) > 1 or (at, axis) in likely
            else sizes[0]
            for axis, sizes in enumerate(tensor)
        ]
        for at, tensor in enumerate(columns)
    ]
    by_size = sorted(range(len(calls)), key=lambda at: math.prod(sizes[at] for sizes in dims))
    seen = {name: [min(sizes), max(sizes)] for sizes, name in dims.items()}
    return {
        "layer": key[0],
        "name": key[1],
        "shapes": shapes,
        # torch takes a size of 1 for a constant.
        "sizes": {name: max(2, sizes[by_size[len(calls) // 2]]) for sizes, name in dims.items()},
        "ranges": {name: [1, _HEADROOM * high] for name, (_, high) in seen.items()} if wide else seen,
        "seen": seen,
    }


def _likely_to_vary(inputs: Structure, columns: list[list[tuple[int, ...]]]) -> set[tuple[int, int]]:
    """Return the tensor and the axis of the batch, and of the length of token ids and their masks."""
    dtypes = [leaf[1] for leaf in inputs.leaves if len(leaf) == 3]
    batch = next((tensor[0] for tensor in columns if tensor), ())
    batched = [at for at, tensor in enumerate(columns) if tensor and tensor[0] == batch]
    places = {(at, 0) for at in batched}
    tokens = [at for at in batched if len(columns[at]) == 2]
    length = next((columns[at][1] for at in tokens if not dtypes[at].is_floating_point), None)
    places |= {(at, 1) for at in tokens if columns[at][1] == length}
    return {(at, axis) for at, axis in places if columns[at][axis][0] > 1}
