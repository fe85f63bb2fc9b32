"""Linear layers read 4-bit weights while they decode. Reading a prompt stays as it is."""

from dataclasses import dataclass

from ..traits import LayerOptions, ShareOptions, Traits

# After int8_weights, which then serves the prompt and the layers that this one leaves.
TRAITS: Traits = {
    "precision": "lossy",
    "at_work": "int4",
    "devices": ["cpu", "npu"],
    "order": 25,
    "generates": True,
}


@dataclass(frozen=True)
class Options(LayerOptions, ShareOptions):
    pass
