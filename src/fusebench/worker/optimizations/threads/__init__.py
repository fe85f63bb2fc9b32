"""Another number of threads. It spends more cores, so a search tries only the counts that it is given."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "tries": [],
    "devices": ["cpu"],
    "permanent": True,
    "order": -50,
}


@dataclass(frozen=True)
class Options:
    count: Annotated[int, "how many threads torch uses."]
