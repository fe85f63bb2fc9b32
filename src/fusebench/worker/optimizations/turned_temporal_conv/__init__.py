"""Turn a convolution over frames from a kernel of (k, 1) to (1, k), as Ascend's Sana-Video recipe does."""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same"}
Options = LayerOptions
