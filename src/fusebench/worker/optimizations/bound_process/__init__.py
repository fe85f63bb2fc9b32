"""torch_npu binds the process to the cores that fall to its card."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "environment": {"CPU_AFFINITY_CONF": "1"},
    "devices": ["npu"],
    "permanent": True,
}
