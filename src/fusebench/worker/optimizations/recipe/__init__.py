"""A recipe's exported code, applied as its user would apply it."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Function, Traits

TRAITS: Traits = {
    "precision": "same",
    "tries": [],
    "permanent": True,
}


@dataclass(frozen=True)
class Options:
    function: Annotated[Function, "`FOLDER/fusebench_recipe.py:apply`."]
