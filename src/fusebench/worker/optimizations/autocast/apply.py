"""Compute matrix products and convolutions in 16 bits, under torch.autocast."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ..runtime.handle import Call, Handle
from ..runtime.selecting import select, select_entries

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def apply(
    module: nn.Module | None,
    entries: Sequence[Sequence[str]],
    device: str,
    dtype: str,
    widen: bool = False,
    cache: bool = True,
    exempt: Sequence[str] = (),
) -> Handle:
    """With `widen`, the caller gets fp32 as before. With `cache`, a call casts each weight only once.

    The layers in `exempt` compute in fp32.
    """
    handle = Handle()
    for layer in select(module, exempt) if module is not None else ():
        handle.wrap(layer, partial(_in_fp32, device, DTYPES[dtype]))
    for layer, method in select_entries(module, entries):
        handle.wrap(layer, partial(lowered, device, DTYPES[dtype], cache), method)
        if widen:
            handle.wrap(layer, partial(widened, DTYPES[dtype]), method)
    return handle


def lowered(device: str, dtype: torch.dtype, cache: bool, call: Call) -> Call:
    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        # A capture turns the cache off, since its graph would go on reading the casts after they are freed.
        with torch.autocast(device, dtype, cache_enabled=None if cache else False):
            return call(*args, **kwargs)

    return under_autocast


def _in_fp32(device: str, narrow: torch.dtype, call: Call) -> Call:
    def without_autocast(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map(lambda value: cast(narrow, torch.float32, value), (args, kwargs))
        with torch.autocast(device, enabled=False):
            return call(*args, **kwargs)

    return without_autocast


def widened(narrow: torch.dtype, call: Call) -> Call:
    def returning_fp32(*args: Any, **kwargs: Any) -> Any:
        return tree_map(lambda value: cast(narrow, torch.float32, value), call(*args, **kwargs))

    return returning_fp32


def cast(old: torch.dtype, new: torch.dtype, value: Any) -> Any:
    return value.to(new) if isinstance(value, torch.Tensor) and value.dtype == old else value
