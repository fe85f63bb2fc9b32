"""Convolutions with the channels innermost, the order in which oneDNN and cuDNN compute them."""

from ..traits import LayerOptions, Traits

# torch_npu has no such memory format: CANN chooses a layout of its own.
TRAITS: Traits = {"precision": "same", "devices": ["cpu", "cuda"], "order": -10}
Options = LayerOptions
