"""CANN's prebuilt kernels, in place of ones that it compiles for each shape."""

from ..traits import Traits

TRAITS: Traits = {"precision": "same", "devices": ["npu"], "permanent": True, "order": -50}
