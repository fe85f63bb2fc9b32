"""Checking that the chosen compiler can run here. It takes the model's calls, or else the step."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.buckets import plan_shapes
from ..finding.inference import RECORDS_GRADIENTS
from ..finding.site import Proof, Site
from ..graph_replay.apply import require_capture
from ..runtime.unsupported import Unsupported
from . import Options

NEVER_RAN = "no compiled graph ran; torch.compile fell back to eager code, or the step bypasses the module"
_NPU_GRAPHS = ("npugraph_ex", "npugraphs")


def find(site: Site, options: Options) -> Plan:
    if obstacle := _obstacle(site, options):
        raise NotApplied(obstacle)
    entries, defaults = site.entries(), asdict(Options())
    chosen = {key: value for key, value in asdict(options).items() if value != defaults[key]}
    step = {key: value for key, value in chosen.items() if key not in ("layers", "shapes")}
    step = {"entries": entries, **step, **_shapes(site, entries, options.shapes)}
    return {"steps": [step], "targets": [name for name, _ in entries], "refused": []}


def _shapes(site: Site, entries: list[list[str]], shapes: str | None) -> dict[str, Any]:
    """Where there is no traffic to go by, torch makes a size dynamic once it has changed."""
    if not (shapes or (len(site.timed_inputs) > 1 and entries)):
        return {}
    try:
        assert site.module is not None
        forms, buckets = plan_shapes(site, entries, shapes)
    except (NotApplied, Unsupported):
        if shapes:
            raise
        return {}
    # torch guards its own code, so no range needs proving. These are the ones that `warm_up` covers.
    return {"forms": [{**form, "ranges": form["seen"]} for form in forms], "buckets": buckets}


def _obstacle(site: Site, options: Options) -> str | None:
    backend, npu_backend, on_npu = options.backend, options.npu_backend, site.device_kind == "npu"
    if (npu_backend or backend in ("torchair", *_NPU_GRAPHS)) and not on_npu:
        return f"{npu_backend or backend} is for an NPU, and the device is {site.device}"
    if npu_backend and (backend != "inductor" or options.mode not in (None, "default")):
        return "npu_backend goes with no other backend than inductor, and with no mode"
    if on_npu and backend == "inductor" and npu_backend in (None, "dvm") and not find_spec("triton"):
        return "on an NPU this form of Inductor needs Triton. Run: pip install triton-ascend"
    if options.frozen and backend not in ("inductor", "torchair"):
        return f"only inductor and torchair freeze weights, and the backend is {backend}"
    if options.frozen and any(entry["gradients"] for entry in site.outline["entries"]):
        return f"with frozen weights {RECORDS_GRADIENTS}"
    if backend in _NPU_GRAPHS:
        require_capture("npu")
        if backend not in torch.compiler.list_backends(exclude_tags=()):
            return f"this torch_npu has no backend {backend}"
    return None


def check(site: Site, plan: Plan, apply: Callable[[], object]) -> None:
    (step,) = plan["steps"]
    vendors = step.get("npu_backend") or (step.get("backend") == "torchair" and "torchair")
    try:
        apply()
    except (ImportError, RuntimeError) as error:
        if not vendors:
            raise
        # Inductor answers an unknown option with a list of all that it knows.
        cause = str(error).partition(", known options")[0].strip()
        raise NotApplied(f"this torch_npu cannot use {vendors}: {cause}") from None


def count(proof: Proof) -> int:
    return proof.rise_of("graphs")
