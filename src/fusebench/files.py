"""Reading text as people save it, and writing files whole or not at all."""

import errno
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fusebench.errors import InputError
from fusebench.worker.text import encoding_of

FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


def decode_text(data: bytes) -> str:
    """Raises UnicodeDecodeError for what is no text."""
    return data.decode(encoding_of(data))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an OSError into the InputError that says why `path` cannot be read."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def read_text(path: Path, limit_bytes: int = 64 << 20, errors: str = "strict") -> str:
    """A user's text file, with LF line ends."""
    with reading(path), path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise InputError(f"{path}: larger than {limit_bytes >> 20} MB, the limit for this kind of file.")
    try:
        text = data.decode(encoding_of(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not text in a known encoding. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, saved: bool = False) -> Any:
    """One of our own files or, with `saved`, one that a person may have saved in another encoding."""
    try:
        with reading(path):
            return json.loads(read_text(path, limit_bytes=1 << 30) if saved else path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not valid JSON (it is not UTF-8).") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply.") from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.urandom(6).hex()}{path.suffix[:16]}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno in FULL_DISK:
            # A failed write names no file, and the user must know which disk to clear.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent, ensure_ascii=False, allow_nan=False)


def plain(value: Any) -> Any:
    """`value` in JSON's own types. NaN and infinity become None: JSON has neither."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "model_dump"):
        return plain(value.model_dump(mode="json"))
    if hasattr(value, "__dataclass_fields__"):
        return {name: plain(getattr(value, name)) for name in value.__dataclass_fields__}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    raise TypeError(f"{type(value).__name__} has no JSON form")


def safe_name(text: str) -> str:
    """`text` as a single file name that cannot leave its folder."""
    name = re.sub(r"[^\w.+=-]+", "_", text).strip(".")
    return name.encode()[:120].decode(errors="ignore") or "_"


def natural_key(name: str) -> list[str]:
    """Return a key that sorts layer2 before layer10."""
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]
