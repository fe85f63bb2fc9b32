"""What the operators that the CPU lacks compute, and the limits that only CANN's closed kernels would check.

Sources: Ascend/op-plugin at 517f2e7d, docs/zh/custom_APIs/torch_npu/torch_npu-NAME.md, and
codegen/templates/_op_plugin_docs.py for operators without a page. Arguments are named as in the schemas. A
formula refuses an argument that it does not know. Its results are cast to the types of the real outputs.
"""

import os
import re

import numpy as np
import torch
from torch.nn import functional

FORMULAS = {}

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# The runtime's names: Ascend/pytorch v2.10.0-26.1.0, csrc/core/npu/NpuVariables.cpp.
_FIRST_910 = r"Ascend910(Pro|Premium)?[AB]"
_BEFORE_A2 = _FIRST_910 + r"|Ascend310P\d"
_ALL = 2**31 - 1


def formula(*other_names):
    def register(function):
        FORMULAS.update(dict.fromkeys((function.__name__, *other_names), function))
        return function

    return register


def _require(condition, what):
    if not condition:
        raise RuntimeError(f"CANN would refuse this call: {what}")


def _is_chip(pattern):
    return re.fullmatch(pattern, os.environ.get("HOLLOW_SOC", ""))


def _require_floats(*tensors, not_on=None):
    _require(not (not_on and _is_chip(not_on)), "this card lacks the operator")
    for tensor in tensors:
        _require(tensor.dtype in _FLOATS, f"a tensor of {tensor.dtype}")
        _require(tensor.numel() and 1 <= tensor.dim() <= 8, f"a shape of {tensor.shape}")


def _gradients(function, grad, *inputs):
    with torch.enable_grad():
        inputs = [tensor.float().detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*inputs), inputs, grad.float())


@formula("_npu_dtype_cast", "npu_format_cast", "_npu_format_cast")
def npu_dtype_cast(input, **_):
    return input


@formula("_npu_dtype_cast_backward")
def npu_dtype_cast_backward(grad, **_):
    return grad


@formula()
def _copy_from_and_resize(self, dst):
    return self


@formula()
def convolution_overrideable(**arguments):
    return torch.ops.aten.convolution(**arguments)


@formula()
def convolution_backward_overrideable(weight, **arguments):
    return torch.ops.aten.convolution_backward(weight=weight, bias_sizes=None, **arguments)


@formula()
def native_batch_norm_backward(**arguments):
    """Under autocast the card mixes types in a way that the CPU's kernel refuses."""
    wide = {name: value.float() if torch.is_tensor(value) else value for name, value in arguments.items()}
    return torch.ops.aten.native_batch_norm_backward(**wide)


@formula()
def matmul_backward(grad, self, other, mask):
    return _gradients(torch.matmul, grad, self, other)


@formula()
def native_dropout(input, p, train):
    """The card's mask has a bit for each value, in whole blocks of 128."""
    if train is False or p in (0, 1):
        return torch.native_dropout(input, p, train)
    output, kept = torch.native_dropout(input, p, train)
    return output, torch.from_numpy(np.packbits(np.pad(kept.numpy().ravel(), (0, -kept.numel() % 128))))


@formula()
def native_dropout_backward(grad_output, mask, scale):
    if mask.shape != grad_output.shape or mask.dtype != torch.bool:
        mask = torch.from_numpy(np.unpackbits(mask.numpy(), count=grad_output.numel()))
    return grad_output * mask.reshape(grad_output.shape) * scale


@formula()
def _npu_dropout(input, p):
    return native_dropout(input, p, True)


@formula()
def npu_dropout_backward(grad_output, mask, p):
    return native_dropout_backward(grad_output, mask, 1 / (1 - p))


