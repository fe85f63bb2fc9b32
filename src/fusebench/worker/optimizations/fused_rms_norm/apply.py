"""RMSNorm over the last axis as one kernel: ours on a CPU, torch's on CUDA, and torch_npu's on an NPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Handle
from ..runtime.selecting import select
from ..runtime.unsupported import Unsupported
from .cpu_kernel import cpu_rms_norm, load_kernel

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CUDA_KERNEL = "aten::_fused_rms_norm"


def apply(module: nn.Module, layers: Sequence[str], **settings: Any) -> Handle:
    """The settings are the fields of `FusedNorm`."""
    handle = Handle()
    for layer in select(module, layers):
        held = next(chain(layer.parameters(), module.parameters()), None)
        if held is not None:
            make_ready(held.device.type)
        handle.replace(layer, FusedNorm(layer, **settings).forward_or_plain)
    return handle


@dataclass(frozen=True, eq=False)
class FusedNorm:
    layer: nn.Module
    eps: float
    weight: str | None = "weight"
    bias: str | None = None
    """This and `weight` name attributes of the layer."""
    one_plus_weight: bool = False
    returns: str = "input"
    """The output's type: that of the `input`, of the `weight`, the `wider` of the two, or `float32`."""
    contiguous: bool = False
    """Otherwise the output's axes lie in memory in the order of the input's."""

    def forward_or_plain(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Leave to the layer's own code what no kernel takes, such as fp64 or a weight of another length."""
        (x,) = args or kwargs.values()
        weight = getattr(self.layer, self.weight) if self.weight else None
        fits = weight is None or (weight.dtype in _DTYPES and weight.shape == x.shape[-1:])
        if fits and x.dtype in _DTYPES and x.device.type in ("cpu", "cuda", "npu"):
            return self.forward(x)
        plain: Tensor = type(self.layer).forward(self.layer, *args, **kwargs)
        return plain

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = args or kwargs.values()
        if self.contiguous or x.is_contiguous():
            return self._normed(x)
        if x.dim() > 2 and x.transpose(-3, -2).is_contiguous():
            # As the heads of attention lie. No copy is needed.
            return self._normed(x.transpose(-3, -2)).transpose(-3, -2)
        y = self._normed(x)
        like_input = torch.empty_like(x, dtype=y.dtype)
        return y if like_input.is_contiguous() else like_input.copy_(y)

    def _normed(self, x: Tensor) -> Tensor:
        weight = getattr(self.layer, self.weight) if self.weight else x.new_ones(x.shape[-1])
        dtype = output_dtype(self.returns, x.dtype, weight.dtype)
        if dtype == torch.float32 and x.dtype in _DTYPES[1:]:
            x = x.float()
        y = rms_norm(x, weight, self.eps, self.one_plus_weight)
        if self.bias:
            y = y + getattr(self.layer, self.bias)
        return y if y.dtype == dtype else y.to(dtype)


def output_dtype(returns: str, input: torch.dtype, weight: torch.dtype) -> torch.dtype:
    if returns == "wider":
        return input if input == weight else torch.promote_types(input, weight)
    return input if returns == "input" else weight if returns == "weight" else torch.float32


def make_ready(device: str) -> None:
    if device == "cpu":
        load_kernel()
    # Older releases have the same function, but run it as separate kernels without a word.
    elif device == "cuda" and not (
        hasattr(torch.ops.aten, "_fused_rms_norm")
        and torch._C._dispatch_has_kernel_for_dispatch_key(_CUDA_KERNEL, "CUDA")
    ):
        raise Unsupported(f"torch {torch.__version__} has no fused RMSNorm for CUDA; install 2.9 or later")


def rms_norm(x: Tensor, weight: Tensor, eps: float, one_plus_weight: bool = False) -> Tensor:
    """Return the norm in the input's type. It never falls back to separate kernels."""
    if x.dtype not in _DTYPES or weight.dtype not in _DTYPES:
        raise Unsupported(f"the fused RMSNorm takes fp32, fp16 or bf16, not {x.dtype} with {weight.dtype}")
    device = x.device.type
    if device == "cpu":
        return cpu_rms_norm(x, 1 + weight.float() if one_plus_weight else weight, eps)
    if one_plus_weight and not (device == "npu" and _suits_gemma_kernel(x, weight)):
        # In 16 bits, the sum would lose most of a small weight.
        return rms_norm(x.float(), 1 + weight.float(), eps).to(x.dtype)
    if device == "npu":
        return _on_npu(x, weight.to(x.dtype), eps, one_plus_weight)
    return nn.functional.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps).to(x.dtype)


def _suits_gemma_kernel(x: Tensor, weight: Tensor) -> bool:
    """It has no backward pass, and older releases cannot trace it."""
    learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return x.dtype == weight.dtype and not learns and not torch.compiler.is_compiling()


def _on_npu(x: Tensor, weight: Tensor, eps: float, one_plus_weight: bool) -> Tensor:
    import torch_npu

    if not x.numel():
        return x * weight
    rows = x if 2 <= x.dim() <= 8 else x.reshape(-1, x.shape[-1])
    y: Tensor
    if one_plus_weight:
        y = torch_npu.npu_gemma_rms_norm(rows.contiguous(), weight.contiguous(), epsilon=eps)[0]
    else:
        y = torch_npu.npu_rms_norm(rows, weight, epsilon=eps)[0]
    return y if rows is x else y.reshape(x.shape)
