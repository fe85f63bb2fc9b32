"""Changes torch's settings for the length of a call, although other threads' calls overlap it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch

Setting = Callable[[], AbstractContextManager[object]]

KEEPS_THREADS_APART = torch.__version__ >= "2.13"
"""Each thread has its own config of Inductor, and can use Inductor's graphs."""


class _Shared:
    """For a setting of the whole process: the first call to come sets it, and the last to go puts it back."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._lock, self._calls, self._undo = setting, threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._calls:
                self._undo.enter_context(self._setting())
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._undo.close()


def _shared(name: str, setting: Setting) -> Setting:
    # On torch itself, since each recipe in a program has a copy of this file.
    shared: Setting = vars(torch.compiler).setdefault(f"_recipes_{name}", _Shared(setting))
    return shared


def _freezing() -> AbstractContextManager[object]:
    from torch._inductor import config

    patched: AbstractContextManager[object] = config.patch(freezing=True)
    return patched


no_compiling = _shared("no_compiling", partial(torch.compiler.set_stance, "eager_on_recompile"))
freezing = _freezing if KEEPS_THREADS_APART else _shared("freezing", _freezing)
