"""A call's arguments or its output, as a flat list of tensors and all the rest."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from .unsupported import Unsupported

CONSTANTS = (bool, int, float, str, torch.dtype, torch.device, type(None))


@dataclass(frozen=True)
class Structure:
    """Some values with their tensors taken out."""

    spec: TreeSpec
    leaves: tuple[Any, ...]
    """A constant with its type, or a tensor's shape, type and device."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf[0] for leaf in self.leaves if len(leaf) == 3]

    def with_shapes(self, shapes: Sequence[Sequence[int]]) -> "Structure":
        given = map(tuple, shapes)
        leaves = ((next(given), *leaf[1:]) if len(leaf) == 3 else leaf for leaf in self.leaves)
        return Structure(self.spec, tuple(leaves))

    def filled(self, tensors: Any) -> Any:
        given = iter(tensors)
        return tree_unflatten([next(given) if len(leaf) == 3 else leaf[0] for leaf in self.leaves], self.spec)

    def example(self) -> list[Tensor]:
        """Make up its tensors. Ones serve as token ids, as masks and as numbers."""
        described = (leaf for leaf in self.leaves if len(leaf) == 3)
        return [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in described]


def split(values: Any) -> tuple[Structure, list[Tensor]]:
    """Raises Unsupported for a value that is neither a tensor nor a constant, such as a cache."""
    leaves, spec = tree_flatten(values)
    described: list[tuple[Any, ...]] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            described.append((tuple(leaf.shape), leaf.dtype, leaf.device))
        elif isinstance(leaf, CONSTANTS):
            described.append((leaf, type(leaf)))
        else:
            raise Unsupported(f"its call takes or returns a {type(leaf).__name__}, which cannot be exported")
    return Structure(spec, tuple(described)), [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, list[Tensor]]:
    """Split a call's arguments. The order of its keywords makes no difference."""
    return split((args, dict(sorted(kwargs.items()))))


def name_of(inputs: Structure) -> str:
    """Name all of the inputs but their sizes, and the autocast that is in force, alike in every process."""
    kinds = sorted({"cpu", *(leaf[2].type for leaf in inputs.leaves if len(leaf) == 3)} - {"meta"})
    casts = [torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)]
    leaves = [(len(leaf[0]), leaf[1], leaf[2].type) if len(leaf) == 3 else leaf for leaf in inputs.leaves]
    return hashlib.sha256(repr((inputs.spec, leaves, casts)).encode()).hexdigest()[:16]
