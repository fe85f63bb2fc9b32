"""Checking that internal_formats can take effect."""

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.settings import holding, setting
from ..finding.site import Proof, Site
from . import Options
from .apply import are_allowed

NEVER_RAN = "this card cannot change the setting, or the workload sets allow_internal_format again"


def find(site: Site, options: Options) -> Plan:
    if are_allowed() == options.allowed:
        verb = "allows" if options.allowed else "forbids"
        raise NotApplied(
            f"the baseline {verb} them already. The default depends on the card and on torch_npu"
        )
    return setting({"allowed": options.allowed})


def count(proof: Proof) -> int | None:
    return holding(lambda: are_allowed() == proof.options.allowed)(proof)
