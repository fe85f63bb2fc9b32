"""Builds a package from an exported program, and loads one."""

from pathlib import Path
from typing import Any

import torch

from ..runtime.handle import Call


def build(program: Any, path: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    with torch.inference_mode(False), torch.no_grad():
        aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})


def load(path: Path) -> Call:
    """Return what takes and gives a list of tensors.

    `aoti_load_package` wraps this loader in a test of the processor, which needs a C++ compiler and takes
    ten seconds. The fingerprint has made that test already.
    """
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1).run
