"""As bound_process, and each of torch_npu's busiest threads also gets a core of its own."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "environment": {"CPU_AFFINITY_CONF": "2"},
    "devices": ["npu"],
    "permanent": True,
    "conflicts": ["bound_process"],
}
