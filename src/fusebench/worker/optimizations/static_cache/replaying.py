"""Captures a decoding step as a CUDA graph or an NPU graph."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..graph_replay.apply import CapturedCall
from ..runtime.inline import is_a2_or_later
from .buckets import Bucket, Step

# The limits that torch_npu documents for an Atlas A2.
_MOST_HEADS, _MOST_GROUP, _WIDEST_HEAD, _LONGEST = 256, 64, 512, 262_144


def captured(model: nn.Module, bucket: Bucket, ids: Tensor, start: Tensor) -> Step:
    is_incremental = ids.device.type == "npu" and ids.shape[1] == 1 and is_a2_or_later(ids.device)

    def forward(ids: Tensor, start: Tensor) -> Tensor:
        with _IncrementalAttention() if is_incremental else nullcontext():
            return bucket.forward(ids, start)

    # This call loads the kernels, which a capture could not do.
    forward(ids, start + 1)
    graph = CapturedCall(forward, ids.device.type, (ids, start), {})
    return lambda ids, start: graph.replay([ids, start])


class _IncrementalAttention(TorchFunctionMode):
    """The vendor's kernel for one new token. A mask gives it the length, so a replay needs no update."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = _attention(*args, **kwargs) if function is functional.scaled_dot_product_attention else None
        return function(*args, **kwargs) if output is None else output


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    import torch_npu

    if query.dim() != 4 or dropout_p or is_causal or key.shape != value.shape:
        return None
    # For one token, transformers passes the heads that share their keys as the rows of one head.
    batch, heads, width = len(query), query.shape[1] * query.shape[2], query.shape[3]
    fits = heads <= min(_MOST_HEADS, _MOST_GROUP * key.shape[1]) and width <= _WIDEST_HEAD
    is_half = query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    is_shared = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.shape[:3] == (batch, 1, 1))
    if not (fits and is_half and is_shared and key.shape[2] <= _LONGEST):
        return None
    output: Tensor = torch_npu.npu_incre_flash_attention(
        query.reshape(batch, heads, 1, width),
        key,
        value,
        atten_mask=None if attn_mask is None else ~attn_mask,
        num_heads=heads,
        scale_value=width**-0.5 if scale is None else scale,
        input_layout="BNSD",
        num_key_value_heads=key.shape[1],
        inner_precise=0,
    )
    return output.view(query.shape)
