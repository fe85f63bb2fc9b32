"""Linear layers in int8. Each is first tried on the step's own input, and left alone if it suffers."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import LayerOptions, Traits

TRAITS: Traits = {
    "precision": "lossy",
    "tries": [{}, {"weights_only": True, "devices": ["cuda"]}],
    "order": 10,
    "conflicts": ["packed_weights"],
}


@dataclass(frozen=True)
class Options(LayerOptions):
    weights_only: Annotated[bool, "keep the inputs in floating point."] = False
