"""Sana's gated convolutional feed-forward block, with matrix products, no transposes and a fused gate."""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same", "order": -6, "conflicts": ["conv1x1_as_matmul"]}
Options = LayerOptions
