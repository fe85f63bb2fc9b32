"""The floating-point types that a side computes in."""

from collections import Counter
from collections.abc import Callable
from typing import Any

_PRODUCTS = ("mm", "matmul", "linear", "conv", "attention", "einsum")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def of_parameters(module: Any) -> set[str]:
    parameters = () if module is None else module.parameters()
    return {dtype_name(parameter.dtype) for parameter in parameters if parameter.is_floating_point()}


def products_by_dtype(step: Callable[[], object]) -> Counter[str]:
    """Run one step and count its matrix products and convolutions by the type of their result."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    counts: Counter[str] = Counter()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            first = result[0] if isinstance(result, tuple) and result else result
            if isinstance(first, torch.Tensor) and any(word in func.__name__ for word in _PRODUCTS):
                counts[dtype_name(first.dtype)] += 1
            return result

    with Watch():  # type: ignore[no-untyped-call]
        step()
    return counts
