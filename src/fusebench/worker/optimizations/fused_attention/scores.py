"""The scores of attention that is written out, as a tensor that is computed only if something reads it.

Scaling, masking, softmax and casts are noted, so that the product with the values can be one kernel. Any
other use runs the model's own calls, in their order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..runtime.inline import FLOATS, is_plain, learns, report

# Models exclude a key with this score or a lower one.
_EXCLUDING = -1e4
_QUESTIONS = {"shape", "ndim", "device", "is_cuda", "is_cpu", "size", "dim", "numel", "is_floating_point"}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Terms:
    """softmax(scale * query @ key.mT + biases), where `fills` overwrite some of the scores first."""

    query: Tensor
    key: Tensor
    dtype: torch.dtype
    """As the model's own code would have it by now."""
    scale: float = 1.0
    biases: tuple[Tensor, ...] = ()
    fills: tuple[Tensor, ...] = ()
    softmaxed: bool = False


@dataclass(frozen=True)
class Deferred:
    """One of the model's calls, not yet made. Some of its arguments may be `Deferred` too."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, instead: dict[int, Tensor]) -> Any:
        def given(argument: Any) -> Any:
            return (
                argument.run(instead)
                if isinstance(argument, Deferred)
                else instead.get(id(argument), argument)
            )

        return self.function(
            *map(given, self.args), **{key: given(argument) for key, argument in self.kwargs.items()}
        )

    def inputs(self) -> list[Tensor]:
        given = (*self.args, *self.kwargs.values())
        earlier = [tensor for inner in given if isinstance(inner, Deferred) for tensor in inner.inputs()]
        return earlier + [tensor for tensor in given if isinstance(tensor, Tensor)]


class Scores(Tensor):
    terms: Terms
    deferred: Deferred
    cast_to: torch.dtype | None
    """The type of autocast, if that was on."""
    value: Tensor | None = None
    copies: dict[int, Tensor]
    versions: list[tuple[Tensor, int]]

    @staticmethod
    def of(terms: Terms, deferred: Deferred) -> "Scores":
        query = terms.query
        shape = (*query.shape[:-1], terms.key.shape[-2])
        scores = Tensor._make_subclass(Scores, query.new_empty(()).expand(shape))
        scores.terms, scores.deferred, scores.cast_to = terms, deferred, autocast_dtype(query)
        scores.copies, scores.versions = {}, []
        return scores

    def original(self) -> Tensor:
        if any(tensor._version != version for tensor, version in self.versions):
            raise RuntimeError(
                "These attention weights were never computed, and their queries, keys or mask have since "
                "been overwritten. Read them sooner, or do without fused attention."
            )
        device = self.terms.query.device.type
        with torch.no_grad(), torch.autocast(device, self.cast_to, enabled=self.cast_to is not None):
            result: Tensor = self.deferred.run(self.copies)
        return result

    def computed(self, use: str) -> Tensor:
        if self.value is None:
            self.value = self.original()
            if self.terms.softmaxed:
                report("attention", f"its attention weights are also needed by `{use}`")
        return self.value

    def leave(self) -> None:
        """Outside the layer no write is seen coming. Tensors of inference mode do not even count them."""
        for tensor in self.deferred.inputs():
            if tensor.is_inference():
                self.copies[id(tensor)] = tensor.clone()
            else:
                self.versions.append((tensor, tensor._version))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if args and type(args[0]) is Scores:
            if name == "dtype":
                return args[0].terms.dtype
            if name in _QUESTIONS and args[0].value is None:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Scores, lambda tensor: tensor.computed(name), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For compiled extensions, which go round `__torch_function__`."""
        args, kwargs = tree_map_only(Scores, lambda tensor: tensor.computed(str(func)), (args, kwargs or {}))
        return func(*args, **kwargs)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def advanced(scores: Scores, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Terms | None:
    """The terms after `scores.name(*args, **kwargs)`, if that is a step of attention."""
    rule = _RULES.get(name)
    if rule is None or scores.cast_to != autocast_dtype(scores.terms.query):
        return None
    try:
        return rule(scores.terms, *args, **kwargs)
    except TypeError:
        # A form of the call that the rule does not know, such as one with `alpha` or `out`.
        return None


def _times(terms: Terms, factor: Any) -> Terms | None:
    if isinstance(factor, int | float) and not (terms.biases or terms.fills or terms.softmaxed):
        return replace(terms, scale=terms.scale * factor)
    return None


def _over(terms: Terms, divisor: Any) -> Terms | None:
    return _times(terms, 1 / divisor) if isinstance(divisor, int | float) and divisor else None


def _spreads(terms: Terms, other: Any) -> bool:
    """It broadcasts to the scores, and not the other way round."""
    shape = (*terms.query.shape[:-1], terms.key.shape[-2])
    return (
        is_plain(other)
        and other.device == terms.query.device
        and 0 < other.dim() <= len(shape)
        and all(size in (1, full) for size, full in zip(other.shape[::-1], shape[::-1], strict=False))
    )


def _plus(terms: Terms, bias: Any) -> Terms | None:
    if (
        terms.softmaxed
        or terms.fills
        or not _spreads(terms, bias)
        or bias.dtype not in FLOATS
        or learns(bias)
    ):
        return None
    return replace(terms, biases=(*terms.biases, bias), dtype=torch.promote_types(terms.dtype, bias.dtype))


def _filled(terms: Terms, mask: Any, value: Any) -> Terms | None:
    if terms.softmaxed or terms.fills or not _spreads(terms, mask) or mask.dtype != torch.bool:
        return None
    return replace(terms, fills=(mask,)) if isinstance(value, int | float) and value <= _EXCLUDING else None


def _softmax(terms: Terms, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Terms | None:
    if terms.softmaxed or dim not in (-1, terms.query.dim() - 1) or dtype not in (None, *FLOATS):
        return None
    widened = autocast_dtype(terms.query) and terms.query.device.type != "cpu"
    return replace(terms, softmaxed=True, dtype=dtype or (torch.float32 if widened else terms.dtype))


def _cast(terms: Terms, dtype: Any) -> Terms | None:
    if is_plain(dtype) and dtype.device == terms.query.device:
        dtype = dtype.dtype
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        return None
    return terms if dtype == terms.dtype else replace(terms, dtype=dtype)


def _dropout(terms: Terms, p: float = 0.5, training: bool = True, inplace: bool = False) -> Terms | None:
    return None if training and p else terms


_RULES: dict[str, Callable[..., Terms | None]] = {
    **dict.fromkeys(("mul", "mul_", "__rmul__"), _times),
    **dict.fromkeys(("div", "div_", "true_divide"), _over),
    **dict.fromkeys(("add", "add_", "__radd__"), _plus),
    **dict.fromkeys(("masked_fill", "masked_fill_"), _filled),
    **dict.fromkeys(("to", "type", "type_as"), _cast),
    **{name: lambda terms, dtype=dtype: _cast(terms, dtype) for name, dtype in _CASTS.items()},
    "softmax": _softmax,
    "dropout": _dropout,
    "contiguous": lambda terms: terms,
}
