"""The objects that a stack leaves among a layer's attributes, and what becomes of them in a copy."""

import threading
from collections.abc import Callable
from operator import getitem
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn

from .handle import Call


class ThreadState(threading.local):
    def __init__(self) -> None:
        # Not a default of the class: torch.compile cannot guard on one in thread-local data.
        self.fast: bool | None = None
        """Whether this thread's call of the model is the optimised one. None outside a call."""


class Patch:
    """Stands for one method of one layer."""

    # `functools.wraps` would copy a dictionary into the user's wrapper.
    __slots__ = ("__wrapped__", "enter", "fast", "is_entry", "layer", "method", "thread")

    def __init__(self, layer: nn.Module, method: str, thread: ThreadState, enter: Callable[..., Any]) -> None:
        self.layer, self.method, self.thread, self.enter = layer, method, thread, enter
        # By this name `inspect.signature` finds it, which tells transformers what to pass.
        self.__wrapped__: Call = getattr(layer, method)
        self.fast = self.__wrapped__
        self.is_entry = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fast = self.thread.fast
        if fast:
            return self.fast(*args, **kwargs)
        # A compiler from outside could not follow the guards, so it gets the plain model.
        if fast is None and not torch.compiler.is_dynamo_compiling():
            return self.enter(self, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        """Give a copy or a pickle the plain method, so that it loads where there is no recipe."""
        if self.__wrapped__ == MethodType(getattr(type(self.layer), self.method), self.layer):
            return getattr, (self.layer, self.method)
        return getitem, ((self.__wrapped__,), 0)


class Uncopyable:
    """An attribute that stops a layer from being copied or pickled, with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(self._reason)
