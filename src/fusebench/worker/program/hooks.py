"""Wrappers on classes and modules that can be lifted again. No instance is changed, so copies are plain."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Function = Callable[..., Any]
_INHERITED = object()


class Hooks:
    def __init__(self) -> None:
        self._placed: dict[tuple[Any, str], tuple[object, Function]] = {}
        self._lock = threading.RLock()

    def wrap(self, owner: Any, name: str, around: Callable[[Function], Function]) -> None:
        """Put `around(function)` in the place of an attribute, unless that has been done."""
        with self._lock:
            if (owner, name) not in self._placed:
                plain = getattr(owner, name)
                wrapper = functools.wraps(plain)(around(plain))
                self._placed[owner, name] = vars(owner).get(name, _INHERITED), wrapper
                setattr(owner, name, wrapper)

    def on_new_classes(self, base: type, see: Callable[[type], object]) -> None:
        """Call `see` with each subclass of `base`, when its first instance is built or unpickled."""
        seen: set[type] = set()

        def around(plain: Function) -> Function:
            def build(instance: object, /, *args: Any, **kwargs: Any) -> Any:
                if type(instance) not in seen:
                    seen.add(type(instance))
                    see(type(instance))
                return plain(instance, *args, **kwargs)

            return build

        for name in ("__init__", "__setstate__"):
            self.wrap(base, name, around)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        with self._lock:
            placed = self.remove()
            try:
                yield
            finally:
                for (owner, name), (_, wrapper) in placed.items():
                    setattr(owner, name, wrapper)
                self._placed = placed | self._placed

    def remove(self) -> dict[tuple[Any, str], tuple[object, Function]]:
        """Take the wrappers off and return them. One that the program has replaced since is left alone."""
        with self._lock:
            placed = {
                (owner, name): pair
                for (owner, name), pair in self._placed.items()
                if vars(owner).get(name) is pair[1]
            }
            self._placed = {}
            for (owner, name), (before, _) in placed.items():
                if before is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)
            return placed

    def spare_torchscript(self, torch: Any) -> None:
        """TorchScript compiles a method from its source and its globals, which a wrapper does not have."""

        def around(script: Function) -> Function:
            def script_unwrapped(obj: Any, *args: Any, **kwargs: Any) -> Any:
                if not isinstance(obj, torch.nn.Module):
                    # A function or a class is compiled with the variables of a frame above this one.
                    return script(obj, *args, **kwargs | {"_frames_up": kwargs.get("_frames_up", 0) + 1})
                with self.lifted():
                    return script(obj, *args, **kwargs)

            return script_unwrapped

        self.wrap(torch.jit, "script", around)
