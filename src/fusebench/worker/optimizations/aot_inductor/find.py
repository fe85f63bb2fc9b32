"""Finds the calls that a step makes of the model, and compiles each of them once."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.buckets import plan_shapes
from ..finding.exports import exported
from ..finding.inference import RECORDS_GRADIENTS
from ..finding.site import Proof, Site
from ..finding.traffic import at_each_form
from ..runtime.handle import Call
from ..runtime.shapes import Form
from ..runtime.structure import Structure
from ..runtime.unsupported import Unsupported
from . import Options, packages
from .tracing import fingerprint

NEVER_RAN = "no compiled code ran, since the step's inputs have other shapes in every call"
_OLDEST_TORCH = "2.9"
# A recipe holds the weights once for each form.
_MOST_BYTES = 2 << 30


def find(site: Site, options: Options) -> Plan:
    if torch.__version__ < _OLDEST_TORCH:
        raise NotApplied(f"it needs torch {_OLDEST_TORCH} or newer")
    entries, outline = site.entries(), site.outline
    if any(entry["gradients"] for entry in outline["entries"]):
        raise NotApplied(RECORDS_GRADIENTS)
    if outline["state"]:
        raise NotApplied("the step changes the model's buffers")
    wanted, buckets = plan_shapes(site, entries, options.shapes)
    if len(wanted) * sum(weight.nbytes for weight in site.module.parameters()) > _MOST_BYTES:
        raise NotApplied(f"its compiled code would hold over {_MOST_BYTES >> 30} GB of weights")
    files: dict[str, str] = {}
    forms: list[Form] = []

    def build(form: Form, call: Call, inputs: Structure, tensors: list[Tensor]) -> None:
        program, form = exported(call, inputs, tensors, form)
        forms.append(form)
        digest, _ = fingerprint(call, inputs, form)
        if site.folder:
            files[digest] = str(_package(program, site.folder / f"{digest}.pt2"))

    at_each_form(site, entries, wanted, build)
    step = {"forms": forms, "buckets": buckets}
    return {"steps": [step], "targets": [name for name, _ in entries], "refused": [], "files": files}


def _package(program: Any, path: Path) -> Path:
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{id(program)}.pt2")
        try:
            packages.build(program, draft)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise Unsupported(f"torch cannot compile it: {type(error).__name__}: {cause}") from error
        draft.replace(path)
    return path


def count(proof: Proof) -> int:
    return proof.rise_of("compiled")
