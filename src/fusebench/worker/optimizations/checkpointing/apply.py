"""Keep only each block's inputs for the backward pass, and compute the rest again there."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..runtime.handle import Call, Handle
from ..runtime.selecting import select


def apply(module: nn.Module, blocks: list[str]) -> Handle:
    handle = Handle()
    # A block that ran twice would write twice into the cache of a transformers model.
    if "use_cache" in inspect.signature(module.forward).parameters:
        handle.wrap(module, lambda forward: partial(_without_cache, forward))
    for block in select(module, blocks):
        handle.wrap(block, lambda forward: partial(_checkpointed, forward))
    return handle


def _without_cache(forward: Call, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **({"use_cache": False} | kwargs if torch.is_grad_enabled() else kwargs))


def _checkpointed(forward: Call, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def call(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    # All by position: torch finds the device, whose random state it must keep, among these alone.
    return checkpoint(call, *args, *kwargs.values(), use_reentrant=False)
