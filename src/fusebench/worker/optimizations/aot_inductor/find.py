"""Finds the calls that a step makes of the model, and compiles each of them once."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.inference import RECORDS_GRADIENTS
from ..finding.site import Proof, Site
from ..finding.swapping import watched_forwards
from ..runtime.selecting import select_entries
from ..runtime.unsupported import Unsupported
from . import Options, packages
from .tracing import fingerprint, name_of, split

NEVER_RAN = "no compiled code ran, since the step's inputs have other shapes in every call"
_OLDEST_TORCH = "2.9"
_MOST_SHAPES = 4
# A recipe holds the weights once for each shape.
_MOST_BYTES = 2 << 30


def find(site: Site, options: Options) -> Plan:
    if torch.__version__ < _OLDEST_TORCH:
        raise NotApplied(f"it needs torch {_OLDEST_TORCH} or newer")
    entries, outline = site.entries(), site.outline
    if any(entry["gradients"] for entry in outline["entries"]):
        raise NotApplied(RECORDS_GRADIENTS)
    if outline["state"]:
        raise NotApplied("the step changes the model's buffers")
    tuned: dict[str, None] = {}
    _at_each_call(site, entries, lambda call, inputs: tuned.setdefault(name_of(inputs)))
    if len(tuned) > _MOST_SHAPES:
        raise NotApplied(
            f"one step calls the model with {len(tuned)} shapes, and at most {_MOST_SHAPES} are compiled"
        )
    if len(tuned) * sum(weight.nbytes for weight in site.module.parameters()) > _MOST_BYTES:
        raise NotApplied(f"its compiled code would hold over {_MOST_BYTES >> 30} GB of weights")
    files: dict[str, str] = {}
    built: set[str] = set()

    def build(folder: Path, call: Callable[..., Any], inputs: Any) -> None:
        if (name := name_of(inputs)) not in built:
            built.add(name)
            digest, _ = fingerprint(call, inputs)
            files[digest] = str(_package(call, inputs, folder / f"{digest}.pt2"))

    if site.folder:
        _at_each_call(site, entries, partial(build, site.folder))
    step = {"entries": entries, "tuned": list(tuned)}
    return {"steps": [step], "targets": [name for name, _ in entries], "refused": [], "files": files}


def _at_each_call(site: Site, entries: list[list[str]], visit: Callable[[Any, Any], object]) -> None:
    """Visit the calls where they are made, since the step may have turned autocast on."""
    depth = 0

    def watched(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            if depth == 1:
                visit(forward, split((args, dict(sorted(kwargs.items()))))[0])
            return forward(*args, **kwargs)
        finally:
            depth -= 1

    with watched_forwards((layer, watched) for layer, _ in select_entries(site.module, entries)):
        site.workload.new_stepper()()
        site.workload.probe()


def _package(call: Callable[..., Any], inputs: Any, path: Path) -> Path:
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{id(call)}.pt2")
        try:
            packages.build(call, inputs, draft)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise Unsupported(
                f"torch cannot export and compile it: {type(error).__name__}: {cause}"
            ) from error
        draft.replace(path)
    return path


def count(proof: Proof) -> int:
    return proof.rise_of("compiled")
