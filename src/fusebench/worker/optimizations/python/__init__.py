"""A user's own change: a function that is handed the module, or the step where there is no module."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from ..traits import Function, Traits

TRAITS: Traits = {
    "precision": "same",
    "tries": [],
    "permanent": True,
}


@dataclass(frozen=True)
class Options:
    function: Annotated[Function, "`file.py:apply`, called with the workload's module to change it in place."]
    params: Annotated[dict[str, Any], "keyword arguments of the function."] = field(default_factory=dict)
