"""A function that applies a rotary embedding, replaced by the device's kernel.

However the function spells its tables, it sends the pair (1, 0) to (cos, sin). So it is called once in a step
on such pairs, without batch or heads, and all layers share the result. The first call with new shapes or
types is compared with the function's own result. What does not fit runs as the model wrote it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Handle
from ..runtime.inline import FLOATS, agree, is_capturing, is_plain, learns, listeners, report, surround
from ..runtime.selecting import select
from .kernel import halves, objection, rotate, tables_for
from .substituting import locate

STATEFUL = "its rotation depends on more than the tensors and numbers that its function is given"
_MOST_FORMS = 64
_SCALARS = (int, float, str, bool, type(None), torch.dtype)
Arguments = dict[str, Any]


def apply(
    module: nn.Module,
    layers: Sequence[str],
    function: str,
    rotates: Sequence[str],
    pairs: str,
    axis: int = -1,
    defined_in: str | None = None,
) -> Handle:
    """`function` is called within the layers, and returns its arguments `rotates`, turned along `axis`.

    It is in the Python module `defined_in`, or else in that of the layers' class.
    """
    chosen = select(module, layers)
    located = locate(import_module(defined_in or type(chosen[0]).__module__), function)
    rotation = Rotation(located.original(), rotates, pairs, axis)
    handle, around = Handle(), located.redirected(rotation)
    for at, layer in enumerate(chosen):
        surround(handle, layer, rotation.within(at, around))
    return handle


@dataclass(frozen=True)
class _Output:
    dtype: torch.dtype
    order: list[int]
    """Its axes as they lie in memory, but for that of the pairs, which is last."""
    back: list[int]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _Tables:
    of_outputs: list[tuple[Tensor, ...]]
    made_from: object
    sources: list[Tensor]
    """Kept, so that no other tensor takes the address of one."""


@dataclass
class _Form:
    """How calls with one set of shapes and types are made."""

    units: list[Tensor]
    outputs: list[_Output]
    kind: type[Any]
    tables: _Tables | None = None


class Rotation:
    def __init__(self, original: FunctionType, rotates: Sequence[str], pairs: str, axis: int) -> None:
        self._original, self._rotates, self._pairs, self._axis = original, rotates, pairs, axis
        self._names = original.__code__.co_varnames[: original.__code__.co_argcount]
        self._forms: dict[object, _Form | str] = {}
        self._entered: set[int] = set()
        self._used: list[_Form] = []

    def within(self, layer: int, around: Callable[..., Any]) -> Callable[..., Any]:
        def entered(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # A new step. Tables may have changed in place unseen, and a captured graph must make its own.
            if layer in self._entered:
                self._entered.clear()
                used, self._used = self._used, []
                for form in used:
                    form.tables = None
            self._entered.add(layer)
            return around(forward, *args, **kwargs)

        return entered

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        form = self.form_for(given)
        if isinstance(form, str):
            report("rotary", form)
            return self._original(*args, **kwargs)
        outputs = self.fused(form, given)
        for at, output in enumerate(outputs if listeners else ()):
            report("rotary", (output, partial(lambda at: _listed(self._original(**given))[at], at)))
        return outputs[0] if form.kind is Tensor else form.kind(outputs)

    def form_for(self, given: Arguments) -> _Form | str:
        """Return how to make the call, or why it cannot be fused."""
        first = given.get(self._rotates[0])
        if not isinstance(first, Tensor):
            return STATEFUL
        device = first.device
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled(device.type),
        )
        key = device, modes, tuple(given), _described(tuple(given.values()))
        form = self._forms.get(key)
        if form is None:
            if is_capturing(device):
                return "its first call with these shapes cannot be checked while a graph is captured"
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._unsuited(given) or self._learned(given)
        return form

    def fused(self, form: _Form, given: Arguments) -> list[Tensor]:
        sources = self._tables_among(given)
        made_from = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in sources]
        tables = form.tables
        if tables is None or tables.made_from != made_from:
            turned = zip(self._turned(given, form.units), form.outputs, strict=True)
            made = [tables_for(tensor.permute(to.order), self._pairs, to.dtype) for tensor, to in turned]
            if tables is None:
                self._used.append(form)
            tables = form.tables = _Tables(made, made_from, sources)
        results = []
        for name, own, to in zip(self._rotates, tables.of_outputs, form.outputs, strict=True):
            x = given[name] if given[name].dtype == to.dtype else given[name].to(to.dtype)
            y = rotate(x.permute(to.order), own, self._pairs).permute(to.back)
            results.append(y if y.stride() == to.strides else _restrided(y, to.strides))
        return results

    def _tables_among(self, given: Arguments) -> list[Tensor]:
        others = (_listed(value) for name, value in given.items() if name not in self._rotates)
        return [argument for values in others for argument in values if isinstance(argument, Tensor)]

    def _unsuited(self, given: Arguments) -> str | None:
        values = [argument for value in given.values() for argument in _listed(value)]
        inputs, tables = [given.get(name) for name in self._rotates], self._tables_among(given)
        if not tables or not all(is_plain(argument) or type(argument) in _SCALARS for argument in values):
            return STATEFUL
        if not all(isinstance(x, Tensor) and x.dtype in FLOATS and x.dim() > 1 and x.numel() for x in inputs):
            return "it turns something other than fp32, fp16 or bf16 values"
        return "its tables are trained" if learns(*tables) else None

    @torch.no_grad()
    def _learned(self, given: Arguments) -> _Form | str:
        inputs = [given[name] for name in self._rotates]
        returned = self._original(**given)
        expected = _listed(returned)
        shapes = [
            tensor.shape if is_plain(tensor) and tensor.dtype in FLOATS else None for tensor in expected
        ]
        if type(returned) not in (Tensor, tuple, list) or shapes != [x.shape for x in inputs]:
            return "its function returns more than what it turned, or another type than fp32, fp16 or bf16"
        try:
            units, turned = self._smallest_units(given, inputs)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return "its function fails on a test input in fp32"
        outputs = [self._layout_of(tensor) for tensor in expected]
        for y, table, to in zip(expected, turned, outputs, strict=True):
            if why := objection(y.permute(to.order), table.permute(to.order), self._pairs):
                return why
        form = _Form(units, outputs, type(returned))
        results = zip(self.fused(form, given), expected, inputs, strict=True)
        if not all(agree(actual, y, x.dtype) for actual, y, x in results):
            return "its function does more than turn pairs"
        return form

    def _smallest_units(self, given: Arguments, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Pairs of (1, 0), without the axes along which no angle changes, and where they are sent."""
        units = [self._unit(x) for x in inputs]
        turned = self._turned(given, units)
        rank = min(x.dim() for x in inputs)
        for axis in (other for other in range(-rank, 0) if other != self._axis):
            fewer = [self._unit(tensor.narrow(axis, 0, 1)) for tensor in units]
            try:
                tried = self._turned(given, fewer)
                same = all(torch.equal(a.expand_as(b), b) for a, b in zip(tried, turned, strict=True))
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue
            if same:
                units, turned = fewer, tried
        return units, turned

    def _unit(self, like: Tensor) -> Tensor:
        unit = torch.zeros_like(like, dtype=torch.float32)
        halves(unit.movedim(self._axis, -1), self._pairs)[0].fill_(1)
        return unit

    @torch.no_grad()
    def _turned(self, given: Arguments, units: list[Tensor]) -> list[Tensor]:
        return list(_listed(self._original(**given | dict(zip(self._rotates, units, strict=True)))))

    def _layout_of(self, y: Tensor) -> _Output:
        last = self._axis % y.dim()
        order = sorted(range(y.dim()), key=lambda axis: (axis == last, -y.stride()[axis]))
        return _Output(y.dtype, order, [order.index(axis) for axis in range(y.dim())], y.stride())


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        return (type(value), value.shape, value.stride(), value.dtype, value.requires_grad)
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return value if type(value) in _SCALARS else type(value)


def _restrided(y: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Callers use `view`, so the output must lie in memory as the original's does."""
    if all(size == 1 or a == b for size, a, b in zip(y.shape, y.stride(), strides, strict=True)):
        return y.as_strided(y.shape, strides)
    return y.new_empty_strided(y.shape, strides).copy_(y)
