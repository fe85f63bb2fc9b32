"""Keeps calls on different streams of a device from using a graph's buffers, or derived weights, at once."""

from typing import Any

import torch
from torch import nn


class StreamOrder:
    """The host runs ahead of the device, so a lock on the host orders only the calls of one stream."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._api: Any = None
        self._last: Any = None

    def follow(self, module: nn.Module | None) -> None:
        """Order the calls on this module's device from now on. None needs no order."""
        weights = () if module is None else module.parameters()
        devices = (weight.device for weight in weights if weight.device.type in ("cuda", "npu"))
        self._device = next(devices, None)
        self._api = self._device and torch.get_device_module(self._device)
        if self._last is None:
            self._last = self.other_stream()

    def other_stream(self) -> Any:
        """Return this thread's stream, unless the last call was on it."""
        if not self._api:
            return None
        stream = self._api.current_stream(self._device)
        if self._last is not None and stream == self._last:
            return None
        # The caller's own graph must not depend on work outside it.
        return None if self._api.is_current_stream_capturing() else stream

    def move_to(self, stream: Any) -> None:
        if self._last is not None:
            stream.wait_stream(self._last)
        self._last = stream
