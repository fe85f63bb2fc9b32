"""Timing a model's entries from outside its recipe, so that the recipe's guards are timed too."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..optimizations.runtime.patch import Patch, ThreadState
from .stopwatch import Stopwatch


class _Timer(Patch):
    """As with any patch, a copy or a pickle of the model has the plain method."""

    __slots__ = ()

    @property
    def only_observes(self) -> "_Timer":
        return self


def put_timers(model: nn.Module, entries: Iterable[str], stopwatch: Stopwatch) -> None:
    thread = ThreadState()

    def timed(timer: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # One entry may call another.
        thread.fast = False
        try:
            with stopwatch.timing(next(model.parameters()).device):
                return timer.__wrapped__(*args, **kwargs)
        finally:
            thread.fast = None

    for entry in entries:
        vars(model)[entry] = _Timer(model, entry, thread, timed)
