"""Converts the model for OpenVINO, and quantises it with NNCF on the step's own inputs."""

import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path

from ...protocol import Plan
from ..finding import artefacts
from ..finding.rounding import Rounding, weight_bits
from ..finding.runtimes import Quantiser, Samples, plan_in_runtime
from ..finding.site import Proof, Site
from ..runtime.programs import arrays_of, copy_limits, library
from . import Options
from .apply import MODEL, TELEMETRY_OFF, core, engine_for, save, source_of

NEVER_RAN = artefacts.NEVER_RAN
# NNCF's own default for a linear layer.
_ROUNDING = Rounding(smoothing=0.95)


def find(site: Site, options: Options) -> Plan:
    core()
    if options.int8:
        library("nncf", TELEMETRY_OFF)
    dtype, quantiser = options.dtype, Quantiser(_quantise, _ROUNDING) if options.int8 else None
    plan = plan_in_runtime(site, partial(engine_for, dtype), dtype, quantiser, options.share)
    plan["steps"][0]["dtype"] = dtype
    if dtype == "bf16":
        plan["precision"] = "bfloat16"
    return plan


def _quantise(source: Path, target: Path, samples: Samples, exempt: Collection[str]) -> None:
    nncf, model = library("nncf", TELEMETRY_OFF), core().read_model(source / MODEL)
    # Its own `set_log_level` would also change handlers that belong to others.
    logging.getLogger("nncf").setLevel(logging.ERROR)
    kinds = {node.get_friendly_name(): node.get_type_name() for node in model.get_ops()}
    # Embeddings and the products of attention add error in int8, and save next to nothing.
    ignored = [
        name
        for name, kind in kinds.items()
        if source_of(name) in exempt
        or kind in ("Gather", "ScaledDotProductAttention")
        or (kind == "MatMul" and not source_of(name).startswith(("linear", "addmm")))
    ]
    is_transformer = "MVN" in kinds.values() or "ScaledDotProductAttention" in kinds.values()
    quantised = nncf.quantize(
        model,
        nncf.Dataset([arrays_of(tensors, {}) for tensors in samples]),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        ignored_scope=nncf.IgnoredScope(names=ignored, validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            # In a transformer it takes longer than all the rest.
            disable_bias_correction=is_transformer,
            overflow_fix=nncf.OverflowFix.ENABLE if weight_bits() < 8 else nncf.OverflowFix.DISABLE,
        ),
    )
    save(quantised, target)
    copy_limits(source, target)


def count(proof: Proof) -> int:
    return proof.rise_of("compiled")
