"""Weights in bf16 or fp16, so that no step pays for casting them and the activations are half the size."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..traits import LayerOptions, Traits

TRAITS: Traits = {
    "precision": "lower",
    "tries": [{"dtype": "bf16"}, {"dtype": "fp16"}],
    # First, so that every other change is tested in the precision that it will run in.
    "order": -20,
    "conflicts": ["autocast"],
}


@dataclass(frozen=True)
class Options(LayerOptions):
    dtype: Annotated[Literal["fp16", "bf16"], "the weights' type. By default, bf16."] = "bf16"
