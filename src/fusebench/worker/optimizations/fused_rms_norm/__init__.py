"""Replace decomposed RMSNorm layers by the device's single kernel.

A layer is recognised by what it computes. A copy of it is run on drawn inputs and weights, which tells its
epsilon, which tensor is its weight, and the type that it returns.
"""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same", "needs_cc": True}
Options = LayerOptions
