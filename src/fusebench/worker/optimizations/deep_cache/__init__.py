"""A cache of a UNet's deep features, after Ma, Fang and Wang, "DeepCache" (2023)."""

from dataclasses import dataclass
from typing import Annotated

from ..traits import Traits

TRAITS: Traits = {
    "precision": "lossy",
    "at_work": "steps",
    "tries": [{"interval": 3}],
    "ladder": ("interval", (10, 7, 5, 4, 3, 2)),
    "order": 80,
    # It decides within each call, which compiled or recorded code cannot.
    "conflicts": ["step_cache", "torch_compile", "aot_inductor", "onnxruntime", "openvino", "graph_replay"],
}


@dataclass(frozen=True)
class Options:
    interval: Annotated[int, "the whole UNet runs once in this many steps. By default, 3."] = 3
