"""An allocator whose segments grow, so that less memory is lost between them."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "environment": {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"},
    "devices": ["npu"],
    "permanent": True,
}
