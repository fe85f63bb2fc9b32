"""Rotary embeddings by the device's kernel.

Every Python function of a real step is watched for an output that is its input, turned pair by pair.
"""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same", "order": 10, "conflicts": ["torch_compile"]}
Options = LayerOptions
