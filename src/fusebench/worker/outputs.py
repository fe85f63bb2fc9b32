"""A step's output as npy files, with an index that keeps each one's name and true type."""

import array
import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any

from .leaves import is_image, is_numeric, leaves, name_of
from .precision import dtype_name

INDEX = "index.json"
NOT_FINITE = "holds NaN or Inf"

_BLOCK = 1 << 20
_NOT_FINITE_WORD = re.compile(rb"(?<![\w-])-?(nan|NaN|NAN|inf|Inf|INF|Infinity)(?![\w-])")
# The NaN that arithmetic gives, in fp32, and two in a row in fp16 and bf16, with either sign.
_NAN_BYTES = [
    bytes.fromhex(digits) for digits in ("0000c07f", "0000c0ff", "007e007e", "00fe00fe", "c07fc07f")
]
_NAN_BYTES += [
    bytes.fromhex(digits) for digits in ("c0ffc0ff", "ff7fff7f", "000000000000f87f", "000000000000f8ff")
]
_LEAST_PIXEL_PEAK = 32


@dataclass(frozen=True)
class Named:
    """A value that is saved beside the output, under a name of its own."""

    name: str
    value: Any
    slack: float = 0.0
    """The largest error that rounding alone explains."""


class Checksum(str):
    """Stands for bytes whose meaning is not known, and which must therefore match exactly."""

    size: int
    flaw: str | None
    """Why equal bytes would prove nothing."""


class Unknown(str):
    """Stands for a value that cannot be compared, and says what it is."""


def checksum(blocks: Iterable[bytes]) -> Checksum:
    digest, size, nan_bytes, word, first, uniform = hashlib.sha256(), 0, 0, False, b"", True
    for block in blocks:
        digest.update(block)
        size, first = size + len(block), first or block[:8]
        uniform &= block == (first * (len(block) // 8 + 1))[: len(block)]
        nan_bytes += sum(len(pattern) * block.count(pattern) for pattern in _NAN_BYTES)
        word |= b"\0" not in block and bool(_NOT_FINITE_WORD.search(block))
    found = Checksum(f"{size} bytes, SHA-256 {digest.hexdigest()}")
    found.size, found.flaw = size, None
    if word or nan_bytes > size / 100:
        found.flaw = NOT_FINITE
    elif not first.strip() and size <= 8:
        found.flaw = "is empty"
    elif uniform and size >= 16:
        found.flaw = "is constant"
    return found


def blocks_of(path: Path) -> Iterable[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_BLOCK), b"")


def save(
    output: object, folder: Path, extra: Iterable[Named] = (), known: dict[str, Path] | None = None
) -> int:
    """Returns the bytes that this added. An array that is in `known`, by its digest, becomes a link."""
    folder.mkdir(parents=True, exist_ok=True)
    known = {} if known is None else known
    values: list[tuple[dict[str, Any], Any]]
    values = [({"name": name_of(path), "path": path}, value) for path, value in leaves(output)]
    values += [({"name": named.name, "slack": named.slack}, named.value) for named in extra]
    index, added = [], 0
    for number, (entry, value) in enumerate(values):
        file = folder / f"{number}.npy"
        described = _describe(value, file)
        if "file" in described:
            digest = hashlib.sha1(usedforsecurity=False)
            for block in blocks_of(file):
                digest.update(block)
            described["digest"] = digest.hexdigest()
            added += _stored_once(file, known.setdefault(digest.hexdigest(), file))
        index.append(described | entry)
    (folder / INDEX).write_text(json.dumps(index))
    return added


def _stored_once(file: Path, first: Path) -> int:
    if first != file:
        with suppress(OSError):
            os.link(first, file.with_suffix(".link"))
            file.with_suffix(".link").replace(file)
            return 0
    return file.stat().st_size


def _describe(value: Any, file: Path) -> dict[str, Any]:
    if isinstance(value, Unknown):
        return {"opaque": value}
    if isinstance(value, bytes):
        value = checksum([value])
    if isinstance(value, Checksum):
        return {"text": value, "size": value.size, "flaw": value.flaw}
    if isinstance(value, str):
        flaw = None if value.strip() else "is empty"
        found = _NOT_FINITE_WORD.search(value.encode(errors="replace"))
        return {"text": value, "size": len(value), "flaw": NOT_FINITE if found else flaw}
    if is_numeric(value):
        try:
            return {"file": file.name, **_write(value, file)}
        except (TypeError, ValueError, NotImplementedError, AttributeError):
            pass  # Such as a tensor on the meta device, which has no values.
    return {"opaque": type(value).__name__}


def stride_for(size: int, most: int) -> int:
    """Takes at most `most` of `size` values, and falls on every row and column in turn."""
    stride = math.ceil(size / most) or 1
    while math.gcd(stride, size or 1) > 1:
        stride += 1
    return stride


def plain_tensor(tensor: Any) -> Any:
    """Make a tensor dense, and give it a type that NumPy has."""
    tensor = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
    tensor = tensor.to_dense().resolve_conj().resolve_neg()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _write(value: Any, path: Path) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    described: dict[str, Any] = {}
    # A Python float says nothing of the precision that it was computed in.
    if type(value[0] if isinstance(value, list) else value) is float:
        described["dtype"] = "float"
    if torch and isinstance(value, torch.Tensor):
        described = {"dtype": dtype_name(value.dtype), "torch": True}
        value = plain_tensor(value.cpu())
    elif is_image(value) and value.mode == "P":
        value = value.convert("RGBA")
    try:
        import numpy as np
    except ImportError:
        return {"dtype": _write_without_numpy(value, path)} | described
    values = np.asarray(value)
    described.setdefault("dtype", values.dtype.name)
    if values.dtype == np.uint8 and values.ndim > 1 and values.max(initial=0) >= _LEAST_PIXEL_PEAK:
        # Pixels were rounded from real numbers, so the last digit may differ.
        described["slack"] = 1.0
    if values.dtype.kind not in "biufc" or values.dtype.isbuiltin == 2:
        # bfloat16 and its kin, which npy cannot name.
        values = values.astype(np.float64)
    np.save(path, values, allow_pickle=False)
    return described


def _write_without_numpy(value: Any, path: Path) -> str:
    if hasattr(value, "flatten"):
        shape, flat = tuple(value.shape), value.flatten().tolist()
    elif is_image(value):
        shape, flat = (value.height, value.width, 4), list(value.convert("RGBA").tobytes())
    else:
        shape, flat = ((), [value]) if isinstance(value, Number) else ((len(value),), value)
    real = not all(isinstance(item, int) for item in flat)
    header = (
        repr({"descr": "<f8" if real else "<i8", "fortran_order": False, "shape": shape}).encode() + b"\n"
    )
    data = array.array("d" if real else "q", flat).tobytes()
    path.write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + data)
    return "float64" if real else "int64"
