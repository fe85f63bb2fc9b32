"""Pads a call's tensors with zeros to one of a few shapes, and cuts the padding off its output."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from .handle import Call
from .shapes import Form, Sizes, form_for, shapes_at, sizes_in
from .structure import Structure, split, split_call
from .unsupported import Unsupported


class Buckets(TypedDict):
    form: Form
    sizes: list[Sizes]
    """Of each bucket, the smallest first."""
    outputs: list[list[str | None]]
    """For each tensor of the output and each of its axes, the dimension that it follows."""


def padded(plans: Sequence[Buckets], call: Call) -> Call:
    """Return the call with its inputs padded. One that no bucket holds is made as it is."""

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            inputs, tensors = split_call(args, kwargs)
        except Unsupported:
            return call(*args, **kwargs)
        for plan in plans:
            if form_for([plan["form"]], inputs) and (sizes := sizes_in(plan["form"], inputs.shapes)):
                for bucket in plan["sizes"]:
                    if all(size <= bucket[key] for key, size in sizes.items()):
                        return call_padded(call, plan, bucket, sizes, inputs, tensors)
        return call(*args, **kwargs)

    return run if plans else call


def call_padded(
    call: Call, plan: Buckets, bucket: Sizes, sizes: Sizes, inputs: Structure, tensors: Sequence[Tensor]
) -> Any:
    args, kwargs = inputs.filled(map(_filled_up, tensors, shapes_at(plan["form"], bucket)))
    output, results = split(call(*args, **kwargs))
    return output.filled(
        result[tuple(slice(sizes[key] if key else None) for key in axes)].contiguous()
        for result, axes in zip(results, plan["outputs"], strict=True)
    )


def _filled_up(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if list(tensor.shape) == shape:
        return tensor.contiguous()
    larger = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
    larger[tuple(map(slice, tensor.shape))] = tensor
    return larger
