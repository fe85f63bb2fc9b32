"""Watching one step, to learn how it enters the model: by `forward`, by `generate`, or by several parts."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...workloads.base import Workload
from ..runtime.assumptions import kind_of, own_tensors
from ..runtime.outline import EntryPoint, Example, Outline, pattern_of
from .flow import eagerly
from .swapping import swapped, watching

_MOST_EXAMPLES = 16
# A longer list of numbers is data, such as token ids, and no setting.
_MOST_NUMBERS = 4


def outline_of(workload: Workload) -> Outline:
    root = workload.module
    layers = dict(root.named_modules())
    classes = defaultdict(set)
    for name, layer in layers.items():
        classes[pattern_of(name)].add(kind_of(layer))
    recorder, before = _Recorder(_MOST_EXAMPLES + len(workload.inputs.planned)), _buffers(layers)
    calls = [
        (layer, method, watching(getattr(layer, method), partial(recorder.call, name, method)))
        for name, layer in layers.items()
        if layer is root or not isinstance(layer, torch.jit.ScriptModule)
        for method in ("forward", *_methods(type(layer)))
    ]
    with eagerly(), swapped(calls):
        inputs = workload.inputs
        inputs.in_turn(workload.probe, inputs.planned)()
        examples = list(recorder.examples)
        # A recipe is not warmed up on the other inputs, but they may enter the model in other ways.
        if others := [number for number in range(len(inputs.shapes)) if number not in inputs.planned]:
            inputs.in_turn(workload.probe, others)()
    after = _buffers(layers)
    changed = [
        list(place)
        for place, (tensor, version) in after.items()
        if place not in before or before[place][0] is not tensor or before[place][1] != version
    ]
    return {
        "entries": list(recorder.entries.values()),
        "classes": {pattern: sorted(names) for pattern, names in classes.items()},
        "state": changed,
        "examples": examples,
    }


def _methods(kind: type[nn.Module]) -> list[str]:
    """Return the methods that a class adds to those of torch."""
    if kind.__module__.startswith("torch."):
        return []
    added = (name for name in dir(kind) if not hasattr(nn.Module, name) and not name.startswith("__"))
    return [name for name in added if inspect.isfunction(inspect.getattr_static(kind, name))]


def _buffers(layers: dict[str, nn.Module]) -> dict[tuple[str, str], tuple[Tensor, int]]:
    return {
        (owner, name): (tensor, 0 if tensor.is_inference() else tensor._version)
        for owner, layer in layers.items()
        for name, tensor in own_tensors(layer).items()
        if name not in layer._parameters
    }


class _Running(threading.local):
    in_method = False
    in_forward = False
    gradients: tuple[bool, ...] = ()
    """Whether they were enabled in each `forward` that the running method has called."""


class _Recorder:
    def __init__(self, most_examples: int) -> None:
        self._most_examples = most_examples
        self.entries: dict[tuple[str, str], EntryPoint] = {}
        self.examples: list[Example] = []
        self._running = _Running()

    def call(self, layer: str, method: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running, is_forward = self._running, method == "forward"
        if running.in_forward or (running.in_method and not is_forward):
            return call(*args, **kwargs)
        example = None if running.in_method else _example(layer, method, args, kwargs)
        earlier = running.gradients if running.in_method else ()
        running.gradients = (*earlier, torch.is_grad_enabled()) if is_forward else ()
        flag = "in_forward" if is_forward else "in_method"
        setattr(running, flag, True)
        try:
            output = call(*args, **kwargs)
        finally:
            setattr(running, flag, False)
        if running.gradients:
            self._note(layer, method, running.gradients[-1] if is_forward else any(running.gradients), output)
            if example and example not in self.examples and len(self.examples) < self._most_examples:
                self.examples.append(example)
        return output

    def _note(self, layer: str, method: str, gradients: bool, output: object) -> None:
        entry = self.entries.setdefault(
            (layer, method), {"layer": layer, "method": method, "gradients": False, "returns": []}
        )
        entry["gradients"] |= gradients
        returned = {_name(leaf.dtype) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)}
        entry["returns"] = sorted({*entry["returns"], *returned})


def _example(layer: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example | None:
    """Describe a call. A keyword that cannot be described, such as a text, is left out."""
    positional = list(filter(None, map(_described, args)))
    if len(positional) < len(args):
        return None
    return {
        "layer": layer,
        "method": method,
        "args": positional,
        "kwargs": dict(_described_items(kwargs)),
        "inference_mode": torch.is_inference_mode_enabled(),
        "autocast": {
            kind: _name(torch.get_autocast_dtype(kind))
            for kind in sorted({"cpu", "cuda", torch._C._get_privateuse1_backend_name()})
            if torch.is_autocast_enabled(kind)
        },
    }


def _described(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Tensor) and not value.is_nested:
        described = {"shape": list(value.shape), "dtype": _name(value.dtype), "device": value.device.type}
        is_permuted = value.layout == torch.strided and not value.is_contiguous()
        return described | ({"order": list(value.dim_order())} if is_permuted else {})
    if value is None or type(value) in (bool, int, float):
        return {"constant": value}
    if type(value) is dict:
        return {"dict": dict(_described_items(value))}
    if type(value) not in (tuple, list) or sum(isinstance(x, int | float) for x in value) > _MOST_NUMBERS:
        return None
    items = list(map(_described, value))
    return {type(value).__name__: items} if all(items) else None


def _described_items(values: dict[Any, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in values.items():
        if isinstance(key, str) and (described := _described(value)):
            yield key, described


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
