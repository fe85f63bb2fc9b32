"""Times a step's costliest matrix products in narrower types, which some devices only emulate."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .loaded_side import LoadedSide
from .precision import around_products

_REPEATS = 3
_MOST_SHAPES = 4
_ENOUGH_S = 0.3
_INT8_SIZE = 384


def _timed(side: LoadedSide, call: Callable[[], object]) -> tuple[Any, float]:
    side.backend.synchronize()
    start = time.perf_counter()
    output = call()
    side.backend.synchronize()
    return output, time.perf_counter() - start


def product_costs(side: LoadedSide, dtypes: Sequence[str]) -> dict[str, float]:
    """Return those products' time in each type, as a multiple of their time now. It is empty without any."""
    import torch

    spent_s: defaultdict[object, float] = defaultdict(float)
    examples: dict[object, tuple[Callable[..., Any], Sequence[Any]]] = {}

    def note(product: Callable[..., Any], args: Sequence[Any]) -> Any:
        output, seconds = _timed(side, partial(product, *args))
        if torch.is_tensor(output) and output.dtype == torch.float32:
            shapes = tuple(arg.shape for arg in args if torch.is_tensor(arg))
            spent_s[shapes] += seconds
            examples[shapes] = torch.no_grad()(product), args
            # An example holds its inputs in memory.
            if len(examples) > _MOST_SHAPES:
                del examples[min(examples, key=spent_s.__getitem__)]
        return output

    with around_products(note, in_place=False):
        side.step()
    costs: defaultdict[str, float] = defaultdict(float)
    total_s = sum(map(spent_s.__getitem__, examples))
    for shapes, (product, args) in examples.items():
        now_s = least_s(side, partial(product, *args))
        for dtype in set(dtypes) - {"int8"}:
            lower = torch.float16 if dtype == "fp16" else torch.bfloat16
            cast = [
                arg.to(lower) if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args
            ]
            costs[dtype] += least_s(side, partial(product, *cast)) / now_s * spent_s[shapes] / total_s
    if "int8" in dtypes and side.backend.device == "cpu":
        costs["int8"] = _int8_cost(side)
    return dict(costs)


def _int8_cost(side: LoadedSide) -> float:
    """Time one product of a usual size. Without int8 instructions, torch multiplies in a scalar loop."""
    import torch

    square = torch.ones(_INT8_SIZE, _INT8_SIZE)
    narrow = square.to(torch.int8)
    int8_s = least_s(side, partial(torch._int_mm, narrow, narrow.t()))
    return int8_s / least_s(side, partial(torch.mm, square, square.t()))


def least_s(side: LoadedSide, call: Callable[[], object]) -> float:
    # The first call may build a kernel.
    times_s = [_timed(side, call)[1] for _ in range(2)]
    while len(times_s) <= _REPEATS and sum(times_s) < _ENOUGH_S:
        times_s.append(_timed(side, call)[1])
    return min(times_s)
