"""Finding the layers that a plan names."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

DERIVED = "derived"
"""Under this attribute a handle gives a layer a new one of its own making, which later handles can change."""
SERVED_BY = "served_by"
"""A layer has this attribute if a derived one computes its output."""


def select(module: nn.Module, patterns: Iterable[str]) -> list[Any]:
    """Return the layers of these names, each once and in the order of the patterns. `*` is any index."""
    found: dict[nn.Module, None] = {}
    for pattern in patterns:
        layers = matches(module, pattern)
        if not layers:
            raise LookupError(
                f"{type(module).__name__} has no layer {pattern!r}; the plan was made for another model"
            )
        found.update(dict.fromkeys(layers.values()))
    return list(found)


def select_entries(module: nn.Module | None, entries: Iterable[Sequence[str]]) -> list[tuple[Any, str]]:
    """Return the layer and the method of each pair of names. Without a module, the one entry is the step."""
    if module is None:
        return [(None, "forward")]
    return [(layer, method) for pattern, method in entries for layer in select(module, [pattern])]


def matches(module: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """Return the layers that a pattern names, by name. The empty pattern is the module itself."""
    found: dict[tuple[str, ...], nn.Module] = {(): module}
    for part in pattern.split(".") if pattern else ():
        found = {
            (*path, name): child
            for path, parent in found.items()
            for name, child in (*parent._modules.items(), (DERIVED, vars(parent).get(DERIVED)))
            if isinstance(child, nn.Module) and (name == part or (part == "*" and name.isdecimal()))
        }
    return {".".join(path): layer for path, layer in found.items()}


def named_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` does, and the derived layers too."""
    for name, layer in module.named_modules():
        yield name, layer
        if isinstance(derived := vars(layer).get(DERIVED), nn.Module):
            yield f"{name}.{DERIVED}".lstrip("."), derived


def holders(block: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """Return the block, and the layers between it and those of these names."""
    paths = [name.split(".") for name in names]
    return select(block, [".".join(path[:depth]) for path in paths for depth in range(len(path))])
