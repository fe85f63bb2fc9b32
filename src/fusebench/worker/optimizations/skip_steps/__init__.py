"""Call a denoiser in only some steps of a calibrated schedule, and extrapolate its output in the others."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Share, Traits

TRAITS: Traits = {
    "precision": "lossy",
    "at_work": "skipped",
    "tries": [{"skip": 0.72}],
    "ladder": ("skip", (0.88, 0.84, 0.8, 0.76, 0.72, 0.68, 0.62, 0.55, 0.45, 0.35, 0.2)),
    # It decides before each call, so it goes round a compiler, a runtime or a graph.
    "order": 120,
    "conflicts": ["step_cache", "deep_cache"],
}
_HALF = Share(0.5)


@dataclass(frozen=True)
class Options:
    skip: Annotated[Share, "the share of the steps in which the model is not called. By default, 0.5."] = (
        _HALF
    )
