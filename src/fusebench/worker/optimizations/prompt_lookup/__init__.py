"""Guess the next tokens from the prompt, and check several in one call. It gains where the text quotes."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "order": 80,
    "generates": True,
    "conflicts": ["draft_model", "torch_compile"],
}


@dataclass(frozen=True)
class Options:
    tokens: Annotated[int, "the most tokens that are guessed at a time."] = 7
