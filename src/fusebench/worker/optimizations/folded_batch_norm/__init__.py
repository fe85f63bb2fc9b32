"""Fold each batch norm into the convolution or linear layer that feeds it.

Any layer that scales and shifts each channel by fixed amounts counts, such as a frozen batch norm.
"""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same", "order": -30}
Options = LayerOptions
