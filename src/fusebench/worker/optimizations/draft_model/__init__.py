"""Let a smaller model guess the next tokens, and check several in one call of the large one."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

# A search tries it only as a variant, which names the model.
TRAITS: Traits = {
    "precision": "same",
    "tries": [],
    "order": 80,
    "generates": True,
    "conflicts": ["prompt_lookup", "torch_compile"],
}


@dataclass(frozen=True)
class Options:
    draft: Annotated[str, "the smaller model: a name on the hub, or a folder's full path."]
    tokens: Annotated[int, "the most tokens that are guessed at a time."] = 4
