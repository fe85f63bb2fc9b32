"""This worker as one of a side's ranks."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from .precision import around_operators

RENDEZVOUS = "FUSEBENCH_RENDEZVOUS"
FOLDER = "rank-{}"
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# HCCL's ports are fixed by default, and both sides hold a group on the same cards.
_HCCL_PORT_RANGES = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")
# The host has time limits of its own, and says which of them was passed.
_PATIENCE = timedelta(hours=24)
_NO_MEETINGS = ("send", "recv", "wait", "wrap")


@dataclass(frozen=True)
class Rank:
    number: int = 0
    count: int = 1
    rendezvous: str | None = None
    """The file through which the ranks find each other. A worker that runs alone has none."""

    @classmethod
    def of_this_process(cls) -> "Rank":
        # Taken out, so that no program which the workload starts takes itself for one of our ranks.
        if rendezvous := os.environ.pop(RENDEZVOUS, None):
            return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), rendezvous)
        return cls()

    def device(self, first: str) -> str:
        kind, _, index = first.partition(":")
        return first if kind == "cpu" or not self.number else f"{kind}:{int(index or 0) + self.number}"

    def folder(self, shared: str) -> Path:
        return Path(shared, FOLDER.format(self.number)) if self.count > 1 else Path(shared)

    def cores(self, shared: list[int]) -> list[int]:
        each = len(shared) // self.count
        return shared[self.number * each : (self.number + 1) * each] or shared

    def join(self, device: str) -> None:
        if not self.rendezvous:
            return
        import torch
        from torch import distributed

        kind = device.partition(":")[0]
        if kind == "npu":
            for variable in _HCCL_PORT_RANGES:
                os.environ.setdefault(variable, "auto")
        distributed.init_process_group(
            _BACKENDS[kind],
            store=distributed.FileStore(self.rendezvous, self.count),  # type: ignore[attr-defined]
            rank=self.number,
            world_size=self.count,
            timeout=_PATIENCE,
            # Or NCCL's barrier would open the GPU with the rank's number, which may be someone else's.
            device_id=torch.device(device) if kind == "cuda" else None,
        )

    def wait_for_all(self) -> None:
        if self.count > 1:
            from torch import distributed

            distributed.barrier()


def arrivals(step: Callable[[], object], synchronize: Callable[[], None], watch: bool) -> list[float]:
    """Runs a step, and returns when this rank reached each collective and the end, by the machine's clock."""
    times: list[float] = []

    def note() -> None:
        synchronize()
        times.append(time.monotonic())

    def note_collective(operator: Any, call: Callable[..., Any], args: Sequence[Any]) -> Any:
        if "c10d" in operator.namespace and not any(word in operator.__name__ for word in _NO_MEETINGS):
            note()
        return call(*args)

    with around_operators(note_collective) if watch else nullcontext():
        step()
    note()
    return times
