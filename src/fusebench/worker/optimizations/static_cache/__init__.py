"""Decode over a cache of fixed size, with the step compiled on a CPU and replayed on a device."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "order": 100,
    "generates": True,
    # The last two decide in each call, which compiled code cannot.
    "conflicts": [
        "torch_compile",
        "aot_inductor",
        "graph_replay",
        "task_queue",
        "fused_attention",
        "fused_rotary",
    ],
    "compiles": True,
    "ahead_of_time": True,
    "captures": True,
    "needs_cc": True,
}