def _rms_norm(input, gamma, epsilon):
    _require(input.shape[-gamma.dim() :] == gamma.shape, f"x is {input.shape} and gamma is {gamma.shape}")
    rstd = torch.rsqrt(input.float().square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return input.float() * rstd * gamma.float(), rstd


@formula()
def npu_rms_norm(input, gamma, epsilon=1e-6):
    _require_floats(input, gamma)
    _require(input.dim() >= 2, "x has one axis")
    # hicann/ops-nn 08905758, norm/rms_norm/op_host/rms_norm_def.cpp.
    _require(gamma.dtype in (input.dtype, torch.float32), f"x is {input.dtype} and gamma is {gamma.dtype}")
    return _rms_norm(input, gamma, epsilon)


@formula()
def npu_rms_norm_backward(dy, input, gamma, rstd):
    axes = tuple(range(-gamma.dim(), 0))
    normed, scaled = input.float() * rstd, dy.float() * gamma.float()
    of_input = (scaled - normed * (scaled * normed).mean(axes, keepdim=True)) * rstd
    return of_input, (dy.float() * normed).reshape(-1, *gamma.shape).sum(0)


@formula()
def npu_gemma_rms_norm(input, gamma, epsilon=1e-6):
    _require_floats(input, gamma, not_on=_BEFORE_A2)
    _require(input.is_contiguous() and gamma.is_contiguous(), "not contiguous")
    _require(gamma.dtype == input.dtype, "the types differ")
    return _rms_norm(input, gamma.float() + 1, epsilon)


@formula()
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    _require_floats(x1, x2, gamma)
    _require(x1.dtype == x2.dtype == gamma.dtype, "the types differ")
    _require(x1.shape == x2.shape, f"{x1.shape} and {x2.shape}")
    total = x1.float() + x2.float()
    return *_rms_norm(total, gamma, epsilon), total


def _halves(input, dim):
    _require(input.shape[dim] % 2 == 0, "an odd axis")
    return input.float().chunk(2, dim)


@formula()
def npu_swiglu(input, dim=-1):
    _require_floats(input, not_on=_BEFORE_A2)
    _require(input.is_contiguous(), "not contiguous")
    gate, other = _halves(input, dim)
    return functional.silu(gate) * other


@formula()
def npu_swiglu_backward(grad_output, input, dim=-1):
    return _gradients(lambda x: npu_swiglu(x, dim), grad_output, input)


@formula()
def npu_gelu_mul(input, approximate="none"):
    _require_floats(input)
    width = input.shape[-1]
    _require(input.dim() >= 2 and width <= 1024 and input.numel() // width <= 200_000, input.shape)
    gate, other = _halves(input, -1)
    return functional.gelu(gate, approximate=approximate) * other


@formula()
def npu_geglu(input, dim=-1, approximate=1, activate_left=False):
    """The sides are as on the page of aclnnGeGluV3 for CANN 8.5."""
    _require_floats(input)
    left, right = _halves(input, dim)
    gate, other = (left, right) if activate_left else (right, left)
    gelu = functional.gelu(gate, approximate={0: "none", 1: "tanh"}[approximate])
    return gelu * other, gelu


@formula()
def npu_geglu_grad(grad_output, input, gelu, **options):
    return _gradients(lambda x: npu_geglu(x, **options)[0], grad_output, input)


@formula()
def npu_group_norm_silu(input, weight, bias, group, eps=1e-5):
    affine = [tensor for tensor in (weight, bias) if tensor is not None]
    _require_floats(input, *affine, not_on=_FIRST_910)
    _require(input.dim() >= 2 and group > 0 and input.shape[1] % group == 0 and eps > 0, input.shape)
    _require(len({tensor.dtype for tensor in affine}) <= 1, "weight and bias differ in type")
    _require(all(tensor.dtype in (input.dtype, torch.float32) for tensor in affine), "the weight's type")
    weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
    groups = input.float().reshape(len(input), group, -1)
    output = functional.silu(functional.group_norm(input.float(), group, weight, bias, eps))
    return output, groups.mean(-1), torch.rsqrt(groups.var(-1, correction=0) + eps)


def _excluded(query, key, atten_mask, sparse_mode, pre_tockens, next_tockens):
    """Returns the pairs that attention leaves out. Modes 2 and 3 are causal, from the top or the bottom."""
    (batch, heads, rows, _), columns = query.shape, key.shape[2]
    if atten_mask is None:
        return None
    _require(atten_mask.dtype in (torch.bool, torch.uint8), f"a mask of {atten_mask.dtype}")
    if sparse_mode in (2, 3):
        _require(atten_mask.shape == (2048, 2048), "a causal mode takes the compressed mask")
        return torch.ones(rows, columns, dtype=torch.bool).triu(1 + (columns - rows) * (sparse_mode == 3))
    if sparse_mode > 1 or pre_tockens < rows or (next_tockens < columns and not _is_causal(atten_mask)):
        raise NotImplementedError("The hollow card has no formula for banded attention.")
    leading = ((batch, heads), (batch, 1), (1, 1), ())
    _require(
        atten_mask.shape in [(*axes, rows, columns) for axes in leading], f"a mask of {atten_mask.shape}"
    )
    return atten_mask.bool()


def _is_causal(mask):
    return bool((mask.bool() | torch.ones_like(mask, dtype=torch.bool).tril()).all())


@formula("npu_fusion_attention_v3")
def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=_ALL,
    next_tockens=_ALL,
    inner_precise=0,
    sparse_mode=0,
    **others,
):
    _require_floats(query, key, value, not_on=_BEFORE_A2)
    unknown = ("pse", "padding_mask", "prefix", "actual_seq_qlen", "sink")
    if (
        input_layout not in ("BNSD", "BSND")
        or keep_prob != 1
        or any(others.get(x) is not None for x in unknown)
    ):
        raise NotImplementedError("The hollow card's attention has BNSD and BSND, without bias or dropout.")
    _require(query.dtype == key.dtype == value.dtype, "the types differ")
    _require(query.dim() == 4 and key.shape == value.shape, "keys and values differ in shape")
    heads_at = input_layout.index("N")
    query, key, value = (tensor.float().transpose(1, heads_at) for tensor in (query, key, value))
    batch, heads, _, width = query.shape
    _require(key.shape[0] == batch and key.shape[3] == width <= 768, "the batch or the head's size")
    _require(head_num == heads <= 256 and heads % key.shape[1] == 0, "the number of heads")
    excluded = _excluded(query, key, atten_mask, sparse_mode, pre_tockens, next_tockens)
    # The real one then loses accuracy without a word.
    _require(excluded is None or inner_precise == 2 or not excluded.all(-1).any(), "a row is wholly masked")
    allowed = None if excluded is None else ~excluded
    output = functional.scaled_dot_product_attention(query, key, value, allowed, scale=scale, enable_gqa=True)
    return output.transpose(1, heads_at)


@formula("npu_fusion_attention_grad_v3")
def npu_fusion_attention_grad(query, key, value, dy, scale_value=1.0, **options):
    return _gradients(
        lambda *qkv: npu_fusion_attention(*qkv, scale=scale_value, **options), dy, query, key, value
    )


def _rotary_layout_fits(shape, table, mode):
    for b, n, s in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
        shared = [(1, 1)] if mode == "interleave" else [(1, 1), (shape[b], 1), (shape[b], shape[n])]
        size = shape[b] * shape[n] if mode == "interleave" else max(shape[b], shape[n])
        if (table[b], table[n]) in shared and (table[s], table[3]) == (shape[s], shape[3]) and size < 1000:
            return True
    return False


@formula()
def npu_rotary_mul(input, r1, r2, rotary_mode="half"):
    _require_floats(input, r1, r2)
    _require(input.dim() == r1.dim() == 4 and r1.shape == r2.shape, "not four axes")
    width = input.shape[-1]
    _require(width < 896 and width % 2 == 0, f"a head size of {width}")
    _require(_rotary_layout_fits(input.shape, r1.shape, rotary_mode), f"{input.shape} with {r1.shape}")
    _require(max(r1.abs().max(), r2.abs().max()) <= 1, "a table outside [-1, 1]")
    if _is_chip(_BEFORE_A2) or not torch.npu.is_jit_compile_false():
        _require(rotary_mode == "half" and width == 128, "compiled just in time, it is half of 128 only")
    x, cos, sin = (tensor.to(input.dtype).float() for tensor in (input, r1, r2))
    if rotary_mode == "half":
        turned = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos + turned * sin


@formula()
def npu_rotary_mul_backward(grad, input, r1, r2, rotary_mode="half"):
    return _gradients(lambda *tensors: npu_rotary_mul(*tensors, rotary_mode), grad, input, r1, r2)


@formula()
def npu_dynamic_quant(input):
    _require_floats(input, not_on=_BEFORE_A2)
    _require(input.dtype != torch.float32 and input.dim() > 1, f"{input.dtype} of {input.shape}")
    scale = input.float().abs().amax(-1) / 127
    return (input.float() / scale[..., None]).nan_to_num().round(), scale


@formula()
def npu_quant_matmul(x1, x2, scale, pertoken_scale, output_dtype, bias=None):
    """Has only the rows of the table of types with a scale for each token and a 16-bit result."""
    _require(x1.dtype == x2.dtype == torch.int8, "not int8")
    _require(all(2 <= x.dim() <= 6 and 0 < x.shape[-1] <= 65535 for x in (x1, x2)), "the shapes")
    _require(scale.dtype in (torch.float32, torch.bfloat16), "the scale's type")
    _require(scale.shape in ((1,), x2.shape[-1:]), "the scale's shape")
    _require(
        pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[-2:-1], "pertoken_scale"
    )
    output = (x1.float() @ x2.float()) * scale * pertoken_scale[:, None]
    if bias is None:
        return output
    _require(bias.dtype in (torch.bfloat16, torch.float32) and bias.shape == x2.shape[-1:], "the bias")
    return output + bias.float()


@formula()
def npu_convert_weight_to_int4pack(weight, inner_k_tiles=0):
    _require(
        weight.dtype == torch.int32 and weight.dim() == 2 and not weight.shape[1] % 8, "the type or shape"
    )
    _require(weight.is_contiguous() and weight.min() >= -8 and weight.max() <= 7, "the layout or the range")
    return ((weight.unflatten(1, (-1, 8)) & 15) << torch.arange(0, 32, 4, dtype=torch.int32)).sum(-1).int()


@formula()
def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset=None, antiquant_group_size=0, **others
):
    """Has scales for each channel or each group, without a bias or a quantised result."""
    if any(value is not None for value in others.values()):
        raise NotImplementedError(f"The hollow card has no formula with {list(others)}.")
    _require_floats(x, not_on=_FIRST_910)
    _require(
        x.dtype == antiquant_scale.dtype != torch.float32 and x.dim() == 2 and x.numel(), "x or the scale"
    )
    _require(weight.dtype in (torch.int8, torch.int32), "the weight's type")
    if weight.dtype == torch.int32:
        weight = (weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(1)
    (depth, width), group = weight.shape, antiquant_group_size
    _require(max(depth, width) <= 65535 and (not group or (group < depth and not group % 32)), "the sizes")
    shapes = [(-(-depth // group), width)] if group else [(width,), (1, width), (1,), (1, 1)]
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    _require(antiquant_scale.shape in shapes and offset.shape == antiquant_scale.shape, "the scale's shape")
    _require(offset.dtype == x.dtype, "the offset's type")
    scale, offset = (t.repeat_interleave(group, 0)[:depth] if group else t for t in (antiquant_scale, offset))
    return x.float() @ ((weight.float() + offset) * scale)


@formula()
def npu_incre_flash_attention(
    query, key, value, num_heads, scale_value, input_layout, atten_mask=None, num_key_value_heads=0, **others
):
    if input_layout != "BNSD" or others.keys() - {"inner_precise"}:
        raise NotImplementedError(
            "The hollow card's incremental attention has BNSD with a mask, and no more."
        )
    _require_floats(query, key, value, not_on=_FIRST_910)
    _require(query.dtype == key.dtype == value.dtype != torch.float32, "the types")
    batch, heads, rows, width = query.shape
    _require(rows == 1 and key.shape == value.shape and key.shape[3] == width <= 512, "the shapes")
    _require(num_heads == heads <= 256 and (num_key_value_heads or heads) == key.shape[1], "the heads")
    _require(not heads % key.shape[1] and heads // key.shape[1] <= 64, "the groups of heads")
    if atten_mask is not None:
        _require(atten_mask.dtype in (torch.bool, torch.int8, torch.uint8), f"a mask of {atten_mask.dtype}")
        _require(atten_mask.shape == (batch, 1, 1, key.shape[2]), f"a mask of {atten_mask.shape}")
    allowed = None if atten_mask is None else ~atten_mask.bool()
    query, key, value = query.float(), key.float(), value.float()
    return functional.scaled_dot_product_attention(
        query, key, value, allowed, scale=scale_value, enable_gqa=True
    )
