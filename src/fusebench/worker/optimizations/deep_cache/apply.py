"""Run a whole UNet only once in a few steps. In the others, its deep layers return what they gave then.

Only the layers next to its input and its output run in every step. They meet through its skip connections.
"""

import threading
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..runtime.denoising import Loop, Tracker, tracker_for
from ..runtime.handle import Call, Handle

# Latents from other noise are at least this far away, in relative L2.
_FURTHEST_MOVE = 0.7


def apply(module: nn.Module, deep: list[str], loop: Loop, interval: int) -> Handle:
    """`deep` names the layers in the order of their calls. The rest reads only the last one's output."""
    handle = Handle()
    cache = Cache(tracker_for(handle, module, loop), interval, handle.counts)
    handle.wrap(module, partial(partial, cache.model))
    for name in deep:
        handle.wrap(module.get_submodule(name), partial(partial, cache.layer, name, name == deep[-1]))
    return handle


class Cache(threading.local):
    """Holds what belongs to the call that is running in this thread."""

    def __init__(self, tracker: Tracker, interval: int, counts: Counter[str]) -> None:
        self._tracker, self._interval, self._counts = tracker, interval, counts
        self._outputs: dict[str, Any] | None = None
        self._reuses = False

    def model(self, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not (branch := self._tracker.follow(args, kwargs)):
            return forward(*args, **kwargs)
        kept = branch.kept
        self._reuses = bool(kept) and branch.step < kept["until"] and branch.move() < _FURTHEST_MOVE
        if not self._reuses:
            # Nothing is kept of a call that fails halfway.
            kept.clear()
        self._outputs = outputs = kept.get("outputs", {})
        try:
            result = forward(*args, **kwargs)
        finally:
            self._outputs = None
        self._counts["steps"] += self._reuses
        branch.kept = kept or {"outputs": outputs, "until": branch.step + self._interval}
        return result

    def layer(self, name: str, is_last: bool, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._outputs is None:
            return forward(*args, **kwargs)
        if not self._reuses:
            self._outputs[name] = forward(*args, **kwargs)
        # The next layer may write into its input.
        return tree_map_only(Tensor, Tensor.clone, self._outputs[name]) if is_last else self._outputs[name]
