"""Converts the model for ONNX Runtime, and quantises its linear layers with that runtime's own tool."""

import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from ...protocol import Plan
from ..finding import artefacts
from ..finding.rounding import Rounding, channel_peaks, weight_bits
from ..finding.runtimes import Quantiser, Samples, plan_in_runtime
from ..finding.site import Proof, Site
from ..runtime.programs import copy_limits, library
from . import Options
from .apply import MODEL, TELEMETRY_OFF, Session, engine_for, sources_of

NEVER_RAN = artefacts.NEVER_RAN
_ROUNDING = Rounding(smoothing=0.5, per_token=True, outliers_only=True)


def find(site: Site, options: Options) -> Plan:
    library("onnxscript", TELEMETRY_OFF)
    quantiser = Quantiser(_quantise, _ROUNDING, (nn.Linear,)) if options.int8 else None
    return plan_in_runtime(site, engine_for, "fp32", quantiser, options.share)


def _quantise(source: Path, target: Path, samples: Samples, exempt: Collection[str]) -> None:
    """Quantise the matrix products. The runtime's int8 convolutions are slow."""
    import onnx

    from .balancing import balance, products_by_input

    edited = library("onnxruntime.quantization.onnx_model", TELEMETRY_OFF).ONNXModel(
        onnx.load(source / MODEL)
    )
    edited.replace_gemm_with_matmul()
    # The weight of what was a Gemm now has another shape than is noted here.
    del edited.model.graph.value_info[:]
    products = products_by_input(edited.model, lambda name: sources_of(name).isdisjoint(exempt))
    names = [node.name for nodes in products.values() for node in nodes]
    if not names:
        # Another part of the model may have some.
        shutil.copytree(source, target, dirs_exist_ok=True)
        return
    peaks = _peaks(source, list(products), samples)
    balance(edited.model, products, peaks, _ROUNDING)
    edited.topological_sort()
    library("onnxruntime.quantization", TELEMETRY_OFF).quantize_dynamic(
        edited.model,
        target / MODEL,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=names,
        per_channel=True,
        reduce_range=weight_bits() < 8,
        use_external_data_format=True,
    )
    copy_limits(source, target)


def _peaks(source: Path, names: list[str], samples: Samples) -> dict[str, Tensor]:
    """Run the plain model, and return the largest value of each channel of these tensors."""
    import onnx

    model = onnx.load(source / MODEL, load_external_data=False)
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = Session(source, model=model.SerializeToString())
    peaks = [list(map(channel_peaks, session(sample))) for sample in samples]
    return {name: torch.stack(seen).amax(0) for name, *seen in zip(names, *peaks, strict=True)}


def count(proof: Proof) -> int:
    return proof.rise_of("compiled")
