"""Fuse the activation and the product of gated MLPs: SwiGLU, and GEGLU with either form of GELU.

A block is a candidate if its input goes to two layers, or to one that gives two halves. With those layers
replaced by drawn values, what is left of the block shows which gate it computes.
"""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same", "order": -5}
Options = LayerOptions
