"""Checking that threads can take effect."""

import os

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.settings import holding, setting
from ..finding.site import Proof, Site
from . import Options

NEVER_RAN = "the workload sets the number of threads itself"


def find(site: Site, options: Options) -> Plan:
    cores = len(os.sched_getaffinity(0))
    if options.count == torch.get_num_threads():
        raise NotApplied(f"the baseline's thread count is {options.count} already")
    if options.count > cores:
        raise NotApplied(f"{options.count} threads need as many cores, and this run has {cores}")
    return setting({"count": options.count})


def count(proof: Proof) -> int | None:
    return holding(lambda: torch.get_num_threads() == proof.options.count)(proof)
