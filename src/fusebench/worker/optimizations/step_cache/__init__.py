"""A first-block cache for diffusion. Its blocks and its timestep are found by watching the first steps."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

TRAITS: Traits = {
    "precision": "lossy",
    "at_work": "blocks",
    "tries": [{"threshold": 0.2}, {"threshold": 0.2, "extrapolate": True}],
    "ladder": ("threshold", (0.6, 0.4, 0.3, 0.2, 0.14, 0.1, 0.07, 0.05, 0.03, 0.02)),
    "order": 80,
}


@dataclass(frozen=True)
class Options:
    threshold: Annotated[
        float, "the change of the first block's work below which a step is reused. By default, 0.1."
    ] = 0.1
    extrapolate: Annotated[bool, "continue the line through the last two full steps' work."] = False
