"""Writes a decoding step's products as multiplications and sums, from which Inductor makes plain loops.

With few rows a product only waits for its weight to arrive from memory. A library's kernel then spends as
long again on setting itself up, and does not take every type of weight.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..int8_weights.kernel import FEW_ROWS, scaled_product
from ..runtime.unsupported import Unsupported
from . import sums

_HIDDEN_READS = (Tensor.tolist, Tensor.numpy, Tensor.data_ptr)
# A comparison of this many values stays in the processor's cache.
_COMPARED_AT_ONCE = 1 << 16

Around = Callable[[], AbstractContextManager[object]]
Weights = dict[tuple[int, bool], tuple[Tensor, sums.Stored]]
"""By a weight's id and whether it is transposed: the weight, and the form in which the loops read it."""


class AsLoops(TorchFunctionMode):
    def __init__(self, weights: Weights, parameters: set[int], around: Around) -> None:
        """`around` is entered for each pass over a weight."""
        super().__init__()
        self._weights, self._parameters, self._around = weights, parameters, around

    def _product(self, rows: Tensor, weight: Tensor, turned: bool = False) -> Tensor:
        key = id(weight), turned
        if key not in self._weights:
            with torch.utils._python_dispatch._disable_current_modes():
                matrix = weight.detach().t() if turned else weight.detach()
                self._weights[key] = weight, sums.stored(_narrowed(matrix))
        form, product = self._weights[key][1]
        with self._around():
            return product(rows.float(), form)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HIDDEN_READS:
            raise Unsupported("the model's decoding step reads a tensor's value in Python")
        rewrite = _REWRITES.get(function) if set(types) <= {Tensor, torch.nn.Parameter} else None
        if rewrite and not torch.is_autocast_enabled("cpu"):
            result = rewrite(self, *args, **(kwargs or {}))
            if result is not None:
                return result
        return function(*args, **(kwargs or {}))

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, turned: bool = False) -> Any:
        if input.shape[:-1].numel() > FEW_ROWS or id(weight) not in self._parameters or not _is_narrow(input):
            return None
        output = self._product(input.reshape(-1, input.shape[-1]), weight, turned)
        return (output if bias is None else output + bias).to(input.dtype).view(*input.shape[:-1], -1)

    def addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, **others: Any) -> Any:
        """GPT-2's layers call this."""
        return None if others else self.linear(mat1, mat2, input, turned=True)

    def scaled(self, rows: Tensor, values: Tensor, scales: Tensor, ones: Tensor) -> Any:
        is_quicker = len(rows) <= FEW_ROWS and sums.VECTORS in ("AVX2", "AVX512")
        return self._product(rows, values) * scales if is_quicker else None

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        # For one token, transformers may pass the heads that share their keys as the rows of one head.
        if query.dim() != 4 or query.shape[2] > FEW_ROWS or dropout_p or is_causal or not _is_narrow(query):
            return None
        grouped = query.float().reshape(len(query), key.shape[1], -1, 1, query.shape[3])
        scores = (grouped * key.float()[:, :, None]).sum(-1).reshape(*query.shape[:3], -1)
        scores = scores * (query.shape[3] ** -0.5 if scale is None else scale)
        if attn_mask is not None:
            is_boolean = attn_mask.dtype == torch.bool
            scores = scores.masked_fill(~attn_mask, -math.inf) if is_boolean else scores + attn_mask
        shares = scores.softmax(-1).reshape(*grouped.shape[:3], -1, 1)
        return (shares * value.float()[:, :, None]).sum(-2).reshape(*query.shape[:3], -1).to(query.dtype)


_REWRITES: dict[Any, Any] = {
    functional.linear: AsLoops.linear,
    torch.addmm: AsLoops.addmm,
    scaled_product: AsLoops.scaled,
    functional.scaled_dot_product_attention: AsLoops.attention,
}


def _is_narrow(tensor: Tensor) -> bool:
    """The loops compute in fp32."""
    return tensor.dtype != torch.float64


def _narrowed(weight: Tensor) -> Tensor:
    """Most checkpoints are saved in 16 bits. Their fp32 weights are read in that type, and lose nothing."""
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype == torch.float32 else ():
        parts = weight.split(max(1, _COMPARED_AT_ONCE // weight.shape[1]))
        if not any((part.to(dtype) - part).count_nonzero() for part in parts):
            return weight.to(dtype)
    return weight
