"""Checking that bound_process can take effect."""

import os
from contextlib import suppress
from pathlib import Path

from ...protocol import Plan
from ..finding.settings import holding, require_environment, setting
from ..finding.site import Site
from ..traits import NoOptions
from . import TRAITS

NEVER_RAN = "torch_npu bound no thread, as happens when the process may use only some of the cores"


def find(site: Site, options: NoOptions) -> Plan:
    require_environment(TRAITS)
    return setting()


def _any_thread_is_bound() -> bool:
    inherited = os.sched_getaffinity(os.getppid())
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            if os.sched_getaffinity(int(thread.name)) != inherited:
                return True
    return False


count = holding(_any_thread_is_bound)
