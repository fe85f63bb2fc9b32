"""What CUDA and Ascend share: torch gives both a module with the same calls."""

from importlib import import_module
from typing import Any

from ..errors import NotApplied, WorkloadError
from .base import Backend, RmsNorm


def require(module: str, advice: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise WorkloadError(f"Cannot import {module} ({error.__cause__ or error}). {advice}") from None


class Accelerator(Backend):
    def __init__(self, device: str, torch: Any, advice: str) -> None:
        super().__init__(device)
        self.kind, _, index = device.partition(":")
        self.index = int(index or 0)
        self.torch = torch
        self.api = getattr(torch, self.kind)
        if self.index >= (count := self.api.device_count()):
            raise WorkloadError(f"There is no {device}: torch {torch.__version__} sees {count}. {advice}")
        # Otherwise the first call opens device 0, which may be someone else's.
        self.api.set_device(self.index)

    def synchronize(self) -> None:
        self.api.synchronize(self.index)

    def reset_peak_memory(self) -> None:
        self.api.reset_peak_memory_stats(self.index)

    def peak_memory_bytes(self) -> int | None:
        return int(self.api.max_memory_allocated(self.index))

    def memory_headroom(self) -> tuple[int, int] | None:
        free, _ = self.api.mem_get_info(self.index)
        return int(self.api.memory_reserved(self.index)), int(free)

    def describe(self) -> dict[str, str | None]:
        return {"device_name": self.api.get_device_name(self.index), "torch": str(self.torch.__version__)}

    def guarded(self, kernel: RmsNorm) -> RmsNorm:
        """`kernel`, given only what it runs fused: a float on this device, and a weight of the same dtype."""
        torch = self.torch
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        ones: dict[tuple[int, Any], Any] = {}

        def rms_norm(hidden: Any, weight: Any, eps: float) -> Any:
            if hidden.device.type != self.kind or hidden.dtype not in dtypes:
                raise NotApplied(
                    f"the fused RMSNorm takes fp32, fp16 or bf16 on {self.device}, "
                    f"and was given {hidden.dtype} on {hidden.device}"
                )
            if weight is None:
                key = (hidden.shape[-1], hidden.dtype)
                if key not in ones:
                    ones[key] = hidden.new_ones(key[0])
                weight = ones[key]
            return kernel(hidden, weight if weight.dtype == hidden.dtype else weight.to(hidden.dtype), eps)

        return rms_norm
