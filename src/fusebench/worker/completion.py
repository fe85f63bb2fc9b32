"""Waiting for a step's result, where a framework hands it back before it is computed."""

import sys
from concurrent.futures import Future
from typing import Any

from .leaves import leaves

# The backend synchronises torch's devices, and the others compute before they return.
_EAGER = ("builtins", "numpy", "torch", "torch_npu", "pandas", "PIL", "scipy")


class Completion:
    """One side's steps. The first output shows whether there is anything to wait for."""

    def __init__(self) -> None:
        self._is_asynchronous: bool | None = None

    def wait(self, output: object) -> None:
        if self._is_asynchronous is False:
            return
        waited = [_wait_for(leaf) for _, leaf in leaves(output)]
        jax = sys.modules.get("jax")
        # A training step keeps its result, and may return nothing.
        if jax and not any(waited) and (arrays := jax.live_arrays()):
            waited.append(bool(jax.block_until_ready(arrays)))
        self._is_asynchronous = self._is_asynchronous or any(waited)


def _wait_for(value: Any) -> bool:
    """Wait until `value` is computed. Returns whether such a value can ever be unfinished."""
    kind, torch = type(value), sys.modules.get("torch")
    package = kind.__module__.partition(".")[0]
    if hasattr(kind, "block_until_ready"):
        value.block_until_ready()
    elif isinstance(value, Future):
        Completion().wait(value.result())
    elif torch and isinstance(value, torch.Future):
        value.wait()
    elif package == "cupy":
        value.device.synchronize()
    elif package == "tensorflow":
        if "CPU" in getattr(value, "device", "CPU"):
            return False
        sys.modules["tensorflow"].test.experimental.sync_devices()
    elif hasattr(kind, "__array__") and not any(_is_eager(base) for base in kind.__mro__[:-1]):
        # Whatever the framework, it must finish an array before it can hand over the values.
        value.__array__()
    else:
        return False
    return True


def _is_eager(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _EAGER
