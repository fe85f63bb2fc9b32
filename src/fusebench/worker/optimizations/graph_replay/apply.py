"""Record the kernels that a call launches, and replay them without Python: CUDA graphs, or NPU graphs.

The first call with given shapes runs as it is, and the second is recorded. Python code inside the model
does not run again, so the graphs are dropped whenever an attribute of a layer changes.
"""

import os
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..runtime.handle import Call, Handle
from ..runtime.selecting import select
from ..runtime.unsupported import Unsupported

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Each graph holds the memory of a whole call. Further shapes run without one.
_MOST_GRAPHS = 4
_REMEMBERED = 64


def apply(module: nn.Module, layers: Sequence[str], device: str) -> Handle:
    require_capture(device)
    handle = Handle()
    for layer in select(module, layers):
        replayer = Replayer(device, handle.counts)
        handle.wrap(layer, partial(partial, replayer.call))
        handle.resets.append(replayer.reset)
        inner = list(layer.modules())
        # A graph holds the addresses of the weights, and runs no hook.
        handle.copies(inner)
        handle.assume(inner, "layers")
        handle.assume(inner[1:], "no hooks")
    return handle


def require_capture(device: str) -> None:
    if device == "npu" and os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise Unsupported("no graph can be captured with TASK_QUEUE_ENABLE=2")


class Replayer:
    def __init__(self, device: str, counts: Counter[str]) -> None:
        self._device, self._counts = device, counts
        # A graph has one set of buffers.
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        self._seen: deque[object] = deque(maxlen=_REMEMBERED)
        self._graphs: list[tuple[object, CapturedCall | None]] = []

    def call(self, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Autograd, and whatever watches the operators, would see nothing of a replay.
        if torch.is_grad_enabled() or is_in_torch_dispatch_mode() or _is_capturing(self._device):
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        with self._lock:
            if graph := self._graph_for(forward, leaves, structure):
                self._counts["replays"] += 1
                return graph.replay(leaves)
            return forward(*args, **kwargs)

    def _graph_for(self, forward: Call, leaves: list[Any], structure: Any) -> "CapturedCall | None":
        lowered = torch.is_autocast_enabled(self._device) and torch.get_autocast_dtype(self._device)
        modes = (lowered, torch.is_inference_mode_enabled())
        try:
            key = (structure, modes, *(described(leaf, self._device, "takes") for leaf in leaves))
        except Unsupported:
            return None
        for known, graph in self._graphs:
            if known == key:
                return graph
        if key not in self._seen or len(self._graphs) == _MOST_GRAPHS:
            self._seen.append(key)
            return None
        try:
            graph = CapturedCall(forward, self._device, *tree_unflatten(leaves, structure))
        except Unsupported as error:
            warnings.warn(f"Calls with these shapes run without a graph: {error}", stacklevel=2)
            graph = None
        self._graphs.append((key, graph))
        return graph


def _is_capturing(device: str) -> bool:
    return bool(torch.get_device_module(device).is_current_stream_capturing())


@cache
def _capturing_stream(device: str, index: int) -> Any:
    """torch's own is on the device of the process's first capture."""
    return torch.get_device_module(device).Stream(index)


def _capture_shown_to_transformers(device: str) -> AbstractContextManager[object]:
    """It knows captures only on CUDA and XPU, and would read a padding mask back from an NPU."""
    utilities = sys.modules.get("transformers.utils.import_utils")
    if device != "npu" or not hasattr(utilities, "is_cuda_stream_capturing"):
        return nullcontext()
    return patch.object(utilities, "is_cuda_stream_capturing", partial(_is_capturing, device))


def described(leaf: object, device: str, verb: str) -> object:
    """Return all of an argument that a recording takes as fixed."""
    if isinstance(leaf, Tensor) and leaf.device.type == device:
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    if isinstance(leaf, _CONSTANTS):
        return type(leaf), leaf
    what = (
        f"a tensor on {leaf.device}" if isinstance(leaf, Tensor) else f"a value of type {type(leaf).__name__}"
    )
    raise Unsupported(f"the model {verb} {what}, which a replay would not follow")


class CapturedCall:
    def __init__(self, forward: Call, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        api = torch.get_device_module(device)
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        self._inputs = tree_flatten((args, kwargs))[0]
        self._graph = api.NPUGraph() if device == "npu" else api.CUDAGraph()
        # A weight that autocast has cached is freed later, while the graph still reads it.
        uncached = torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False)
        # A capture on another device than the model's would be empty, and each replay give the same answer.
        indices = (leaf.device.index for leaf in self._inputs if isinstance(leaf, Tensor))
        index = next(indices, api.current_device())
        try:
            # A capture that fails at its end stays on its own stream, unless the outer one is set again.
            with (
                uncached,
                _capture_shown_to_transformers(device),
                api.device(index),
                api.stream(api.current_stream()),
                api.graph(self._graph, stream=_capturing_stream(device, index)),
            ):
                self._output = forward(*args, **kwargs)
        except RuntimeError as error:
            # Ending a spoilt capture fails too, and says less.
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise Unsupported(f"the model's call cannot be captured: {cause}") from error
        for leaf in tree_flatten(self._output)[0]:
            described(leaf, device, "returns")

    def replay(self, leaves: list[Any]) -> Any:
        for held, given in zip(self._inputs, leaves, strict=True):
            if isinstance(held, Tensor):
                held.copy_(given)
        self._graph.replay()
        # The next replay writes over the graph's own.
        return tree_map_only(Tensor, Tensor.clone, self._output)
