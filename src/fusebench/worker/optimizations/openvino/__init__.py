"""Run the model in OpenVINO, in fp32 or bf16, and with int8 if asked."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..traits import RUNTIME, LayerOptions, ShareOptions, Traits

TRAITS: Traits = {
    **RUNTIME,
    "tries": [
        {"dtype": "bf16"},
        {"dtype": "fp32"},
        {"dtype": "bf16", "int8": True},
        {"dtype": "fp32", "int8": True},
    ],
    "conflicts": [*RUNTIME["conflicts"], "onnxruntime"],
}


@dataclass(frozen=True)
class Options(LayerOptions, ShareOptions):
    dtype: Annotated[Literal["fp32", "bf16"], "the precision to compute in. By default, fp32."] = "fp32"
    int8: Annotated[bool, "multiply in int8, with the runtime's own quantiser."] = False
