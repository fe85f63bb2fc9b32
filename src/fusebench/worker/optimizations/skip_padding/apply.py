"""Run a padded batch as groups of rows of similar length, each cut to its longest row.

An output with a value for each token is 0 at the padded positions. A call runs whole if it has other
arguments than the tuned ones, or if its mask is anything but ones followed by zeros in every row.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from ..runtime.handle import Call, Handle
from ..runtime.selecting import named_layers
from .grouping import Group, grouped

AXES = {"tokens": "rt", "rows": "r", "positions": "1t", "shared": ""}
"""The leading axes of a tensor in each role: `r` has the batch's rows, and `t` its tokens."""


def apply(
    module: nn.Module,
    layer: str,
    mask: str,
    inputs: Mapping[str, str],
    outputs: Sequence[str],
    call_tokens: float,
) -> Handle:
    """`inputs` has each argument's role, or its `repr` if it is no tensor. `outputs` has their roles."""
    handle, target = Handle(), module.get_submodule(layer)
    handle.needs_warm_up = False
    handle.wrap(target, lambda call: InGroups(call, mask, inputs, outputs, call_tokens, handle.counts))
    inner = [found for _, found in named_layers(target)]
    # Other layers might mix the rows, and a hook would see a part of the batch.
    handle.assume(inner, "layers", "settings", "eval")
    handle.assume(inner[1:], "no hooks", "no wrapper")
    return handle


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return a call's values by their places, and the structure that they fill."""
    leaves, structure = tree_flatten_with_path((args, kwargs))
    return {keystr(path): value for path, value in leaves}, structure


def lengths_of(mask: object) -> list[int] | None:
    """Return the length of each row, if this is the mask of a batch that is padded on the right."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.numel():
        return None
    on_host = mask.cpu()
    lengths = (on_host != 0).sum(1)
    is_mask = lengths.all() and (on_host == (torch.arange(mask.shape[1]) < lengths[:, None])).all()
    return lengths.tolist() if is_mask else None


def has_role(value: object, role: str, rows: int, length: int) -> bool:
    if role not in AXES:
        return not isinstance(value, Tensor) and repr(value) == role
    leading = tuple({"r": rows, "t": length, "1": 1}[axis] for axis in AXES[role])
    return isinstance(value, Tensor) and value.shape[: len(leading)] == leading


@dataclass
class InGroups:
    call: Call
    mask: str
    inputs: Mapping[str, str]
    outputs: Sequence[str]
    call_tokens: float
    counts: Counter[str]
    filler: float = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values, structure = arguments_of(args, kwargs)
        lengths = lengths_of(values.get(self.mask)) if values.keys() == self.inputs.keys() else None
        if not lengths or not all(
            has_role(value, self.inputs[place], *values[self.mask].shape) for place, value in values.items()
        ):
            return self.call(*args, **kwargs)
        length = values[self.mask].shape[1]
        groups = grouped(lengths, length, self.call_tokens)
        joined = self.joined(values, structure, groups) if min(lengths) < length else None
        return self.call(*args, **kwargs) if joined is None else joined

    def joined(self, values: dict[str, Any], structure: Any, groups: Sequence[Group]) -> Any:
        """Return the whole batch's output, or None if a group's is not of the tuned form."""
        mask = values[self.mask]
        joined: list[Any] = []
        for rows, width, output in self.parts(values, structure, groups):
            leaves, form = tree_flatten(output)
            if len(leaves) != len(self.outputs) or not all(
                has_role(leaf, role, len(rows), width)
                for leaf, role in zip(leaves, self.outputs, strict=True)
            ):
                return None
            joined = joined or [_room(*pair, mask) for pair in zip(leaves, self.outputs, strict=True)]
            for whole, leaf, role in zip(joined, leaves, self.outputs, strict=True):
                if role in AXES:
                    (whole[:, :width] if role == "tokens" else whole).index_copy_(0, rows, leaf)
        for whole, role in zip(joined, self.outputs, strict=True):
            if role == "tokens":
                whole.masked_fill_((mask == 0).view(*mask.shape, *[1] * (whole.ndim - 2)), self.filler)
        self.counts["grouped"] += 1
        return tree_unflatten(joined, form)

    def parts(
        self, values: dict[str, Any], structure: Any, groups: Sequence[Group]
    ) -> Iterator[tuple[Tensor, int, Any]]:
        """Call the layer on each group. Yield its rows, its length and its output."""
        order = torch.tensor([row for rows, _ in groups for row in rows]).to(values[self.mask].device)
        for rows, (_, width) in zip(order.split([len(rows) for rows, _ in groups]), groups, strict=True):
            cut = [
                _cut(value, AXES.get(self.inputs[place], ""), rows, width) for place, value in values.items()
            ]
            args, kwargs = tree_unflatten(cut, structure)
            yield rows, width, self.call(*args, **kwargs)


def _cut(value: Any, axes: str, rows: Tensor, width: int) -> Any:
    value = value[:, :width] if "t" in axes else value
    return value.index_select(0, rows.to(value.device)) if "r" in axes else value


def _room(part: Any, role: str, mask: Tensor) -> Any:
    if role not in AXES:
        return part
    leading = len(AXES[role])
    return part.new_empty((*mask.shape[:leading], *part.shape[leading:]))
