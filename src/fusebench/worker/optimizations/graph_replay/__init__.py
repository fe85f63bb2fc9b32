"""Replay the model's kernels from a graph. It gains where the device waits for the host."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "devices": ["cuda", "npu"],
    # Outside autocast. torch_compile has modes of its own that replay, and a cache decides on the host.
    "order": 95,
    "captures": True,
    "conflicts": ["torch_compile", "task_queue", "step_cache"],
}
