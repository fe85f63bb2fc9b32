"""Tells the entries when their operators are being recorded, so that they run the code that can be traced.

torch's own flag is for the whole process. Setting it would change what other threads do in any model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_IS_RECORDED = ContextVar("is_recorded", default=False)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or _IS_RECORDED.get()


@contextmanager
def as_traced() -> Iterator[None]:
    token = _IS_RECORDED.set(True)
    try:
        yield
    finally:
        _IS_RECORDED.reset(token)
