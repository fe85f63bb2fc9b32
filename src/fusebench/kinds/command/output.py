"""Reading the output that a program wrote, for the accuracy check."""

import json
from pathlib import Path
from typing import Any

from ...worker.errors import WorkloadError
from ...worker.outputs import Unknown, blocks_of, checksum
from .results import read_text

_NUMERIC_SUFFIXES = (".npy", ".npz", ".json")


def read_output(path: Path, dtype: str | None) -> Any:
    """Read an array, or a mapping of arrays and texts. Any other file gives a checksum, to match exactly."""
    if dtype is None and path.suffix.lower() not in _NUMERIC_SUFFIXES:
        return checksum(blocks_of(path))
    import numpy as np

    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            return np.load(path, allow_pickle=False)
        if suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        if suffix == ".json":
            return _arrays(json.loads(read_text(path)), dtype)
        return np.frombuffer(path.read_bytes(), dtype)
    except WorkloadError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        raise WorkloadError(f"The output {path} cannot be read as numbers ({error}).") from None


def _arrays(value: Any, dtype: str | None) -> Any:
    import numpy as np

    if value is None:
        # JSON has no NaN, so many programs write this in its place.
        return Unknown("null")
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: _arrays(item, dtype) for key, item in value.items()}
    try:
        array = np.array(value)
    except ValueError:  # Rows of unequal length.
        array = np.array(None)
    if array.dtype.kind in "biuf":
        # Text says nothing of the precision, and float64's tolerance would be too tight for most programs.
        return array.astype(dtype or (np.float32 if array.dtype.kind == "f" else array.dtype))
    if not isinstance(value, list):
        return np.array(float(value))
    return {str(at): _arrays(item, dtype) for at, item in enumerate(value)}
