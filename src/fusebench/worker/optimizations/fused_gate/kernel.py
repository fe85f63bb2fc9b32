"""activation(gate) * up, in as few kernels as the device allows."""

import torch
from torch import Tensor, nn

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_NPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_GELU_MUL_WIDTH, _GELU_MUL_ROWS, _GELU_MUL_ALIGNMENT_BYTES = 1024, 200_000, 32


def activated(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return nn.functional.silu(x)
    return nn.functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if _suits_npu(gate) and gate.dtype == up.dtype:
        return gated_halves(torch.cat([gate, up], -1), activation)
    y = activated(gate, activation)
    return y * up if y.requires_grad or up.requires_grad or y.dtype != up.dtype else y.mul_(up)


def gated_halves(both: Tensor, activation: str, gate_first: bool = True, dim: int = -1) -> Tensor:
    if not _suits_npu(both):
        first, second = both.chunk(2, dim)
        return gated(first, second, activation) if gate_first else gated(second, first, activation)
    import torch_npu

    y: Tensor
    if activation == "silu":
        ordered = both.contiguous() if gate_first else torch.cat(both.chunk(2, dim)[::-1], dim)
        y = torch_npu.npu_swiglu(ordered, dim=dim)
    # Older releases have only the second, which also writes out the activation.
    elif gate_first and dim == -1 and hasattr(torch_npu, "npu_gelu_mul") and _suits_gelu_mul(both):
        y = torch_npu.npu_gelu_mul(both, approximate="tanh" if activation == "gelu_tanh" else "none")
    else:
        approximate = int(activation == "gelu_tanh")
        y = torch_npu.npu_geglu(both, dim=dim, approximate=approximate, activate_left=gate_first)[0]
    return y


def _suits_npu(x: Tensor) -> bool:
    return x.device.type == "npu" and x.dtype in _NPU_DTYPES and x.numel() > 0 and x.dim() <= 8


def _suits_gelu_mul(both: Tensor) -> bool:
    """It has no backward pass, and torchair has no converter for it."""
    width = both.shape[-1]
    aligned = width * both.element_size() % _GELU_MUL_ALIGNMENT_BYTES == 0
    small = width <= _GELU_MUL_WIDTH and both.numel() // width <= _GELU_MUL_ROWS
    return aligned and small and both.dim() >= 2 and not (both.requires_grad or torch.compiler.is_compiling())
