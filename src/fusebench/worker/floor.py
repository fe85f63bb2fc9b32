"""Measures the least time that a device needs for a step's matrix products and convolutions.

This is the roofline model: each product takes at least its arithmetic at the device's best rate, and at
least the reading of its weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .loaded_side import LoadedSide
from .precision import around_operators, is_product, operator_name, tensors_in
from .product_costs import least_s
from .protocol import Floor

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "int4": 0.5}
_SMALLEST_BYTES, _LARGEST_BYTES = 1 << 22, 1 << 29
_FIRST_SIZE, _LARGEST_SIZE = 256, 8192
_LONG_ENOUGH_S = 0.004
_READS_TO_A_WAIT = 4


@dataclass(frozen=True)
class Product:
    operations: int
    weights: int
    """How many of the model's weights it reads."""


def floor_of(side: LoadedSide) -> Floor | None:
    """Return None if the step has no matrix product."""
    products = products_in(side.step, side.workload.module)
    if not sum(product.operations for product in products):
        return None
    held = 0 if side.workload.module is None else sum(w.numel() for w in side.workload.module.parameters())
    rates = {name: rate for name in _BYTES if name != "int4" and (rate := _matrix_rate(side, name))}
    rates |= {"int4": rates["int8"]} if "int8" in rates else {}
    # Weights that fit in a cache are read more quickly, so the buffer is as large as they are.
    # An accelerator reads a small one in less time than a launch takes.
    smallest = _SMALLEST_BYTES if side.backend.device == "cpu" else _LARGEST_BYTES
    sizes = {name: int(min(max(held * _BYTES[name], smallest), _LARGEST_BYTES)) for name in rates}
    bandwidths = {size: _bandwidth(side, size) for size in set(sizes.values())}
    return {
        "operations": sum(product.operations for product in products),
        "weights_read": sum(product.weights for product in products),
        "precisions": {
            name: {
                "operations_per_s": rate,
                "bytes_per_s": bandwidths[sizes[name]],
                "weight_bytes": _BYTES[name],
                "step_s": sum(
                    max(product.operations / rate, product.weights * _BYTES[name] / bandwidths[sizes[name]])
                    for product in products
                ),
            }
            for name, rate in rates.items()
        },
    }


def products_in(step: Callable[[], object], module: Any) -> list[Product]:
    """Run one step and list its products. One that torch cannot count is left out."""
    own = set() if module is None else {w.untyped_storage().data_ptr() for w in module.parameters()}
    products = []

    def note(operator: Any, call: Any, args: Sequence[Any]) -> Any:
        count = flop_registry.get(operator.overloadpacket)
        if operator_name(operator) == "_scaled_dot_product_flash_attention_for_cpu":
            count = _attention_operations
        elif not count and is_product(operator_name(operator)):
            # Under inference_mode, an operator such as `linear` arrives whole.
            with around_operators(note):
                if (output := operator.decompose(*args, **call.keywords)) is not NotImplemented:
                    return output
        output = call(*args)
        if count:
            matrices = [arg for arg in tensors_in(args) if arg.ndim > 1 and arg.layout == torch.strided]
            weights = sum(
                map(_distinct, (arg for arg in matrices if arg.untyped_storage().data_ptr() in own))
            )
            products.append(Product(count(*args, **call.keywords, out_val=output), weights))
        return output

    with around_operators(note):
        step()
    return products


def _distinct(tensor: torch.Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _attention_operations(
    query: Any, key: Any, value: Any, dropout_p: float = 0, is_causal: bool = False, **_: Any
) -> int:
    scores: int = query.shape[:-1].numel() * key.shape[-2]
    return (1 if is_causal else 2) * scores * int(query.shape[-1] + value.shape[-1])


def _matrix_rate(side: LoadedSide, precision: str) -> float:
    """Return the best rate of any kernel, on squares that are large enough to hide the cost of a call."""
    best, size = 0.0, _FIRST_SIZE
    while size <= _LARGEST_SIZE:
        times_s = []
        # Not every device and release has each kernel.
        with suppress(RuntimeError, AttributeError, ImportError):
            for multiply in _kernels(side.backend.device, precision, size):
                times_s.append(least_s(side, multiply))
        if not times_s:
            break
        best = max(best, 2 * size**3 / min(times_s))
        if min(times_s) > _LONG_ENOUGH_S:
            break
        size *= 2
    return best


def _kernels(device: str, precision: str, size: int) -> Iterator[Callable[[], object]]:
    # A card draws less power for zeros, and would then run at a higher clock.
    values = torch.linspace(-99, 99, size * size, device=device).sin_().view(size, size)
    if precision != "int8":
        matrix = values.to(getattr(torch, precision))
        yield partial(torch.mm, matrix, matrix.T)
        if device == "cpu":
            packed = torch.ops.mkldnn._reorder_linear_weight(matrix, size)
            yield partial(torch.ops.mkldnn._linear_pointwise, matrix, packed, None, "none", [], "")
        return
    matrix, scales = (100 * values).to(torch.int8), torch.ones(size, device=device)
    if device.startswith("npu"):
        multiply = partial(torch.ops.npu.npu_quant_matmul, pertoken_scale=scales, output_dtype=torch.bfloat16)
        yield partial(multiply, matrix, matrix, scales)
        return
    yield partial(torch._int_mm, matrix, matrix.T)
    if device == "cpu":
        packed, zeros = (
            torch.ops.onednn.qlinear_prepack(matrix, [size, size]),
            torch.zeros_like(scales).long(),
        )
        inputs = matrix.view(torch.uint8), 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32
        yield partial(torch.ops.onednn.qlinear_pointwise, *inputs, "none", [], "")


def _bandwidth(side: LoadedSide, size: int) -> float:
    buffer = torch.ones(size // 4096, 1024, device=side.backend.device)
    reads = buffer.sum, partial(torch.mv, buffer, buffer[0])
    count = 1 if side.backend.device == "cpu" else _READS_TO_A_WAIT

    def repeated(read: Callable[[], object]) -> list[object]:
        return [read() for _ in range(count)]

    return count * buffer.nbytes / min(least_s(side, partial(repeated, read)) for read in reads)
