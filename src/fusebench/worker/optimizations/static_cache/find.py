"""Finds the models that generate, and compiles or captures their decoding steps once."""

import warnings
from functools import partial
from typing import Any

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.generating import counts_with, generating_models, require_count
from ..finding.site import Proof, Site
from ..traits import NoOptions
from .apply import apply, apply_with
from .compiling import Compiler

NEVER_RAN = "no token was decoded over a static cache"
_OLDEST_TORCH = "2.9"
_MOST_BATCHES = 3


def find(site: Site, options: NoOptions) -> Plan:
    if torch.__version__ < _OLDEST_TORCH:
        raise NotApplied(f"it needs torch {_OLDEST_TORCH} or newer")
    models, compiler = generating_models(site), Compiler({}, site.folder)
    step: dict[str, Any] = {"models": models, "batches": None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This text is decoded without")
        if site.device_kind == "cpu":
            seen = counts_with(site, apply, step | {"batches": []}).most_common()
            sizes = [int(name.split()[1]) for name, _ in seen if name.startswith("batch ")]
            step["batches"] = sorted(sizes[:_MOST_BATCHES])
        require_count(counts := counts_with(site, partial(apply_with, compiler), step), "steps")
    if not counts["steps"]:
        raise NotApplied("the model has hooks or a wrapper, or the step writes only one token")
    return {
        "steps": [step],
        "targets": models,
        "refused": [],
        "files": {name: str(path) for name, path in compiler.files.items()},
    }


def count(proof: Proof) -> int:
    return proof.rise_of("steps")
