"""A first-block cache for diffusion. Its blocks and its timestep are found by watching the first steps."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

TRAITS: Traits = {
    "precision": "lossy",
    "tries": [{"threshold": 0.1}, {"threshold": 0.2}, {"threshold": 0.05}],
    "order": 80,
}


@dataclass(frozen=True)
class Options:
    threshold: Annotated[
        float, "the change of the first block's work below which a step is reused. By default, 0.1."
    ] = 0.1
