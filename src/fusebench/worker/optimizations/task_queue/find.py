"""Checking that task_queue can take effect."""

from ...protocol import Plan
from ..finding.settings import holding, require_environment, require_task_queue, setting
from ..finding.site import Site
from ..traits import NoOptions
from . import TRAITS

count = holding()


def find(site: Site, options: NoOptions) -> Plan:
    require_environment(TRAITS)
    require_task_queue()
    return setting()
