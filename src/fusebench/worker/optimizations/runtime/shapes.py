"""The calls that a piece of compiled code serves: which of their sizes are fixed, and which may vary."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import torch

from .structure import Structure, name_of

Sizes = dict[str, int]


class Form(TypedDict):
    layer: str
    name: str
    """The `name_of` its inputs."""
    shapes: list[list[Any]]
    """For each tensor and each of its axes, a size or the name of a dimension that varies."""
    sizes: Sizes
    """A typical size of each such dimension."""
    ranges: dict[str, list[int]]
    """The least and the greatest size that is served."""
    seen: dict[str, list[int]]
    """The least and the greatest size in the traffic."""


def sizes_in(form: Form, shapes: Sequence[Sequence[int]]) -> Sizes | None:
    """Return the size of each dimension in these shapes, or None if they do not have the form's pattern."""
    sizes: Sizes = {}
    for pattern, shape in zip(form["shapes"], shapes, strict=True):
        for wanted, size in zip(pattern, shape, strict=True):
            if size != (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                return None
    return sizes


def form_for(forms: Iterable[Form], inputs: Structure) -> Form | None:
    """Return the first of the forms that serves these inputs."""
    name, shapes = name_of(inputs), inputs.shapes
    for form in forms:
        sizes = sizes_in(form, shapes) if form["name"] == name else None
        if sizes is not None and all(
            low <= sizes[key] <= high for key, (low, high) in form["ranges"].items()
        ):
            return form
    return None


def shapes_at(form: Form, sizes: Mapping[str, int]) -> list[list[Any]]:
    return [[sizes.get(size, size) for size in pattern] for pattern in form["shapes"]]


def at_sizes(form: Form, inputs: Structure) -> Structure:
    """Return the inputs as they would be at the form's typical sizes."""
    return inputs.with_shapes(shapes_at(form, form["sizes"]))


def fixed(form: Form, sizes: Mapping[str, int]) -> Form:
    """Return the form with some of its dimensions held at these sizes."""

    def others(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in sizes}

    return {
        **form,
        "shapes": shapes_at(form, sizes),
        "sizes": others(form["sizes"]),
        "ranges": others(form["ranges"]),
        "seen": others(form["seen"]),
    }


def dynamic_shapes(form: Form) -> tuple[dict[int, Any], ...]:
    """Return the varying axes of each tensor, as torch.export takes them."""
    dims = {key: torch.export.Dim(key, min=low, max=high) for key, (low, high) in form["ranges"].items()}
    return tuple(
        {axis: dims[size] for axis, size in enumerate(pattern) if size in dims} for pattern in form["shapes"]
    )


def warn_outside(entry: str) -> None:
    warnings.warn(
        f"{entry} was built for other inputs, so this call runs without it. "
        "To speed up such calls, tune with them among the timed inputs.",
        stacklevel=2,
    )
