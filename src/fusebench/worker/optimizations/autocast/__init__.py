"""Run the model under torch.autocast."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..traits import LayerOptions, ShareOptions, Traits

TRAITS: Traits = {
    "precision": "lower",
    "tries": [{"dtype": "bf16"}, {"dtype": "fp16"}],
    # It goes round the model's call, with every swapped layer inside and the compiler outside.
    "order": 90,
}


@dataclass(frozen=True)
class Options(LayerOptions, ShareOptions):
    dtype: Annotated[Literal["fp16", "bf16"], "the precision to compute in. By default, bf16."] = "bf16"
