"""Attention as one kernel, by intercepting torch's calls inside the layers that compute it.

A call of scaled_dot_product_attention gets a boolean mask for its additive one. Attention that is written
as product, softmax and product becomes one call. What does not fit runs as the model wrote it.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..runtime.handle import Handle
from ..runtime.inline import FLOATS, is_plain, learns, report, surround
from ..runtime.selecting import select
from .kernel import attend, attend_masked
from .scores import Deferred, Scores, Terms, advanced, autocast_dtype

PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
_EQUATION = re.compile(r"([\w.]+)(\w)(\w),\1(\w\w)->\1\2(\w)")


def apply(module: nn.Module, calling: Sequence[str] = (), written_out: Sequence[str] = ()) -> Handle:
    """Both name layers: those that call scaled_dot_product_attention, and those that spell it out."""
    handle, deferring = Handle(), select(module, written_out)
    for layer in dict.fromkeys(select(module, calling) + deferring):
        surround(handle, layer, partial(_intercepted, layer in deferring))
    return handle


def _intercepted(defers: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = _Fusing(defers)
    with mode:
        output = forward(*args, **kwargs)
    for scores in mode.pending():
        scores.leave()
    return tree_map_only(Scores, _plain, output) if any(map(_is_no_weights, tree_leaves(output))) else output


def _is_no_weights(argument: Any) -> bool:
    return type(argument) is Scores and (argument.value is not None or not argument.terms.softmaxed)


def _plain(scores: Scores) -> Tensor:
    """Only attention weights leave a layer uncomputed, since most callers drop them."""
    return scores.computed("return") if _is_no_weights(scores) else scores


class _Fusing(TorchFunctionMode):
    def __init__(self, defers: bool) -> None:
        self._defers = defers
        self._made: list[weakref.ref[Scores]] = []

    def pending(self) -> list[Scores]:
        return [scores for ref in self._made if (scores := ref()) is not None and scores.value is None]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, result = getattr(func, "__name__", ""), kwargs or {}, None
        if name == "scaled_dot_product_attention":
            result = _called(partial(func, *args, **kwargs), *args, **kwargs)
        elif Scores in types:
            result = self._continued(func, name, args, kwargs)
        elif name in PRODUCTS and self._defers:
            result = self._begun(func, name, args, kwargs)
        if result is not None:
            return result
        if self._made and _writes(name, kwargs):
            self._before_write(name, kwargs.get("out", args[:1] or kwargs))
        return func(*args, **kwargs)

    def _defer(self, terms: Terms, call: Deferred) -> Scores:
        scores = Scores.of(terms, call)
        self._made.append(weakref.ref(scores))
        return scores

    def _begun(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Scores | None:
        query, turned, scale = _factors(name, args, kwargs)
        if not (is_plain(query) and _multiplies(query, turned)) or not query.numel() or not turned.numel():
            return None
        dtype = autocast_dtype(query) or query.dtype
        if query.dtype not in FLOATS or (turned.dtype != query.dtype and not autocast_dtype(query)):
            return None
        if learns(query, turned):
            report("attention", "it is written out and needs gradients")
            return None
        return self._defer(Terms(query, turned.mT, dtype, scale), Deferred(func, args, kwargs))

    def _continued(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if name in PRODUCTS:
            return _finished(func, name, args, kwargs)
        at = int(name in ("add", "mul") and len(args) == 2 and type(args[0]) is not Scores)
        scores = args[at] if args else None
        if type(scores) is not Scores or scores.value is not None or scores.versions or scores.copies:
            return None
        terms = advanced(scores, name, args[:at] + args[at + 1 :], kwargs)
        if terms is None or terms is scores.terms:
            return None if terms is None else scores
        call = Deferred(func, (*args[:at], scores.deferred, *args[at + 1 :]), kwargs)
        if not _writes(name, kwargs):
            return self._defer(terms, call)
        scores.terms, scores.deferred = replace(terms, dtype=scores.terms.dtype), call
        return scores

    def _before_write(self, name: str, written: Any) -> None:
        places = {
            argument.untyped_storage().data_ptr() for argument in tree_leaves(written) if is_plain(argument)
        }
        for scores in self.pending():
            if any(tensor.untyped_storage().data_ptr() in places for tensor in scores.deferred.inputs()):
                scores.computed(name)


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    if name.endswith("__"):
        return name.startswith("__i") or name == "__setitem__"
    return name.endswith("_") or "out" in kwargs or bool(kwargs.get("inplace"))


def _factors(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, float]:
    """Return the call as `scale * left @ right`. Both are None if it is something else."""
    if name == "baddbmm":
        if len(args) == 3 and kwargs.get("beta") == 0 and kwargs.keys() <= {"beta", "alpha"}:
            return args[1], args[2], kwargs.get("alpha", 1.0)
    elif name != "einsum":
        if len(args) == 2 and not kwargs:
            return args[0], args[1], 1.0
    elif len(args) == 3 and isinstance(args[0], str) and is_plain(args[2]):
        found = _EQUATION.fullmatch(args[0].replace(" ", ""))
        batch, rows, summed, right, columns = found.groups() if found else [""] * 5
        letters = batch.replace(".", "") + rows + summed + columns
        if found and len(set(letters)) == len(letters) and right in (summed + columns, columns + summed):
            return args[1], args[2] if right[0] == summed else args[2].mT, 1.0
    return None, None, 1.0


def _multiplies(left: Tensor, right: Any) -> bool:
    """As two batches of matrices, with nothing to broadcast."""
    return (
        is_plain(right)
        and right.dim() in (3, 4)
        and right.dtype in FLOATS
        and left.device == right.device
        and (*left.shape[:-2], left.shape[-1]) == right.shape[:-1]
    )


def _finished(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    scores, value, factor = _factors(name, args, kwargs)
    if type(scores) is not Scores or scores.value is not None or not scores.terms.softmaxed:
        return None
    terms = scores.terms
    if factor != 1 or not _multiplies(scores, value) or learns(value) or scores.versions or scores.copies:
        return None
    # The kernel computes in the widest type that the model gave any of its inputs.
    inputs = (terms.query, terms.key, value)
    dtype = scores.cast_to or reduce(
        torch.promote_types, [tensor.dtype for tensor in (*inputs, *terms.biases)]
    )
    query, key, values = (_with_heads(tensor.to(dtype), value.dim()) for tensor in inputs)
    bias = reduce(torch.add, terms.biases) if terms.biases else None
    lowest = torch.finfo(dtype).min
    if bias is not None and bias.dtype != dtype:
        bias = bias.float().clamp(min=lowest).to(dtype)
    for mask in terms.fills:
        bias = torch.where(mask, lowest, query.new_zeros(()) if bias is None else bias)
        if dtype == torch.float16:
            # A row that is all filled weighs every key alike. The lowest fp16 is too mild to hide the scores.
            query = query.masked_fill(_with_heads(mask.all(-1, keepdim=True), value.dim()), 0)
    output = attend(query, key, values, None if bias is None else _with_heads(bias, value.dim()), terms.scale)

    def original() -> Any:
        return func(*(scores.original() if argument is scores else argument for argument in args), **kwargs)

    if isinstance(output, str):
        report("attention", output)
        scores.value = scores.original()
        return None
    output = (output if value.dim() == 4 else output[:, 0]).to(scores.cast_to or value.dtype).contiguous()
    report("attention", (output, original))
    return output


def _with_heads(tensor: Tensor, rank: int) -> Tensor:
    """For a tensor that broadcasts to `rank` axes. With three, the first holds both samples and heads."""
    tensor = tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]
    return tensor if rank == 4 else tensor[:, None]


def _called(
    original: Callable[[], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The arguments are those of scaled_dot_product_attention."""
    output: Tensor | str
    inputs = (query, key, value)
    if attn_mask is None or attn_mask.dtype == torch.bool:
        output = "it calls scaled_dot_product_attention with a boolean mask or none, which is fused already"
    elif dropout_p or is_causal or learns(attn_mask):
        output = "it has dropout, a mask that is trained, or a causal mask beside its own"
    elif not all(map(is_plain, (*inputs, attn_mask))) or not _regular(*inputs, attn_mask, enable_gqa):
        output = "its tensors are not (batch, heads, tokens, width) in fp32, fp16 or bf16"
    else:
        query, key, value = (tensor.to(autocast_dtype(tensor) or tensor.dtype) for tensor in inputs)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        output = attend_masked(query, key, value, attn_mask, scale)
    report("attention", output if isinstance(output, str) else (output, original))
    return None if isinstance(output, str) else output


def _regular(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, grouped: bool) -> bool:
    if not all(
        tensor.dim() == 4 and tensor.numel() and tensor.dtype in FLOATS for tensor in (query, key, value)
    ):
        return False
    heads = key.shape[1] if grouped and query.shape[1] % key.shape[1] == 0 else query.shape[1]
    scores = (*query.shape[:3], key.shape[2])
    return (
        key.shape[:3] == value.shape[:3] == (query.shape[0], heads, key.shape[2])
        and mask.dim() <= 4
        and all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
