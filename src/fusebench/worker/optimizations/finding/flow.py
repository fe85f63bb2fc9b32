"""The data flow of one real step: which layers ran, and what read each tensor. No value is kept."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..runtime.selecting import named_layers
from .site import Site
from .swapping import watched_forwards

Around = Callable[..., Any]
"""Stands in for a layer's forward. Its first argument is that forward."""


@dataclass(frozen=True)
class Seen:
    """A tensor at one moment. Two that are equal held the same values."""

    memory: int
    writes: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: str = field(compare=False)


@dataclass(eq=False)
class LayerCall:
    layer: nn.Module
    input: Seen | None
    """Its first argument, if that is a tensor."""
    further_arguments: int
    with_gradients: bool
    autocast: bool
    start: int
    end: int = sys.maxsize
    """With `start`, the range of the step's operators that ran within it."""
    output: Seen | None = None
    inner: list["LayerCall"] = field(default_factory=list)

    def descendants(self) -> Iterator["LayerCall"]:
        for call in self.inner:
            yield call
            yield from call.descendants()


class TensorRead(NamedTuple):
    at: int
    operator: str
    tensor: Seen
    caller: LayerCall | None


class DataFlow:
    def __init__(self) -> None:
        self.calls: dict[nn.Module, list[LayerCall]] = {}
        """In the order of each layer's first call."""
        self.reads: dict[int, list[TensorRead]] = defaultdict(list)
        """By the memory that is read. Taking a view is no read."""
        self.writers: dict[tuple[int, int], str] = {}
        """The operator that left a tensor's memory as it is, by `memory` and `writes`."""
        self.kept: set[int] = set()
        """The memory that the step returned, or left in someone's hands."""
        self.trains = False
        self._operators = 0
        self._ran: set[tuple[nn.Module, str]] = set()
        self._writes: dict[int, int] = defaultdict(int)
        self._open: list[LayerCall] = []
        # While a storage is weakly held, no other gets its address.
        self._storages: dict[int, StorageWeakRef] = {}

    def later_reads(self, call: LayerCall) -> list[TensorRead]:
        """Return the reads of the memory that the call returned."""
        return [read for read in self.reads[call.output.memory] if read.at >= call.end] if call.output else []

    def fused_operator(self, layer: nn.Module, names: tuple[str, ...]) -> str | None:
        """Return which of these operators the layer's own code runs."""
        return next((name for name in names if (layer, name) in self._ran), None)

    def weights_are_private(self, layer: nn.Module) -> bool:
        """Return whether only the layer's own calls touch its tensors."""
        tensors = filter(None, map(self._see, [*layer.parameters(), *layer.buffers()]))
        return all(
            read.caller is not None and read.caller.layer is layer
            for tensor in tensors
            for read in self.reads[tensor.memory]
        )

    def _see(self, value: Any) -> Seen | None:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return None
        storage = StorageWeakRef(value.untyped_storage())
        memory = self._storages.setdefault(storage.cdata, storage).cdata
        place = int(value.storage_offset()), tuple(value.shape), value.stride()
        return Seen(memory, self._writes[memory], *place, value.dtype, value.device.type)

    def _all_seen(self, values: Any) -> list[Seen]:
        return list(filter(None, map(self._see, tree_leaves(values))))

    def _around(self, layer: nn.Module) -> Around:
        def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first, *further = [*args, *kwargs.values()] or [None]
            seen = self._see(first)
            autocast = bool(seen and seen.device != "meta" and torch.is_autocast_enabled(seen.device))
            call = LayerCall(layer, seen, len(further), torch.is_grad_enabled(), autocast, self._operators)
            self.calls.setdefault(layer, []).append(call)
            if self._open:
                self._open[-1].inner.append(call)
            self._open.append(call)
            try:
                output = forward(*args, **kwargs)
            finally:
                self._open.pop()
            call.end, call.output = self._operators, self._see(output)
            return output

        return around

    def _run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = self._all_seen((args, kwargs))
        result = operator(*args, **kwargs)
        name, mutates = operator.__name__.partition(".")[0], operator._schema.is_mutable
        results = {tensor.memory for tensor in self._all_seen(result)}
        given = {tensor.memory for tensor in inputs}
        if mutates or not results or results - given:
            for tensor in inputs:
                caller = self._open[-1] if self._open else None
                self.reads[tensor.memory].append(TensorRead(self._operators, name, tensor, caller))
            # Those that change a list of tensors return nothing.
            for memory in (results or given) if mutates else results - given:
                self._writes[memory] += 1
                self.writers[memory, self._writes[memory]] = name
        self._operators += 1
        self._ran.update((call.layer, name) for call in self._open[-1:])
        self.trains |= torch._C._current_graph_task_id() != -1
        return result


def record(site: Site, operators: bool = True) -> DataFlow:
    """Run the step once. Without `operators`, only the calls of layers are noted."""
    flow = DataFlow()

    class Watch(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Otherwise torch imports its compiler, which takes seconds, only to keep it out of here.
            return "torch._dynamo" in sys.modules

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return flow._run_operator(func, args, kwargs or {})

    layers = [
        layer for _, layer in named_layers(site.module) if not isinstance(layer, torch.jit.ScriptModule)
    ]
    with Watch() if operators else nullcontext():  # type: ignore[no-untyped-call]
        output = step_with(site, {layer: flow._around(layer) for layer in layers})
    flow.kept = {tensor.memory for tensor in flow._all_seen(output)}
    # Its graph for the backward pass would keep every tensor alive.
    del output
    flow.kept |= {memory for memory, storage in flow._storages.items() if not storage.expired()}
    return flow


def step_with(site: Site, arounds: Mapping[nn.Module, Around]) -> object:
    """Run the step once. Hooks would miss a direct call of `forward`, and turn off torch's fast paths."""
    with eagerly(), watched_forwards(arounds.items()):
        return site.probe()


def eagerly() -> AbstractContextManager[object]:
    """Keep a model that compiles itself from compiling our wrappers with it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
