"""Convolutions with a kernel of one element, as the matrix products that they are.

On Ascend a convolution converts its operands to a layout of its own and back, which a product does not.
"""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same"}
Options = LayerOptions
