"""Exports a call of the model, for all the sizes that a form serves."""

from typing import Any

import torch
from torch import Tensor, nn

from .handle import Call
from .shapes import Form, at_sizes, dynamic_shapes
from .structure import Structure, split


class Flattened(nn.Module):
    """The call on a flat list of tensors. The model is no part of it, so exporting leaves that alone."""

    def __init__(self, call: Call, inputs: Structure) -> None:
        super().__init__()
        self._parts = call, inputs

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        call, inputs = self._parts
        args, kwargs = inputs.filled(tensors)
        return split(call(*args, **kwargs))[1]


def export(call: Call, inputs: Structure, form: Form) -> Any:
    """Return an ExportedProgram. torch raises unless one graph is right for the whole of each range."""
    dynamic = {"tensors": dynamic_shapes(form)} if form["ranges"] else None
    with torch.inference_mode(False), torch.no_grad():
        example = tuple(at_sizes(form, inputs).example())
        return torch.export.export(Flattened(call, inputs), example, dynamic_shapes=dynamic, strict=False)
