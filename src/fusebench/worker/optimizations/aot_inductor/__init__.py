"""Compile the model ahead of time with AOTInductor. Every later process only loads the result."""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {
    "precision": "same",
    "devices": ["cpu", "cuda"],
    "order": 100,
    "conflicts": ["torch_compile", "graph_replay", "step_cache"],
    "compiles": True,
    "ahead_of_time": True,
    "needs_cc": True,
}

Options = LayerOptions
