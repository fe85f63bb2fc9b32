"""Run the model as code that AOTInductor has compiled, with the weights built in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..runtime.buckets import Buckets
from ..runtime.engines import Engine, run_in
from ..runtime.fingerprint import processor
from ..runtime.handle import Call, Handle
from ..runtime.shapes import Form

_PACKAGE = "model.pt2"


def apply(module: nn.Module, forms: Sequence[Form], buckets: Sequence[Buckets] = (), **files: Path) -> Handle:
    return run_in(engine_for(module), module, forms, files, buckets)


def engine_for(module: nn.Module) -> Engine:
    devices = {weight.device for weight in module.parameters() if weight.is_cuda}
    cards = sorted(map(torch.cuda.get_device_capability, devices))
    return Engine(
        "aot_inductor",
        _build,
        lambda folder, form: load(folder / _PACKAGE),
        tied_to=repr((torch.__version__, processor(), cards)),
        building_again="compiles again",
        remedy="It needs a C++ compiler.",
    )


def _build(program: Any, folder: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    with torch.inference_mode(False), torch.no_grad():
        aoti_compile_and_package(
            program, package_path=str(folder / _PACKAGE), inductor_configs={"freezing": True}
        )


def load(package: Path) -> Call:
    """`aoti_load_package` would also test the processor, which needs a C++ compiler and takes ten seconds."""
    return torch._C._aoti.AOTIModelPackageLoader(str(package), "model", False, 1, -1).run
