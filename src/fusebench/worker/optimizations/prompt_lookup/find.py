"""Finding whether the workload's text quotes its prompt."""

from ...protocol import Plan
from ..finding.generating import acceptance, drafting_plan, generating_models
from ..finding.site import Proof, Site
from . import Options
from .apply import apply

NEVER_RAN = "no guessed token was accepted"
remark = acceptance


def find(site: Site, options: Options) -> Plan:
    return drafting_plan(site, apply, {"models": generating_models(site), "tokens": options.tokens})


def count(proof: Proof) -> int:
    return proof.rise_of("accepted")
