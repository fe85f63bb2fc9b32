"""Sends a program's objects to another process, in a file. Classes of `__main__` go with their code."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_DEEPEST = 24


class Unsendable(Exception):
    """The message names the part that cannot be pickled."""


def save(value: object, path: Path, name: str = "model") -> None:
    """Write a value that `load` reads. Only its owner can read the file, since inputs may be private."""
    path.touch(0o600)
    try:
        with _naming(value, name):
            _write(value, path)
    except Exception:
        path.unlink(missing_ok=True)
        raise


def contents(value: object, name: str = "model") -> list[Any]:
    """Return the modules and the tensors that would be sent with a value. No weight is copied for this."""
    import cloudpickle
    import torch

    found: dict[int, Any] = {}

    def note(part: object) -> int | None:
        if isinstance(part, torch.nn.Module | torch.Tensor):
            found[id(part)] = part
        return id(part) if isinstance(part, torch.Tensor) else None

    noting = type("Noting", (cloudpickle.Pickler,), {"persistent_id": staticmethod(note)})
    with _naming(value, name):
        noting(_Nowhere()).dump(value)
    return list(found.values())


@contextmanager
def _naming(value: object, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or (found := _culprit(value, name, ())) is None:
            raise
        place, part, cause = found
        raise Unsendable(
            f"{place} is a {type(part).__name__}, which cannot be sent to another process ({cause})"
        ) from None


def load(path: Path, saved_on: str, device: str) -> Any:
    """Read a value. Its tensors that were on `saved_on` go to `device`, and the others stay as they were."""
    import torch

    value = torch.load(path, map_location={saved_on: device}, pickle_module=pickle, weights_only=False)
    # transformers fills this only in a model's constructor. Without it, hidden states come back as None.
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        recording = (part for part in contents(value) if hasattr(part, "_can_record_outputs"))
        registry.update({str(type(model)): model._can_record_outputs for model in recording})
    return value


def _write(value: object, file: Any) -> None:
    import cloudpickle
    import torch

    torch.save(value, file, pickle_module=cloudpickle)


class _Nowhere:
    def write(self, data: bytes) -> int:
        return len(data)

    def flush(self) -> None:
        pass


def _culprit(value: object, place: str, above: tuple[int, ...]) -> tuple[str, object, str] | None:
    """Return the innermost part that cannot be pickled, with its place and the error."""
    if id(value) in above:
        return None
    try:
        _write(value, _Nowhere())
    except Exception as error:
        parts = _parts(value, place) if len(above) < _DEEPEST else ()
        inner = (_culprit(part, within, (*above, id(value))) for within, part in parts)
        return next(filter(None, inner), (place, value, str(error).partition("\n")[0][:200]))
    return None


def _parts(value: Any, place: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"{place}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{place}[{at}]", item) for at, item in enumerate(value))
    elif code := getattr(value, "__code__", None):
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        used = {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
        used |= {name: cell.cell_contents for name, cell in cells}
        yield from ((f"{place}'s variable {name}", item) for name, item in used.items())
    else:
        attributes = dict(getattr(value, "__dict__", {}))
        attributes |= attributes.pop("_modules", {})
        yield from ((f"{place}.{name}", item) for name, item in attributes.items())
        if not isinstance(value, type):
            yield type(value).__name__, type(value)
