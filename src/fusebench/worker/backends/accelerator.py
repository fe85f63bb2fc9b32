"""What CUDA and Ascend share: torch gives both a module with the same calls."""

from importlib import import_module
from typing import Any

from ..errors import WorkloadError
from .base import Backend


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
        self._graph_bytes = 0

    def synchronize(self) -> None:
        self.api.synchronize(self.index)

    def reset_peak_memory(self) -> None:
        # This also releases the workspaces of earlier operators, and the pools of graphs that are gone.
        self.api.empty_cache()
        self.api.reset_peak_memory_stats(self.index)
        # A graph's intermediate tensors count as free, yet each replay uses them and nothing else can.
        pools = (segment for segment in self._segments() if any(segment.get("segment_pool_id", ())))
        self._graph_bytes = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)

    def peak_memory_bytes(self) -> int | None:
        return int(self.api.max_memory_allocated(self.index)) + self._graph_bytes + self._workspace_bytes()

    def memory_headroom(self) -> tuple[int, int] | None:
        free, _ = self.api.mem_get_info(self.index)
        return int(self.api.memory_reserved(self.index)) + self._workspace_bytes(), int(free)

    def _segments(self) -> list[dict[str, Any]]:
        return [segment for segment in self.api.memory_snapshot() if segment["device"] == self.index]

    def _workspace_bytes(self) -> int:
        """Returns what torch_npu's second allocator holds at queue level 2. Only the snapshot shows it."""
        held_bytes: int = sum(segment["total_size"] for segment in self._segments())
        return max(0, held_bytes - int(self.api.memory_reserved(self.index)))

    def describe(self) -> dict[str, str | None]:
        return {"device_name": self.api.get_device_name(self.index), "torch": str(self.torch.__version__)}
