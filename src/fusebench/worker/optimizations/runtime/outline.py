"""What was seen of a model in one real step. It holds names, shapes and types, and no tensor's values."""

from typing import Any, TypedDict


class EntryPoint(TypedDict):
    """A method that the step calls from outside the model, or a `forward` that such a method calls."""

    layer: str
    method: str
    gradients: bool
    """Some layer ran in it with gradients enabled."""
    returns: list[str]
    """The types of the tensors that it returned."""


class Example(TypedDict):
    """One of the step's calls of the model."""

    layer: str
    method: str
    args: list[dict[str, Any]]
    kwargs: dict[str, dict[str, Any]]
    """Each has `shape`, `dtype`, `device` and `order`, or is a `constant`, `tuple`, `list` or `dict`."""
    inference_mode: bool
    autocast: dict[str, str]
    """The type that the caller had autocast on for, by the kind of device."""


class Outline(TypedDict):
    entries: list[EntryPoint]
    classes: dict[str, list[str]]
    """The `kind_of` each layer, by `pattern_of` their names."""
    state: list[list[str]]
    """The layer and the name of each buffer that the step itself changes."""
    examples: list[Example]


def pattern_of(name: str) -> str:
    """Return a layer's name with `*` for every index."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))
