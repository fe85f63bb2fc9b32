"""Checking that lazy_fusion can take effect."""

import mmap
import sys
from pathlib import Path

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.settings import holding, require_environment, require_task_queue, setting
from ..finding.site import Site
from ..runtime.inline import is_a2_or_later
from ..traits import NoOptions
from . import TRAITS

count = holding()


def find(site: Site, options: NoOptions) -> Plan:
    require_environment(TRAITS)
    require_task_queue()
    if not is_a2_or_later(torch.device(site.device)):
        raise NotApplied("it needs an Atlas A2 or a later card")
    # A release that lacks it ignores the variable, and torch_npu's version number is only that of torch.
    library = Path(sys.modules["torch_npu"].__path__[0], "lib", "libtorch_npu.so")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"TORCH_NPU_LAZY_FUSION") < 0:
            raise NotApplied("this torch_npu does not read TORCH_NPU_LAZY_FUSION")
    return setting()
