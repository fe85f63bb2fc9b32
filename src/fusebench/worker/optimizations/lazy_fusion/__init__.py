"""torch_npu fuses runs of small operators in eager code."""

from ..traits import Traits

TRAITS: Traits = {
    "precision": "same",
    "environment": {"TORCH_NPU_LAZY_FUSION": "True"},
    "devices": ["npu"],
    "permanent": True,
}
