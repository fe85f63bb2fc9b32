"""Fuse each GroupNorm whose output goes to SiLU alone, be that a layer or a call of the function."""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {"precision": "same"}
Options = LayerOptions
