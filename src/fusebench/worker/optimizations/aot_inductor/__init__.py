"""Compile the model ahead of time with AOTInductor. Every later process only loads the result."""

from ..traits import ShapeOptions, Traits

TRAITS: Traits = {
    "precision": "same",
    "devices": ["cpu", "cuda"],
    "order": 100,
    # The last three decide in each call, which compiled code cannot.
    "conflicts": ["torch_compile", "graph_replay", "step_cache", "fused_attention", "fused_rotary"],
    "compiles": True,
    "ahead_of_time": True,
    "needs_cc": True,
}

Options = ShapeOptions
