"""Checking that expandable_segments can take effect."""

import torch

from ...protocol import Plan
from ..finding.settings import holding, require_environment, setting
from ..finding.site import Site
from ..traits import NoOptions
from . import TRAITS

NEVER_RAN = "no segment is expandable. torch_npu turns the setting off where the driver lacks it"
count = holding(
    lambda: any(segment["is_expandable"] for segment in torch.get_device_module("npu").memory_snapshot())
)


def find(site: Site, options: NoOptions) -> Plan:
    require_environment(TRAITS)
    return setting()
