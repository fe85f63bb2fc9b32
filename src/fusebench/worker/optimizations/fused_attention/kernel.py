"""Softmax attention by the device's single kernel. Tensors are (batch, heads, tokens, width)."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..runtime.inline import FLOATS, is_a2_or_later, is_capturing

# exp() of this is 0 in float32.
_UNDERFLOW = -104.0


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor | str:
    """Attend with any bias, or say why that would be no single kernel."""
    if query.device.type != "npu":
        return scaled_dot_product_attention(query, key, value, bias, scale=scale)
    if bias is None:
        return _npu_objection(query, key, value) or _on_npu(query, key, value, None, scale)
    return attend_masked(query, key, value, bias, scale)


def attend_masked(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor | str:
    """Attend with a bias that only excludes keys, as a boolean mask does. Or say why it is none."""
    device = query.device
    if objection := _npu_objection(query, key, value) if device.type == "npu" else None:
        return objection
    if is_capturing(device):
        return "a captured graph cannot check the mask"
    bias = bias[(None,) * (4 - bias.dim())].expand(-1, -1, -1, key.shape[2])
    kept = bias == 0
    is_mask, fills_rows, same_for_heads, needed, fewest = _read(query, key, bias, kept, scale)
    if not is_mask:
        return "its mask adds a bias to the scores, which no boolean mask can"
    if not fills_rows:
        return "its mask excludes every key of some query"
    # Keys after the last one that any query sees are padding.
    key, value, kept = key[:, :, :needed], value[:, :, :needed], kept[..., :needed]
    mask = kept[:, :1] if same_for_heads else kept
    # Without a mask CUDA takes another kernel, whose output lies in memory as the query does.
    optional = fewest == needed and (device.type != "cuda" or query.transpose(1, 2).is_contiguous())
    if device.type == "npu":
        return _on_npu(query, key, value, None if optional else mask, scale)
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and not optional and device.type == "cuda":
        # Only the math kernel takes both a mask and grouped heads.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, None if optional else mask, scale=scale, enable_gqa=grouped
    )


@torch.no_grad()
def _read(query: Tensor, key: Tensor, bias: Tensor, kept: Tensor, scale: float) -> list[int]:
    """Return all that the host must know of the mask, in one transfer."""
    # No score is further from 0 than this, so a bias below the limit leaves its key a weight of exactly 0.
    reach = abs(scale) * query.norm(dim=-1).max().float() * key.norm(dim=-1).max().float()
    mildest = bias.float().masked_fill(kept, -torch.inf).max()
    seen = kept.sum(-1).min()
    places = torch.arange(1, kept.shape[-1] + 1, device=kept.device)
    last = (kept.flatten(0, 2).any(0) * places).max()
    facts = (mildest <= _UNDERFLOW - 2 * reach, seen > 0, (kept == kept[:, :1]).all(), last, seen)
    return torch.stack([fact.long() for fact in facts]).tolist()


def _npu_objection(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    batch, heads, tokens, width = query.shape
    if not is_a2_or_later(query.device):
        return "npu_fusion_attention needs an Atlas A2 or later"
    if is_capturing(query.device):
        return "npu_fusion_attention is not supported in a captured graph"
    if query.dtype not in FLOATS or key.shape != value.shape:
        return "npu_fusion_attention takes keys and values of one shape, in fp32, fp16 or bf16"
    if heads > 256 or width > 768 or batch > 2_000_000 or max(tokens, key.shape[2]) > 1_000_000:
        return "npu_fusion_attention takes at most 256 heads of width 768, and a million tokens"
    # torch_npu's own scaled_dot_product_attention avoids the kernel here.
    if query.dtype == torch.float32 and width % 4:
        return "in fp32 npu_fusion_attention needs heads whose width is a multiple of 4"
    return None


def _on_npu(query: Tensor, key: Tensor, value: Tensor, kept: Tensor | None, scale: float) -> Tensor:
    import torch_npu

    batch, heads, tokens, _ = query.shape
    excluded = None
    if kept is not None:
        # It takes a row for every query, and one mask for each head only with one for each sample.
        excluded = (~kept).expand(batch if kept.shape[1] > 1 else -1, -1, tokens, -1).contiguous()
    output: Tensor = torch_npu.npu_fusion_attention(
        query, key, value, heads, "BNSD", atten_mask=excluded, scale=scale
    )[0]
    return output
