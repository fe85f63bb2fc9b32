"""Giving layers other attributes for a while."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from ..runtime.handle import Call, observer

_ABSENT = object()


@contextmanager
def swapped(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each (layer, name, value) on the instance, where it hides a method or a parameter."""
    changes = list(changes)
    before = [(vars(layer), name, vars(layer).get(name, _ABSENT)) for layer, name, _ in changes]
    for layer, name, value in changes:
        vars(layer)[name] = value
    try:
        yield
    finally:
        for attributes, name, value in before:
            attributes.pop(name, None)
            if value is not _ABSENT:
                attributes[name] = value


def swapped_forwards(forwards: Iterable[tuple[Any, Call]]) -> AbstractContextManager[None]:
    return swapped((layer, "forward", forward) for layer, forward in forwards)


def watched_forwards(arounds: Iterable[tuple[Any, Call]]) -> AbstractContextManager[None]:
    """Make each layer's calls `around(forward, *args, **kwargs)`. No handle steps aside for these."""
    return swapped_forwards((layer, watching(layer.forward, around)) for layer, around in arounds)


def watching(call: Call, around: Call) -> Call:
    # Some models look at the signatures of their layers.
    return observer(wraps(call, updated=())(lambda *args, **kwargs: around(call, *args, **kwargs)))
