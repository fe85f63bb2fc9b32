"""Checking that bound_threads can take effect."""

from ...protocol import Plan
from ..bound_process import find as bound_process
from ..finding.settings import require_environment, setting
from ..finding.site import Site
from ..traits import NoOptions
from . import TRAITS

NEVER_RAN, count = bound_process.NEVER_RAN, bound_process.count


def find(site: Site, options: NoOptions) -> Plan:
    require_environment(TRAITS)
    return setting()
