"""A workload's traffic: the shapes of its timed inputs, and the part of them that a search may see."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ..errors import WorkloadError
from ..leaves import is_image, is_numeric, leaves
from .base import Inputs

MOST_INPUTS = 256
FEW_SHAPES = 4
"""So many can be compiled one by one."""
_MOST_LEAVES = 4096
_SHOWN = 3

Shape = tuple[tuple[int, ...], ...]


def traffic_inputs(timed: Sequence[Any], further: Sequence[Any] = ()) -> Inputs:
    """Return the inputs of a workload whose step is one pass over `timed`."""
    if not 0 < len(timed) <= MOST_INPUTS:
        raise WorkloadError(
            f"the traffic must have 1 to {MOST_INPUTS} timed inputs, and has {len(timed):,}. Give a sample"
        )
    measured = list(map(_measured, timed))
    shapes = [shape for shape, _ in measured]
    by_size = sorted(range(len(timed)), key=lambda number: (_size(shapes[number]), shapes[number]))
    planned = _planned(shapes, by_size)
    return Inputs(
        [*timed, *further],
        shapes=[label for _, label in measured],
        planned=planned,
        typical=[number for number in by_size if number in planned][len(planned) // 2],
    )


def _measured(value: Any) -> tuple[Shape, str]:
    """Return an input's sizes, and a name for them that shows nothing of its content."""
    shapes, texts = [], []
    for _, leaf in islice(leaves(value, objects=False), _MOST_LEAVES):
        if isinstance(leaf, str | bytes):
            texts.append(len(leaf))
        elif is_image(leaf):
            shapes.append(leaf.size[::-1])
        elif is_numeric(leaf):
            shapes.append((len(leaf),) if isinstance(leaf, list) else tuple(getattr(leaf, "shape", ())))
    shapes = [tuple(map(int, shape)) for shape in dict.fromkeys(shapes) if shape]
    names = [f"({', '.join(map(str, shape))})" for shape in shapes[:_SHOWN]]
    names += ["..."] * (len(shapes) > _SHOWN)
    if texts:
        shapes.append((len(texts), max(texts)))
        names.append(f"{len(texts)} texts of up to " * (len(texts) > 1) + f"{max(texts)} characters")
    return tuple(shapes), ", ".join(names) or "no shape"


def _size(shape: Shape) -> int:
    return sum(map(math.prod, shape))


def _planned(shapes: list[Shape], by_size: list[int]) -> list[int]:
    """Choose every other shape, or of a few shapes every other input. The extremes are always among them."""
    alike = defaultdict(list)
    for number in by_size:
        alike[shapes[number]].append(number)
    groups = list(alike.values())
    if len(groups) <= FEW_SHAPES:
        return sorted(number for group in groups for number in group[::2])
    chosen = {0, *(number for group in groups[::2] for number in group)}
    for axis in range(max(len(shape[0]) for shape in shapes if shape)):
        sizes = {number: shape[0][axis] for number, shape in enumerate(shapes) if shape and shape[0][axis:]}
        for extreme in (min(sizes.values()), max(sizes.values())):
            holders = [number for number, size in sizes.items() if size == extreme]
            chosen |= set() if chosen & set(holders) else {holders[0]}
    return sorted(chosen)
