"""Activation checkpointing of the model's repeated blocks: less memory, for more time."""

from ..traits import LayerOptions, Traits

# It never saves time, so a search does not try it.
TRAITS: Traits = {"precision": "same", "order": 70, "tries": []}
Options = LayerOptions
