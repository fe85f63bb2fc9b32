"""Run a padded batch as groups of rows of similar length, each cut to its longest row."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import LayerOptions, Traits

TRAITS: Traits = {
    "precision": "same",
    # It decides in each call, so it goes round a compiler or a runtime.
    "order": 110,
    "conflicts": ["graph_replay", "step_cache"],
}


@dataclass(frozen=True)
class Options(LayerOptions):
    call_tokens: Annotated[
        int | None, "what one more call costs, as a number of tokens. By default, it is measured."
    ] = None
