"""Checking that prebuilt_kernels can take effect."""

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.settings import holding, setting
from ..finding.site import Site
from ..traits import NoOptions

NEVER_RAN = "the workload turns jit_compile on again"


def find(site: Site, options: NoOptions) -> Plan:
    if _in_use():
        raise NotApplied("the baseline uses them already, as is the default from the Atlas A2 on")
    return setting({})


def _in_use() -> bool:
    return bool(torch.get_device_module("npu").is_jit_compile_false())


count = holding(_in_use)
