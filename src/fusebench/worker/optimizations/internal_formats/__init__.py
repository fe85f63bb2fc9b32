"""Let torch_npu keep new tensors in the NPU's own layouts, such as FRACTAL_NZ."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "tries": [{}, {"allowed": False}],
    "devices": ["npu"],
    "permanent": True,
    "order": -50,
}


@dataclass(frozen=True)
class Options:
    allowed: Annotated[
        bool, "false forbids them, so that convolutions can be captured. By default, true."
    ] = True
