"""Level 2 of torch_npu's task queue, which moves more of each launch off the main thread."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "environment": {"TASK_QUEUE_ENABLE": "2"},
    "devices": ["npu"],
    "permanent": True,
}
