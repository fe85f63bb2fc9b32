"""A walk through whatever a step returns, down to its arrays and texts."""

import dataclasses
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from functools import cached_property
from numbers import Number
from types import GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any

Key = str | int
Leaf = tuple[tuple[Key, ...], Any]

_MAX_DEPTH = 32
# Properties can make new objects without end, and an object can lead to the whole program.
_MAX_OBJECT_DEPTH = 6
_MAX_OBJECTS = 10_000


def name_of(path: Sequence[Key]) -> str:
    return "output" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)


def leaves(value: Any, objects: bool = True) -> Iterator[Leaf]:
    """Yields each value that has no parts of its own, with the keys that lead to it. None is left out."""
    return _Walk(_MAX_OBJECTS if objects else 0).visit(value, (), (), 0)


def is_numeric(value: object) -> bool:
    """Tells whether a leaf holds numbers."""
    if isinstance(value, type) or getattr(getattr(value, "dtype", None), "kind", "") in tuple("OUSMmV"):
        # NumPy files ml_dtypes' types under V.
        return "ml_dtypes" in str(getattr(getattr(value, "dtype", None), "type", ""))
    if isinstance(value, list):
        return bool(value) and all(map(_fits_an_array, value))
    return isinstance(value, Number) or hasattr(type(value), "__array__") or is_image(value)


def is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


class _Walk:
    def __init__(self, objects: int) -> None:
        self._objects_left = objects

    def visit(self, value: Any, path: tuple[Key, ...], above: tuple[int, ...], depth: int) -> Iterator[Leaf]:
        if value is None or id(value) in above:
            return
        inner = _simplified(value)
        parts = _items(inner)
        if parts is None and self._objects_left and depth < _MAX_OBJECT_DEPTH and _has_fields(inner):
            self._objects_left -= 1
            parts, depth = _fields(inner) or None, depth + 1
        if parts is None or len(above) > _MAX_DEPTH:
            yield path, inner
            return
        for key, item in parts:
            yield from self.visit(item, (*path, key), (*above, id(value)), depth)


def _simplified(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return value.unbind() if value.is_nested else value
    if torch and isinstance(value, torch.nn.Module):
        return value.state_dict()
    if isinstance(value, Enum):
        return str(value.name)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, int) and not _fits_an_array(value):
        return hex(value)
    if getattr(getattr(value, "dtype", None), "kind", "") in ("U", "S", "O") and hasattr(value, "tolist"):
        return _simplified(value.tolist())
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, Sequence | ValuesView) and not isinstance(value, str | bytes):
        return list(value)
    return value


def _items(value: Any) -> list[tuple[Key, Any]] | None:
    pandas = sys.modules.get("pandas")
    if isinstance(value, Mapping) or (
        pandas and isinstance(value, pandas.DataFrame) and value.columns.is_unique
    ):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple) and not is_numeric(value):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return list((declared | getattr(value, "__dict__", {})).items())
    if names := getattr(getattr(value, "dtype", None), "names", None):
        return [(name, value[name]) for name in names]
    return None


def _has_fields(value: object) -> bool:
    """Tells whether an object's attributes are results. Those of a lock or a path are not."""
    if isinstance(value, str | bytes | type) or is_numeric(value) or inspect.isroutine(value):
        return False
    ours = type(value).__module__.partition(".")[0] not in {*sys.stdlib_module_names, "torch", "numpy"}
    return ours or isinstance(value, SimpleNamespace | Namespace)


def _fields(value: object) -> list[tuple[Key, Any]]:
    """Returns attributes, slots and public properties. A value with two names keeps the public one."""
    stored = dict(getattr(value, "__dict__", {}))
    computed = {}
    for owner in type(value).__mro__:
        for name, member in vars(owner).items():
            if name.startswith("__") or name in stored or name in computed:
                continue
            if isinstance(member, MemberDescriptorType):
                stored[name] = getattr(value, name, None)
            elif isinstance(member, property | cached_property | GetSetDescriptorType) and name[0] != "_":
                try:
                    computed[name] = getattr(value, name)
                except Exception:
                    computed[name] = member
    shown = {id(item) for item in computed.values()}
    kept = {name: item for name, item in stored.items() if name[:1] != "_" or id(item) not in shown}
    return [*kept.items(), *computed.items()]


def _fits_an_array(value: object) -> bool:
    return isinstance(value, Number) and not (isinstance(value, int) and value.bit_length() > 63)
