"""Run the model in ONNX Runtime, in fp32, and with int8 if asked."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import RUNTIME, LayerOptions, ShareOptions, Traits

TRAITS: Traits = {**RUNTIME, "tries": [{}, {"int8": True}]}


@dataclass(frozen=True)
class Options(LayerOptions, ShareOptions):
    int8: Annotated[bool, "multiply in int8, with the runtime's own quantiser."] = False
