"""Finds the floating-point types that a side computes in."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from .protocol import Products

_PRODUCT = re.compile(r"mm(_|$)|mv_?$|matmul|linear(_|$)|conv(?!ert)|attention|einsum|encoder_layer|rnn|lstm")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def of_parameters(module: Any) -> set[str]:
    parameters = () if module is None else module.parameters()
    return {dtype_name(parameter.dtype) for parameter in parameters if parameter.is_floating_point()}


def products_by_dtype(step: Callable[[], object]) -> Counter[str]:
    """Run one step and count its matrix products and convolutions by the type of their result."""
    return Counter(dtype for dtype, _ in _results(step))


def products_of(step: Callable[[], object]) -> Products:
    found = _results(step)
    dtypes = sorted({dtype for dtype, _ in found})
    return {"dtypes": dtypes, "calls": len(found), "values": sum(size for _, size in found)}


def _results(step: Callable[[], object]) -> list[tuple[str, int]]:
    found: list[tuple[str, int]] = []

    def note(product: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = product(*args)
        found.extend((dtype_name(tensor.dtype), tensor.numel()) for tensor in tensors_in(result)[:1])
        return result

    with around_products(note):
        step()
    return found


def tensors_in(result: Any) -> list[Any]:
    """Returns the tensors that an operator gave."""
    import torch

    return list(filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result]))


def operator_name(operator: Any) -> str:
    return str(operator.__name__.partition(".")[0])


def is_product(name: str) -> bool:
    return bool(_PRODUCT.search(name))


def around_products(
    around: Callable[[Callable[..., Any], Sequence[Any]], Any], in_place: bool = True
) -> AbstractContextManager[object]:
    """Runs each matrix product and convolution as `around(product, args)`."""

    def choose(operator: Any, call: Callable[..., Any], args: Sequence[Any]) -> Any:
        name = operator_name(operator)
        return around(call, args) if is_product(name) and (in_place or name[-1] != "_") else call(*args)

    return around_operators(choose)


def around_operators(
    around: Callable[[Any, Callable[..., Any], Sequence[Any]], Any],
) -> AbstractContextManager[object]:
    """Runs each of torch's operators as `around(operator, call, args)`. `call` holds its keywords."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Around(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Otherwise torch imports its compiler, which takes seconds, only to keep it out of here.
            return "torch._dynamo" in sys.modules

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return around(func, partial(func, **(kwargs or {})), args)

    return Around()  # type: ignore[no-untyped-call]
