"""Softmax attention as one kernel. Its layers are found by the calls that they make in a real step."""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same", "order": 10, "conflicts": ["torch_compile"]}
Options = LayerOptions
