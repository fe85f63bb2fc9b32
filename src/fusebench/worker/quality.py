"""Calls the user's own measures: a quality function on saved outputs, and an evaluation of the module."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import seeds
from .errors import WorkloadError
from .loaded_side import LoadedSide
from .outputs import INDEX
from .references import load_function


class _Fields(dict[Any, Any]):
    """Stands for a mapping, a dataclass or any other object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no '{name}', only {', '.join(map(str, self))}")
        return self[name]


def score(function: str, params: dict[str, Any], reference: Path, actual: Path) -> float | None:
    """Returns the score, or None for NaN. An infinite one, as PSNR can be, stops at the largest float."""
    found = load_function(function)(_rebuilt(reference), _rebuilt(actual), **params)
    try:
        value = float(found)
    except (TypeError, ValueError, RuntimeError):
        raise WorkloadError(
            f"{function} must return one number; it returned {type(found).__name__}"
        ) from None
    return None if math.isnan(value) else max(-sys.float_info.max, min(value, sys.float_info.max))


def evaluate(side: LoadedSide, function: str, params: dict[str, Any]) -> list[float | None]:
    """Returns the score of each example, with None for NaN and Inf."""
    module, scorer = side.workload.module, load_function(function)
    if module is None:
        raise WorkloadError("the workload hands over no module. Return (step, module) from the factory")
    seeds.seed_now()
    # Scores of the plain model would pass any limit.
    with side.active(), side.lowered_throughout():
        found: Any = side.wrap(lambda: scorer(module, **params))()
    try:
        if isinstance(found, Mapping | str):
            raise TypeError
        scores = [float(value) for value in (found.tolist() if hasattr(found, "tolist") else found)]
    except (TypeError, ValueError, RuntimeError):
        scores = []
    if not scores:
        raise WorkloadError(f"{function} must return one number for each example; it returned {found!r:.80}")
    return [value if math.isfinite(value) else None for value in scores]


def _rebuilt(folder: Path) -> Any:
    root = _Fields()
    for entry in json.loads((folder / INDEX).read_text()):
        if "path" in entry:
            keys, place = ["output", *entry["path"]], root
            for key in keys[:-1]:
                place = place.setdefault(key, _Fields())
            place[keys[-1]] = _load(folder / entry["file"], entry) if "file" in entry else entry.get("text")
    return _with_lists(root.get("output"))


def _load(file: Path, entry: dict[str, Any]) -> Any:
    try:
        import numpy as np
    except ImportError:
        raise WorkloadError(f"a quality function needs NumPy, which {sys.executable} lacks") from None
    values = np.load(file)
    if entry.get("torch"):
        import torch

        return torch.from_numpy(values)
    return values if values.ndim else values.item()


def _with_lists(value: Any) -> Any:
    if not isinstance(value, _Fields):
        return value
    if all(isinstance(key, int) for key in value):
        return [_with_lists(value.get(at)) for at in range(max(value) + 1)]
    return _Fields({key: _with_lists(item) for key, item in value.items()})
