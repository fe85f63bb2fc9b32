"""Linear layers in int8. Each is first tried on the step's own input, and left alone if it suffers."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import LayerOptions, ShareOptions, Traits

TRAITS: Traits = {
    "precision": "lossy",
    "tries": [{}, {"weights_only": True}],
    "order": 10,
    "conflicts": ["packed_weights"],
}


@dataclass(frozen=True)
class Options(LayerOptions, ShareOptions):
    weights_only: Annotated[bool, "keep the inputs in floating point, which suits generation."] = False

    @property
    def dtype(self) -> str | None:
        """The type that it multiplies in, if that is not the model's own."""
        return None if self.weights_only else "int8"
