"""A residual sum and the RMSNorm after it as one kernel. Pairs are found in the data flow of a real step.

torch has no such kernel for a CPU or CUDA. There `fused_rms_norm` or a compiler does the job.
"""

from ..traits import LayerOptions, Traits

TRAITS: Traits = {
    "precision": "same",
    "devices": ["npu"],
    "order": 10,
    "conflicts": ["torch_compile", "autocast"],
}
Options = LayerOptions
