"""Merge the linear layers of a block that get the same input: Q, K and V, or an MLP's gate and up."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..traits import LayerOptions, Traits

TRAITS: Traits = {
    "precision": "same",
    "tries": [{"pieces": "views"}, {}],
    "order": -25,
}


@dataclass(frozen=True)
class Options(LayerOptions):
    pieces: Annotated[
        Literal["copies", "views"],
        "whether each layer returns a contiguous copy of its part, as by default, or a view.",
    ] = "copies"
