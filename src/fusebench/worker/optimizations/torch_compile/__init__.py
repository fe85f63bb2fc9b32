"""Compile the workload's module, or its step where it has none."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..traits import ShapeOptions, Traits

TRAITS: Traits = {
    "precision": "same",
    "tries": [
        {"frozen": True, "devices": ["cpu"]},
        {"backend": "npugraph_ex", "devices": ["npu"]},
        {"backend": "torchair", "frozen": True, "devices": ["npu"]},
        {},
        {"mode": "reduce-overhead", "devices": ["cuda"]},
        {"frozen": True, "devices": ["cuda"]},
        {"npu_backend": "dvm", "devices": ["npu"]},
        {"npu_backend": "mlir", "devices": ["npu"]},
        {"npu_backend": "ascendc", "devices": ["npu"]},
        {"mode": "max-autotune", "devices": ["cuda"]},
        {"mode": "max-autotune", "frozen": True, "devices": ["cpu"]},
    ],
    # Last, so that it sees every other change.
    "order": 100,
    "compiles": True,
    "needs_cc": True,
}


@dataclass(frozen=True)
class Options(ShapeOptions):
    mode: Annotated[
        Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None,
        "its mode.",
    ] = None
    backend: Annotated[
        str, "its backend. By default, inductor. An NPU also has npugraph_ex and torchair."
    ] = "inductor"
    frozen: Annotated[bool, "treat the weights as constants. For inference only."] = False
    npu_backend: Annotated[
        Literal["mlir", "dvm", "ascendc"] | None, "Inductor's code generator on an NPU. By default, Triton."
    ] = None
