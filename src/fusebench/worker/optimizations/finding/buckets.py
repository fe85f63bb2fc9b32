"""Chooses a few shapes to pad the traffic to, and shows that padding leaves the output as it was."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from ...errors import NotApplied
from ...workloads.traffic import FEW_SHAPES
from ..runtime.buckets import Buckets, call_padded
from ..runtime.shapes import Form, Sizes, fixed, sizes_in
from ..runtime.structure import Structure, split
from .flow import eagerly
from .inference import RECORDS_GRADIENTS
from .site import Site
from .traffic import SeenCall, at_each_call, calls_of, forms_of, varying
from .trials import agree


def plan_shapes(
    site: Site, entries: Sequence[Sequence[str]], shapes: str | None
) -> tuple[list[Form], list[Buckets]]:
    """Return the forms to compile, and the buckets to pad to if `shapes` asks for them."""
    if shapes != "buckets":
        return forms_of(site, entries, shapes), []
    if any(entry["gradients"] for entry in site.outline["entries"]):
        raise NotApplied(f"with buckets {RECORDS_GRADIENTS}")
    calls, forms, plans = calls_of(site, entries), [], {}
    for key, alike in calls.items():
        form = varying(key, alike)
        buckets = _buckets([_sizes(form, inputs) for inputs in alike], max(1, FEW_SHAPES // len(calls)))
        forms += [fixed(form, bucket) for bucket in buckets]
        if form["seen"]:
            form["ranges"] = {name: [1, high] for name, (_, high) in form["seen"].items()}
            plans[key] = Buckets(form=form, sizes=buckets, outputs=[])
    if not plans:
        raise NotApplied("the model's inputs have only one shape, so there is nothing to pad")
    with eagerly():
        at_each_call(
            site, entries, lambda call: _try_padding(plans[call.key], call) if call.key in plans else None
        )
    return forms, list(plans.values())


def _sizes(form: Form, inputs: Structure) -> Sizes:
    return sizes_in(form, inputs.shapes) or {}


def _buckets(calls: Sequence[Sizes], most: int) -> list[Sizes]:
    """Start with a bucket for each shape, and keep joining the two that then add the least padding."""
    groups = [(sizes, calls.count(sizes)) for at, sizes in enumerate(calls) if sizes not in calls[:at]]

    def joined(pair: Sequence[tuple[Sizes, int]]) -> tuple[Sizes, int]:
        (first, ours), (second, theirs) = pair
        return {name: max(size, second[name]) for name, size in first.items()}, ours + theirs

    def volume(group: tuple[Sizes, int]) -> int:
        return math.prod(group[0].values()) * group[1]

    while len(groups) > most:
        pair = min(combinations(groups, 2), key=lambda pair: volume(joined(pair)) - sum(map(volume, pair)))
        groups = [joined(pair), *(group for group in groups if group[0] not in (pair[0][0], pair[1][0]))]
    distinct = {tuple(sizes.items()): sizes for sizes, _ in groups}
    return sorted(distinct.values(), key=lambda sizes: math.prod(sizes.values()))


def _try_padding(plan: Buckets, call: SeenCall) -> None:
    """Pad each dimension alone, in the calls where it is smallest, and compare with the plain output.

    This also finds the axes of the output that follow it.
    """
    form, sizes = plan["form"], _sizes(plan["form"], call.inputs)
    for name in [name for name, (low, _) in form["seen"].items() if sizes[name] == low]:
        try:
            is_right = _survives_padding(plan, call, sizes, name)
        except (RuntimeError, ValueError, IndexError):
            is_right = False
        if not is_right:
            axis = next(pattern.index(name) for pattern in form["shapes"] if name in pattern)
            raise NotApplied(f"padding axis {axis} of its input with zeros changes the output")


def _survives_padding(plan: Buckets, call: SeenCall, sizes: Sizes, name: str) -> bool:
    larger = sizes | {name: plan["form"]["seen"][name][1]}
    args, kwargs = call.inputs.filled(tensor.clone() for tensor in call.tensors)
    expected = split(call.forward(*args, **kwargs))[1]
    plan["outputs"] = plan["outputs"] or [[None] * tensor.dim() for tensor in expected]

    def noting_axes(*args: Any, **kwargs: Any) -> Any:
        output = call.forward(*args, **kwargs)
        for axes, plain, padded in zip(plan["outputs"], expected, split(output)[1], strict=True):
            for axis, (before, after) in enumerate(zip(plain.shape, padded.shape, strict=True)):
                axes[axis] = name if (before, after) == (sizes[name], larger[name]) else axes[axis]
        return output

    return agree(split(call_padded(noting_axes, plan, larger, sizes, call.inputs, call.tensors))[1], expected)
