"""Converts the model for ONNX Runtime, and quantises its linear layers with that runtime's own tool."""

from collections.abc import Collection
from pathlib import Path

from torch import nn

from ...protocol import Plan
from ..finding import artefacts
from ..finding.runtimes import Quantiser, Samples, plan_in_runtime
from ..finding.site import Proof, Site
from ..runtime.programs import copy_limits, library
from . import Options
from .apply import MODEL, TELEMETRY_OFF, engine_for, sources_of

NEVER_RAN = artefacts.NEVER_RAN


def find(site: Site, options: Options) -> Plan:
    library("onnxscript", TELEMETRY_OFF)
    quantiser = Quantiser(_quantise, kinds=(nn.Linear,)) if options.int8 else None
    return plan_in_runtime(site, engine_for, "fp32", quantiser, options.share)


def _quantise(source: Path, target: Path, samples: Samples, exempt: Collection[str]) -> None:
    """It scales each input when it is given, so it needs no samples. Its int8 convolutions are slow."""
    import onnx

    model = onnx.load(source / MODEL)
    # The quantiser turns a Gemm into a MatMul, whose weight then has another shape than is noted here.
    del model.graph.value_info[:]
    left = [node.name for node in model.graph.node if not sources_of(node.name).isdisjoint(exempt)]
    library("onnxruntime.quantization", TELEMETRY_OFF).quantize_dynamic(
        model,
        target / MODEL,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        nodes_to_exclude=[*left, *(f"{name}_MatMul" for name in left)],
        use_external_data_format=True,
    )
    copy_limits(source, target)


def count(proof: Proof) -> int:
    return proof.rise_of("compiled")
