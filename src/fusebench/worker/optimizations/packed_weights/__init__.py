"""Weights stored in the layout that the device multiplies in, so that no call has to reorder them."""

from ..traits import LayerOptions, Traits

# After the changes that make new layers or weights.
TRAITS: Traits = {"precision": "same", "devices": ["cpu", "npu"], "order": 20}
Options = LayerOptions
