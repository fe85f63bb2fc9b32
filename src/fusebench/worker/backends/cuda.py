"""An NVIDIA GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import NotApplied
from .accelerator import Accelerator, require
from .base import Backend, RmsNorm
from .kineto import profile_steps

_ADVICE = "Install the NVIDIA driver and a CUDA build of torch."
_FUSED = "aten::_fused_rms_norm"


class Cuda(Accelerator):
    def describe(self) -> dict[str, str | None]:
        return super().describe() | {"cuda": self.torch.version.cuda}

    def profile(self, step: Callable[[], object], folder: Path, options: dict[str, Any]) -> None:
        profile_steps(step, self.synchronize, folder, options, cuda=True)

    def fused_rms_norm(self) -> RmsNorm:
        # Older releases have the same function, but run it as separate kernels without a word.
        dispatcher = self.torch._C
        if not (
            hasattr(self.torch.ops.aten, "_fused_rms_norm")
            and dispatcher._dispatch_has_kernel_for_dispatch_key(_FUSED, "CUDA")
        ):
            raise NotApplied(
                f"torch {self.torch.__version__} has no fused RMSNorm for CUDA; install 2.9 or later"
            )
        rms_norm = self.torch.nn.functional.rms_norm
        return self.guarded(lambda hidden, weight, eps: rms_norm(hidden, hidden.shape[-1:], weight, eps))


def create(device: str) -> Backend:
    return Cuda(device, require("torch", _ADVICE), _ADVICE)
