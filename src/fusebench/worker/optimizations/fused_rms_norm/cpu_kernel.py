"""The CPU's fused RMSNorm, as the torch operator `fused::rms_norm`.

torch's own rms_norm is decomposed on a CPU. Inductor fuses it, but takes many seconds in every fresh
process, and its guards cost more than a small layer gains. This kernel compiles in under a second.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..runtime.tracing import is_traced
from ..runtime.unsupported import Unsupported

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC"]
# The best first; not every compiler has OpenMP or knows its own processor.
_TUNINGS = (("-march=native", "-fopenmp"), ("-fopenmp",), ("-march=native",), ())
_LIBRARY = torch.library.Library("fused", "FRAGMENT")


def _compile() -> ctypes.CDLL:
    """Build it anew in each process: a cached build could be for another machine that shares the folder."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/rms_norm.so"
        for tuning in _TUNINGS:
            try:
                command = [*compiler, *_FLAGS, *tuning, str(_SOURCE), "-o", built, "-lm"]
                subprocess.run(command, check=True, capture_output=True, text=True)
                return ctypes.CDLL(built)
            except subprocess.CalledProcessError as error:
                fault = error.stderr.strip()[-300:]
            except OSError as error:
                fault = str(error)
    raise Unsupported(f"the CPU kernel needs a C compiler. Install gcc, or name one in CC ({fault})")


def load_kernel() -> None:
    # Each recipe has a copy of this file, and one process may load several.
    if hasattr(torch.ops.fused, "rms_norm"):
        return
    library = _compile()
    entries = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        entries[dtype] = library[f"rms_norm_{str(dtype).removeprefix('torch.')}"]
        entries[dtype].argtypes = [
            *[ctypes.c_void_p] * 3,
            *[ctypes.c_int64] * 3,
            ctypes.c_float,
            ctypes.c_int,
        ]
        entries[dtype].restype = None

    def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        width = x.shape[-1]
        if weight.shape != (width,):
            raise Unsupported(f"a weight of {tuple(weight.shape)} met rows of {width}")
        output = x.new_empty(x.shape)
        if not x.numel():
            return output
        stride = width
        if not x.is_contiguous():
            x = x.reshape(-1, width)
            x = x if x.stride(1) == 1 else x.contiguous()
            stride = x.stride(0)
        if weight.dtype != torch.float32 or not weight.is_contiguous():
            weight = weight.float().contiguous()
        pointers = x.data_ptr(), weight.data_ptr(), output.data_ptr()
        entries[x.dtype](*pointers, x.numel() // width, width, stride, eps, torch.get_num_threads())
        return output

    _LIBRARY.define("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor")
    _LIBRARY.impl("rms_norm", rms_norm, "CPU")
    _LIBRARY.impl("rms_norm", lambda x, weight, eps: x.new_empty(x.shape), "Meta")


def cpu_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    if not is_traced():
        load_kernel()
    learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    run: Callable[..., torch.Tensor] = _WithGradient.apply if learns else torch.ops.fused.rms_norm.default
    return run(x, weight, eps)


class _WithGradient(torch.autograd.Function):
    """Only the forward pass is fused."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> Any:
        context.save_for_backward(x, weight)
        context.eps = eps
        return torch.ops.fused.rms_norm.default(x, weight, eps)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = context.saved_tensors
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + context.eps)
        normed, weighted = x * scale, gradients[0].float() * weight
        for_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        for_weight = (gradients[0] * normed).reshape(-1, len(weight)).sum(0)
        return for_x.to(x.dtype), for_weight.to(weight.dtype), None
