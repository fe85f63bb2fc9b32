"""Turn pairs of elements along the last axis, in as few kernels as the device has.

The pairs are neighbours (`interleave`), or lie half the axis apart (`half`).
"""

import torch
from torch import Tensor

from ..runtime.inline import is_a2_or_later

# The places of batch, heads and tokens in BNSD, BSND and SBND.
_LAYOUTS = ((0, 1, 2), (0, 2, 1), (1, 2, 0))


def halves(x: Tensor, pairs: str) -> tuple[Tensor, Tensor]:
    """The first and the second element of every pair."""
    half = x.shape[-1] // 2
    return (x[..., :half], x[..., half:]) if pairs == "half" else (x[..., 0::2], x[..., 1::2])


def tables_for(turned: Tensor, pairs: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """What `rotate` takes, from where the rotation sends the pair (1, 0)."""
    cos, sin = (tensor.float() for tensor in halves(turned, pairs))
    if turned.device.type == "npu":
        axis = -2 if pairs == "half" else -1
        return tuple(
            torch.stack((table, table), axis).flatten(-2).to(dtype).contiguous() for table in (cos, sin)
        )
    if pairs == "half":
        return torch.cat((cos, cos), -1).to(dtype), torch.cat((-sin, sin), -1).to(dtype)
    return (torch.complex(cos, sin).contiguous(),)


def rotate(x: Tensor, tables: tuple[Tensor, ...], pairs: str) -> Tensor:
    if x.device.type == "npu":
        return _on_npu(x, tables[0], tables[1], pairs)
    if pairs == "half":
        return (x * tables[0]).addcmul_(x.roll(x.shape[-1] // 2, -1), tables[1])
    wide = x.float()
    if wide.stride(-1) != 1 or any(step % 2 for step in (wide.storage_offset(), *wide.stride()[:-1])):
        wide = wide.clone(memory_format=torch.contiguous_format)
    product = torch.view_as_complex(wide.unflatten(-1, (-1, 2))) * tables[0]
    return torch.view_as_real(product).flatten(-2).to(x.dtype)


def objection(x: Tensor, turned: Tensor, pairs: str) -> str | None:
    """Why the device's kernel does not take this."""
    if x.device.type != "npu":
        return None
    import torch_npu

    if x.dim() not in (3, 4) or x.shape[-1] >= 896:
        return "npu_rotary_mul takes three or four axes, and heads narrower than 896"
    if turned.abs().max() > 1:
        return "its tables also scale, and those of npu_rotary_mul must lie within [-1, 1]"
    size, table = _with_four_axes(x).shape, _with_four_axes(turned).shape
    prebuilt = is_a2_or_later(x.device) and torch_npu.npu.is_jit_compile_false()
    if not prebuilt and (pairs, size[3]) != ("half", 128):
        return (
            "before the Atlas A2, or with jit_compile, npu_rotary_mul turns only the halves of 128 elements"
        )
    fitting = [
        (b, n, s) for b, n, s in _LAYOUTS if table[s] == size[s] and _fits(size, table, b, n, pairs, prebuilt)
    ]
    if not fitting:
        return f"npu_rotary_mul does not take {tuple(size)} with tables of {tuple(table)}"
    if pairs == "half" and fitting == [_LAYOUTS[0]] and size[3] * x.element_size() % 32:
        return "npu_rotary_mul is slow on heads in the layout BNSD that are no multiple of 32 bytes"
    return None


def _fits(size: torch.Size, table: torch.Size, b: int, n: int, pairs: str, prebuilt: bool) -> bool:
    shared = (table[b], table[n])
    if pairs == "interleave" or not prebuilt:
        return shared == (1, 1) and size[b] * size[n] < 1000
    return shared in ((1, 1), (size[b], 1), (size[b], size[n])) and max(size[b], size[n]) < 1000


def _with_four_axes(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[None]


def _on_npu(x: Tensor, cos: Tensor, sin: Tensor, pairs: str) -> Tensor:
    import torch_npu

    y: Tensor = torch_npu.npu_rotary_mul(
        _with_four_axes(x), _with_four_axes(cos), _with_four_axes(sin), rotary_mode=pairs
    )
    return y if x.dim() == 4 else y[0]
