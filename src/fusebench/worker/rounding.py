"""Runs a step as a lower precision would round it, to measure how far honest rounding moves its output."""

import statistics
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .precision import is_product, operator_name, tensors_in
from .protocol import Rounding

# Up to fp16's, the bits are those of a type that models run in. More stand for sums in another order.
_LOW_PRECISION_BITS = 11
# On a shifted grid, values that have no more bits than the grid move too.
_GRID_SHIFT = 1.1
# Autocast computes these in fp32.
_LOSSES = ("loss", "log_softmax")
# One such operator holds several products, whose results cannot be reached.
_WHOLE_LAYERS = ("encoder_layer", "multi_head", "rnn", "lstm")


class Rounder:
    """Rounds the inputs and the result of each matrix product, and the values that follow from them.

    Under autocast, a result is in the lower precision if all its inputs are. With `low_weights` it is if any
    input is, or is a weight. What depends on neither, such as a table of positions, keeps its precision.
    """

    def __init__(self, rounding: Rounding) -> None:
        import torch

        self._torch = torch
        self._bits, self._low_weights = rounding["bits"], rounding["low_weights"]
        self._grid = rounding["grid"]
        self._lowers = self._bits <= _LOW_PRECISION_BITS
        self._lowered: weakref.WeakSet[Any] = weakref.WeakSet()
        self._operands: list[list[object]] = []

    @property
    def passes(self) -> int:
        """Estimates how often the model ran, from how often a typical product's matrices were used."""
        uses = Counter(key for keys in self._operands for key in set(keys))
        return statistics.median_low([max(map(uses.__getitem__, keys)) for keys in self._operands] or [1])

    def __call__(self, operator: Any, call: Callable[..., Any], args: Sequence[Any]) -> Any:
        name = operator_name(operator)
        if is_product(name) and not name.endswith("_"):
            return self._product(name, call, args)
        if not self._low_weights and any(word in name for word in _LOSSES):
            return call(*args)
        inputs = [value for value in args if self._is_dense_float(value)]
        in_place = operator._schema.is_mutable
        # A norm takes fp32 weights, and keeps its input's type.
        by_first = in_place or ("norm" in name and not self._low_weights)
        if not (self._lowers and self._gives_low_precision(inputs[:1] if by_first else inputs)):
            return call(*args)
        if operator.is_view or name == "_unsafe_view":
            result = call(*args)
            if self._is_lowered(inputs[0]):
                self._lowered.update(value.untyped_storage() for value in self._floats(result))
            return result
        if self._low_weights and not in_place and name != "embedding":
            args = [self._rounded_input(value, self._bits) for value in args]
        return self._round_result(name, call(*args), self._bits)

    def _product(self, name: str, call: Callable[..., Any], args: Sequence[Any]) -> Any:
        matrices = [value for value in args if self._is_dense_float(value) and value.ndim > 1]
        if matrices:
            self._operands.append([(value.shape, self._checksum(value)) for value in matrices])
        # Positions times frequencies. A sound lower precision keeps these angles in fp32.
        if self._lowers and name in ("mm", "bmm", "matmul") and args[0].shape[-1] == 1:
            return call(*args)
        bits = self._bits - any(word in name for word in _WHOLE_LAYERS)
        rounded = self._rounded_with_strides if "attention" in name else self._rounded_input
        return self._round_result(name, call(*(rounded(value, bits) for value in args)), bits)

    def _checksum(self, value: Any) -> float:
        return float(value.detach().sum(dtype=self._torch.float32))

    def _gives_low_precision(self, inputs: Sequence[Any]) -> bool:
        if self._low_weights:
            return any(self._is_lowered(value) or self._is_weight(value) for value in inputs)
        arrays = [value for value in inputs if value.ndim]
        return bool(arrays) and all(map(self._is_lowered, arrays))

    def _is_weight(self, value: Any) -> bool:
        return isinstance(value if value._base is None else value._base, self._torch.nn.Parameter)

    def _is_lowered(self, value: Any) -> bool:
        return value.untyped_storage() in self._lowered

    def _is_dense_float(self, value: Any) -> bool:
        torch = self._torch
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return bool(is_float and value.layout == torch.strided and not value.is_nested)

    def _floats(self, result: Any) -> list[Any]:
        return list(filter(self._is_dense_float, tensors_in(result)))

    def _rounded_input(self, value: Any, bits: int) -> Any:
        if isinstance(value, list):
            return [self._rounded_input(item, bits) for item in value]
        if not self._is_dense_float(value) or value.element_size() < 4 or self._is_lowered(value):
            return value
        return self._rounded(value, bits)

    def _rounded_with_strides(self, value: Any, bits: int) -> Any:
        """A GPU's attention kernels need the padding that torch has put between the rows of a mask."""
        if not self._is_dense_float(value) or value.is_contiguous() or not value.numel():
            return self._rounded_input(value, bits)
        extent = 1 + sum(
            (size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True)
        )
        return self._rounded_input(value.as_strided([extent], [1]), bits).as_strided(
            value.shape, value.stride()
        )

    def _round_result(self, name: str, result: Any, bits: int) -> Any:
        # A forward kernel's further results are statistics, which stay in fp32.
        for value in self._floats(result)[: None if "backward" in name else 1]:
            value.copy_(self._rounded(value, bits))
            if self._lowers and value.element_size() >= 4:
                self._lowered.add(value.untyped_storage())
        return result

    def _rounded(self, value: Any, bits: int) -> Any:
        torch = self._torch
        is_lowered_here = self._lowers and value.element_size() >= 4
        shift = _GRID_SHIFT ** (self._grid + (not is_lowered_here))
        if shift == 1.0 and bits == 8:
            return value.to(torch.bfloat16).to(value.dtype)
        wide, digits = (value, 53) if value.dtype == torch.float64 else (value.float(), 24)
        # Veltkamp's splitting.
        scaled = wide * shift
        spread = scaled * (2.0 ** max(1, digits - bits) + 1)
        result = (spread - (spread - scaled)) / shift
        return torch.where(result.isfinite(), result, wide).to(value.dtype)
