"""Records the operators of one decoding step, and cuts them into pieces where each layer writes its keys.

All but the first piece and the last are then the same code with other weights, which is compiled once. So the
time to compile does not grow with the model's depth. torch.export would take longer to trace a whole model
than this takes to start.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..runtime.unsupported import Unsupported

_ATEN = torch.ops.aten
# A piece gets its inputs contiguous, where a recorded view may not fit. A literal must not be written to.
_SAFER = {
    _ATEN.view.default: _ATEN.reshape.default,
    _ATEN._unsafe_view.default: _ATEN.reshape.default,
    _ATEN.lift_fresh.default: _ATEN.clone.default,
}
_OF_A_PRODUCT = {
    _ATEN._to_copy.default,
    _ATEN.bitwise_and.Scalar,
    _ATEN.__lshift__.Scalar,
    _ATEN.mul.Tensor,
    _ATEN.add.Tensor,
    _ATEN.sum.dim_IntList,
}


@dataclass(frozen=True, slots=True)
class Value:
    """Stands for a tensor."""

    number: int


@dataclass(frozen=True, slots=True)
class Length:
    """Stands for the size of an axis of one of a piece's inputs."""

    input: int
    axis: int


class Operation(NamedTuple):
    operator: Any
    args: Any
    kwargs: Any
    outputs: list[int]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(function, item) for item in value]
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    return function(value)


def _tensors(result: Any) -> list[Tensor]:
    return [
        item for item in (result if isinstance(result, list | tuple) else [result]) if torch.is_tensor(item)
    ]


class Recorder(TorchDispatchMode):
    def __init__(self, cuts: Collection[Tensor]) -> None:
        """A new piece starts at each write to one of `cuts`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[Tensor] = []
        self.made: set[int] = set()
        self.pieces: list[list[Operation]] = [[]]
        self._numbers: dict[int, int] = {}
        self._cuts = set(map(id, cuts))
        self._computes = True
        self._outputs: dict[str, Tensor] = {}

    @contextmanager
    def without_values(self) -> Iterator[None]:
        """Record a product's operators but do not compute them, which would take longer than all the rest."""
        self._computes = False
        try:
            yield
        finally:
            self._computes = True

    def _zeros_for(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        key = repr((func, _mapped(lambda x: (x.shape, x.dtype) if torch.is_tensor(x) else x, args), kwargs))
        if key not in self._outputs:
            self._outputs[key] = func(
                *_mapped(lambda x: x.to("meta") if torch.is_tensor(x) else x, args), **kwargs
            )
        like = self._outputs[key]
        return torch.zeros((), dtype=like.dtype).expand(like.shape)

    def number_of(self, tensor: Tensor) -> int:
        return self._numbers[id(tensor)] if id(tensor) in self._numbers else self._new(tensor)

    def _new(self, tensor: Tensor) -> int:
        self._numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not set(types) <= {Tensor, nn.Parameter}:
            # Such as a quantised weight. Its own operators then arrive here.
            return NotImplemented
        if torch.Tag.data_dependent_output in func.tags:
            raise Unsupported("the model's decoding step reads a tensor's value in Python")
        if func is _ATEN.index_copy_.default and id(args[0]) in self._cuts:
            self.pieces.append([])
        given = _mapped(lambda x: Value(self.number_of(x)) if torch.is_tensor(x) else x, (args, kwargs or {}))
        if self._computes or func not in _OF_A_PRODUCT:
            result = func(*args, **(kwargs or {}))
        else:
            result = self._zeros_for(func, args, kwargs or {})
        if outputs := list(map(self._new, _tensors(result))):
            self.made.update(outputs)
            self.pieces[-1].append(Operation(_SAFER.get(func, func), given[0], given[1], outputs))
        return result


class Piece(nn.Module):
    """A run of operators as a function of all the tensors that it reads, weights included."""

    def __init__(self, recorder: Recorder, number: int, needed: set[int], lengths: Collection[int]) -> None:
        """It returns the values in `needed` that it makes. An axis of one of `lengths` may vary."""
        super().__init__()
        operations = recorder.pieces[number]
        made = [value for operation in operations for value in operation.outputs]
        read: dict[int, None] = {}
        for operation in operations:
            _mapped(lambda x: read.setdefault(x.number) if isinstance(x, Value) else None, operation[1:3])
        self.reads = sorted(read.keys() - set(made), key=list(read).index)
        self.writes = [value for value in made if value in needed]
        self._example = [
            recorder.tensors[value].clone(memory_format=torch.contiguous_format)
            if value in recorder.made
            else recorder.tensors[value].detach()
            for value in self.reads
        ]
        axes = [
            (Length(at, axis), size)
            for at, x in enumerate(self._example)
            for axis, size in enumerate(x.shape)
        ]
        self.varying = [axis for axis, size in axes if size in lengths]
        symbols = {size: axis for axis, size in reversed(axes) if size in lengths}
        local = {value: at for at, value in enumerate([*self.reads, *made])}

        def renamed(x: Any) -> Any:
            return (
                Value(local[x.number]) if isinstance(x, Value) else symbols.get(x, x) if type(x) is int else x
            )

        self._code = [(each.operator, *_mapped(renamed, each[1:3])) for each in operations]
        self._returned = [local[value] for value in self.writes]
        forms = [
            (x.dtype, [symbols.get(size, size) for size in x.shape], x.is_contiguous() or x.stride())
            for x in self._example
        ]
        self.digest = hashlib.sha256(repr((self._code, self._returned, forms)).encode()).hexdigest()

    def example(self) -> tuple[Tensor, ...]:
        return tuple(self._example)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values = list(inputs)

        def resolved(x: Any) -> Any:
            if isinstance(x, Length):
                return inputs[x.input].shape[x.axis]
            return values[x.number] if isinstance(x, Value) else x

        for operator, args, kwargs in self._code:
            values += _tensors(operator(*_mapped(resolved, args), **_mapped(resolved, kwargs)))
        return [values[number].contiguous() for number in self._returned]


def pieces_of(recorder: Recorder, result: Tensor, lengths: Collection[int]) -> Sequence[Piece]:
    needed, pieces = {recorder.number_of(result)}, []
    for number in reversed(range(len(recorder.pieces))):
        pieces.append(Piece(recorder, number, needed, lengths))
        needed.update(pieces[-1].reads)
    return pieces[::-1]
