"""Skip all blocks but the first in a denoising step that is much like the last one that was computed.

The first block always runs. If what it adds has changed by less than `threshold`, in relative L1, the
others are taken to add what they added before. The timestep tells guidance branches and generations apart,
and nothing is reused for another prompt.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..runtime.handle import Call, Handle
from ..runtime.selecting import select

Argument = tuple[str, int | None]
"""Its name, and its position if it has one."""


def apply(
    module: nn.Module,
    blocks: list[str],
    carried: list[str],
    timestep: str,
    threshold: float,
    moving: list[str],
    branches: int = 1,
    rising: bool = False,
) -> Handle:
    """`carried` are the arguments by which a block gets the last one's outputs, in their order.

    `timestep` is an argument of the module, which is called `branches` times with each value.
    Its arguments `moving` change from step to step. All others, such as the prompt, hold for a generation.
    """
    handle, (head, *others) = Handle(), select(module, blocks)
    cache = Cache(threshold, branches, rising, len(others), handle.counts)
    handle.wrap(module, partial(partial, cache.model, positional_names(module), timestep, moving))
    handle.wrap(head, partial(partial, cache.head, [argument_of(head, name) for name in carried]))
    for block in others:
        handle.wrap(block, partial(partial, cache.later, block is others[-1]))
    handle.resets.append(cache.reset)
    handle.copies(module.modules())
    handle.assume(module.modules(), "layers")
    return handle


def positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [given.name for given in parameters if given.kind <= given.POSITIONAL_OR_KEYWORD][1:]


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
    """What the blocks added in a branch's last full step."""

    conditions: list[Any]
    by_head: Tensor
    by_others: list[Tensor]


class Cache(threading.local):
    """Each thread has a generation of its own."""

    def __init__(
        self, threshold: float, branches: int, rising: bool, skippable: int, counts: Counter[str]
    ) -> None:
        self._threshold, self._branches, self._skippable = threshold, branches, skippable
        self._direction, self._counts = 1 if rising else -1, counts
        self._reused: Any = None
        self._by_head: Any = None
        self._after_head: list[Tensor] = []
        self._conditions: list[Any] = []
        self.reset()

    def reset(self) -> None:
        self._progress, self._branch = float("inf"), 0
        self._computed: dict[int, _Computed] = {}

    def model(
        self, names: list[str], timestep: str, moving: list[str], forward: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        self._begin(given[timestep], {name: value for name, value in given.items() if name not in moving})
        return forward(*args, **kwargs)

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
    def _begin(self, timestep: Any, conditions: dict[str, Any]) -> None:
        self._conditions = [*conditions, *tree_leaves(conditions)]
        progress = self._direction * float(timestep.max() if isinstance(timestep, Tensor) else timestep)
        self._branch = self._branch + 1 if progress == self._progress else 0
        if progress < self._progress or self._branch == self._branches:
            self._branch, self._computed = 0, {}
            self._counts["generations"] += 1
        self._progress = progress

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decide(self, inputs: list[Tensor], output: Any) -> Any:
        self._after_head, self._reused = as_list(output), None
        # Of several streams, such as text and image, the largest decides.
        before, after = max(zip(inputs, self._after_head, strict=True), key=lambda pair: pair[0].numel())
        self._by_head = after - before
        known = self._computed.get(self._branch)
        if known is None or torch.is_grad_enabled() or not self._is_close(known):
            return output
        ends = [start + added for start, added in zip(self._after_head, known.by_others, strict=True)]
        self._reused = tuple(ends) if isinstance(output, tuple) else ends[0]
        self._counts["blocks"] += self._skippable
        return output

    def _is_close(self, known: _Computed) -> bool:
        if [tensor.shape for tensor in known.by_others] != [tensor.shape for tensor in self._after_head]:
            return False
        if not same_values(known.conditions, self._conditions):
            return False
        change = (self._by_head - known.by_head).abs().mean(dtype=torch.float32)
        return bool(change < self._threshold * known.by_head.abs().mean(dtype=torch.float32))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _remember(self, output: Any) -> None:
        added = [end - start for end, start in zip(as_list(output), self._after_head, strict=True)]
        # Copied, since a caller may write the next prompt into the same tensor.
        conditions = tree_map_only(Tensor, Tensor.clone, self._conditions)
        self._computed[self._branch] = _Computed(conditions, self._by_head, added)


def same_values(left: list[Any], right: list[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)

    return len(left) == len(right) and all(map(same, left, right))
