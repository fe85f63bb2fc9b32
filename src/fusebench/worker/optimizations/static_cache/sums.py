"""Writes the product of a few rows and a weight as sums. Inductor joins them into one pass over it."""

from collections.abc import Callable
from functools import reduce
from operator import add, mul
from typing import NamedTuple

import torch
from torch import Tensor

VECTORS = torch.backends.cpu.get_cpu_capability()
# A core reads memory faster from several places at once, and has registers for this many sums.
_STREAMS, _SUMS = 4, 8
# A mask leaves the sign only to the highest byte, so the others are stored with an offset.
_BYTES, _OFFSET = (0xFF, 0xFF << 8, 0xFF << 16, -1 << 24), 0x80


class Stored(NamedTuple):
    weight: Tensor
    """In the form in which the loops read it."""
    product: Callable[[Tensor, Tensor], Tensor]
    """Takes rows in fp32 and that form, and returns `rows @ weight.T`."""


def stored(weight: Tensor) -> Stored:
    """With AVX2, Inductor's loads take twice as long for bf16 as for floats, and 16 times for int8.

    So there such a weight is read as floats, and each of those is taken apart in a register.
    """
    weight = weight.contiguous()
    if VECTORS == "AVX2" and not (weight.shape[1] % len(_BYTES) or weight.storage_offset() % len(_BYTES)):
        if weight.dtype == torch.bfloat16:
            return Stored(weight.view(torch.float32), _by_pairs)
        if weight.dtype == torch.int8:
            return Stored((weight.view(torch.int32) ^ _OFFSET * 0x010101).view(torch.float32), _by_bytes)
    return Stored(weight, _by_values)


def _by_values(rows: Tensor, weight: Tensor) -> Tensor:
    return _summed([rows], weight, lambda part: [part.float()])


def _by_pairs(rows: Tensor, weight: Tensor) -> Tensor:
    def read(part: Tensor) -> list[Tensor]:
        words = part.view(torch.int32)
        return [half.view(torch.float32) for half in (words << 16, words & -1 << 16)]

    return _summed(list(torch.cat([rows[:, 0::2], rows[:, 1::2]]).chunk(2)), weight, read)


def _by_bytes(rows: Tensor, weight: Tensor) -> Tensor:
    def read(part: Tensor) -> list[Tensor]:
        return [(part.view(torch.int32) & mask).float() for mask in _BYTES]

    blocks = torch.cat([rows[:, at::4] / 256**at for at in range(4)]).chunk(4)
    offsets: Tensor = reduce(add, (blocks[at] * (_OFFSET * 256**at) for at in range(3))).sum(1, keepdim=True)
    return _summed(list(blocks), weight, read) - offsets


def _summed(blocks: list[Tensor], weight: Tensor, read: Callable[[Tensor], list[Tensor]]) -> Tensor:
    """Return the sum of each `block @ factor.T`, for the factors that `read` makes of the weight."""
    count = len(blocks[0])
    streams = min(_STREAMS, max(_SUMS // count, 1))
    even = len(weight) - len(weight) % streams
    parts = [read(part) for part in (*weight[:even].chunk(streams), weight[even:]) if len(part)]
    sums = [reduce(add, map(mul, row, part)).sum(-1) for row in zip(*blocks, strict=True) for part in parts]
    return torch.cat(sums).view(count, -1)
