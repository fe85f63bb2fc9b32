"""Skip all blocks but the first in a denoising step that is much like the last one that was computed.

The first block always runs. If what it adds has changed by less than `threshold`, in relative L1, the
others are taken to add what they added before, or what the line through their last two full steps gives.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.denoising import Branch, Loop, Tracker, positional_names, tracker_for
from ..runtime.handle import Call, Handle
from ..runtime.selecting import select

Argument = tuple[str, int | None]
"""Its name, and its position if it has one."""

# A line is followed for at most this many times the distance between its two steps.
_FURTHEST = 2


def apply(
    module: nn.Module, blocks: list[str], carried: list[str], loop: Loop, threshold: float, extrapolate: bool
) -> Handle:
    """`carried` are the arguments by which a block gets the last one's outputs, in their order."""
    handle, (head, *others) = Handle(), select(module, blocks)
    cache = Cache(tracker_for(handle, module, loop), threshold, extrapolate, len(others), handle.counts)
    handle.wrap(module, partial(partial, cache.model))
    handle.wrap(head, partial(partial, cache.head, [argument_of(head, name) for name in carried]))
    for block in others:
        handle.wrap(block, partial(partial, cache.later, block is others[-1]))
    return handle


def argument_of(module: nn.Module, name: str) -> Argument:
    names = positional_names(module)
    return name, names.index(name) if name in names else None


def _given(argument: Argument, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, position = argument
    return kwargs[name] if position is None or name in kwargs else args[position]


def as_list(output: Any) -> list[Any]:
    return list(output) if isinstance(output, tuple) else [output]


@dataclass
class _Computed:
    """What the blocks added in a full step."""

    step: int
    by_head: Tensor
    by_others: list[Tensor]


class Cache(threading.local):
    """Holds what belongs to the call that is running in this thread."""

    def __init__(
        self, tracker: Tracker, threshold: float, extrapolate: bool, skippable: int, counts: Counter[str]
    ) -> None:
        self._tracker, self._threshold, self._extrapolate = tracker, threshold, extrapolate
        self._skippable, self._counts = skippable, counts
        self._branch: Branch | None = None
        self._reused: Any = None
        self._by_head: Any = None
        self._after_head: list[Tensor] = []

    def model(self, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._branch = self._tracker.follow(args, kwargs)
        try:
            return forward(*args, **kwargs)
        finally:
            self._branch = self._reused = None

    def head(self, carried: list[Argument], forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return self._decide([_given(argument, args, kwargs) for argument in carried], output)

    def later(self, is_last: bool, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._reused is not None:
            return self._reused
        output = forward(*args, **kwargs)
        if is_last:
            self._remember(output)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decide(self, inputs: list[Tensor], output: Any) -> Any:
        if not (branch := self._branch):
            return output
        self._after_head, self._reused = as_list(output), None
        # Of several streams, such as text and image, the largest decides.
        before, after = max(zip(inputs, self._after_head, strict=True), key=lambda pair: pair[0].numel())
        self._by_head = after - before
        last, earlier = branch.kept.get("last"), branch.kept.get("earlier")
        if last is None or not self._is_close(last):
            return output
        added = last.by_others
        if earlier:
            reach = min((branch.step - last.step) / (last.step - earlier.step), _FURTHEST)
            added = [new + reach * (new - old) for new, old in zip(added, earlier.by_others, strict=True)]
        ends = [start + part for start, part in zip(self._after_head, added, strict=True)]
        self._reused = tuple(ends) if isinstance(output, tuple) else ends[0]
        self._counts["blocks"] += self._skippable
        return output

    def _is_close(self, known: _Computed) -> bool:
        if [tensor.shape for tensor in known.by_others] != [tensor.shape for tensor in self._after_head]:
            return False
        change = (self._by_head - known.by_head).abs().mean(dtype=torch.float32)
        return bool(change < self._threshold * known.by_head.abs().mean(dtype=torch.float32))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _remember(self, output: Any) -> None:
        if branch := self._branch:
            added = [end - start for end, start in zip(as_list(output), self._after_head, strict=True)]
            last = branch.kept.get("last")
            is_line = self._extrapolate and last and last.step < branch.step
            branch.kept = {
                "earlier": last if is_line else None,
                "last": _Computed(branch.step, self._by_head, added),
            }
