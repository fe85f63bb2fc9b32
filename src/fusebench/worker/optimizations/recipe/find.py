"""Loading a recipe."""

import json
from collections.abc import Callable
from pathlib import Path

from ...protocol import Plan
from ...references import load_function
from ..finding.site import Proof, Site
from . import Options


def find(site: Site, options: Options) -> Plan:
    targets = [] if site.workload.module is None else [""]
    plan: Plan = {"steps": [{"function": options.function}], "targets": targets, "refused": []}
    described = Path(options.function.rpartition(":")[0]).with_name("plan.json")
    plan["files"] = {"folder": str(described.parent)}
    if described.is_file() and (precision := json.loads(described.read_bytes()).get("precision")):
        plan["precision"] = precision
    return plan


def check(site: Site, plan: Plan, apply: Callable[..., object]) -> None:
    apply(function=load_function(plan["steps"][0]["function"]))
    # Its user will warm it up, and from then on it does not compile for a shape that it has not seen.
    in_use = getattr(site.workload.module, "_recipe", None) if site.timed_inputs else None
    if in_use and in_use.stack and any(handle.warmed for handle in in_use.stack.handles):
        in_use.recipe.warm_up(site.workload.module)


def count(proof: Proof) -> None:
    """A counter inside it would make a compiler start again. Its parts were proved one by one."""
