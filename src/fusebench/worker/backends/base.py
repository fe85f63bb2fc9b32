"""What the worker needs from any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Backend(ABC):
    """One device. Its module's `create(device)` makes it, or raises WorkloadError saying what to install."""

    def __init__(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def synchronize(self) -> None:
        """Returns once all queued work is done."""

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def peak_memory_bytes(self) -> int | None:
        """Returns the most memory in use since the last reset."""

    @abstractmethod
    def memory_headroom(self) -> tuple[int, int] | None:
        """Returns the bytes that this process holds on the device, and the bytes still free there."""

    @abstractmethod
    def describe(self) -> dict[str, str | None]:
        """Returns the device's name and its software's versions, for the fingerprint."""

    @abstractmethod
    def profile(self, step: Callable[[], object], folder: Path, options: dict[str, Any]) -> None:
        """Runs warm-up steps, then records steps into `folder`. `options` is the config's `profile`."""
