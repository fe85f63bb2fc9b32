"""Builds a package from a call of the model, and loads one."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..runtime.handle import Call
from .tracing import Structure, split


class _Flattened(nn.Module):
    """The call on a flat list of tensors. The model is no part of it, so exporting leaves that alone."""

    def __init__(self, call: Call, inputs: Structure) -> None:
        super().__init__()
        self._parts = call, inputs

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        call, inputs = self._parts
        args, kwargs = inputs.filled(tensors)
        return split(call(*args, **kwargs))[1]


def build(call: Call, inputs: Structure, path: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    with torch.inference_mode(False), torch.no_grad():
        program = torch.export.export(_Flattened(call, inputs), tuple(inputs.example()), strict=False)
        aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})


def load(path: Path) -> Call:
    """Return what takes and gives a list of tensors.

    `aoti_load_package` wraps this loader in a test of the processor, which needs a C++ compiler and takes
    ten seconds. The fingerprint has made that test already.
    """
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1).run
