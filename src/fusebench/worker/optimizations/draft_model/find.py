"""Finding whether the draft model guesses the workload's text, and keeping it for the recipe."""

from hashlib import sha256

from ...protocol import Plan
from ..finding.generating import acceptance, drafting_plan, generating_models
from ..finding.site import Proof, Site
from . import Options
from .apply import apply, loaded

NEVER_RAN = "no guessed token was accepted"
remark = acceptance


def find(site: Site, options: Options) -> Plan:
    models = generating_models(site)
    step = {"models": models, "tokens": options.tokens, "draft": options.draft}
    plan = drafting_plan(site, apply, step)
    if site.folder:
        folder = site.folder / f"draft-{sha256(options.draft.encode()).hexdigest()[:16]}"
        loaded(options.draft, site.module.get_submodule(models[0])).save_pretrained(folder)
        del step["draft"]
        plan["files"] = {"draft": str(folder)}
    return plan


def count(proof: Proof) -> int:
    return proof.rise_of("accepted")
