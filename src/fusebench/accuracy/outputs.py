"""The outputs that a worker saved, and how two sets of them differ."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fusebench.accuracy.metrics import compare_tensors
from fusebench.files import read_json
from fusebench.worker.outputs import INDEX


@dataclass(frozen=True)
class Outputs:
    arrays: dict[str, np.ndarray[Any, Any]]
    texts: dict[str, str]
    dtypes: frozenset[str]
    """As the workload returned them, which npy cannot always say."""
    opaque: dict[str, str]
    """The type of each value that is neither numbers nor text, and so is not compared."""

    @property
    def empty(self) -> bool:
        return not self.texts and not any(array.size for array in self.arrays.values())

    def first_nonfinite(self) -> str | None:
        return next((name for name, array in self.arrays.items() if not np.isfinite(array).all()), None)


@dataclass(frozen=True)
class Difference:
    """Each figure is the worst over all outputs."""

    mismatch: str | None = None
    """A difference that no tolerance excuses."""
    relative_l2: float | None = None
    cosine: float | None = None
    max_abs_error: float | None = None
    worst_output: str | None = None


def read_outputs(folder: Path) -> Outputs:
    index = read_json(folder / INDEX)
    return Outputs(
        {one["name"]: np.load(folder / one["file"], mmap_mode="r") for one in index if "file" in one},
        {one["name"]: one["text"] for one in index if "text" in one},
        frozenset(one["dtype"] for one in index if "file" in one),
        {one["name"]: one["opaque"] for one in index if "opaque" in one},
    )


def difference(reference: Outputs, actual: Outputs) -> Difference:
    if mismatch := _structural_mismatch(reference, actual):
        return Difference(mismatch)
    metrics = {name: compare_tensors(array, actual.arrays[name]) for name, array in reference.arrays.items()}
    errors = {name: one.relative_l2 for name, one in metrics.items() if one.relative_l2 is not None}
    for name, one in metrics.items():
        if one.relative_l2 is None and one.max_abs_error:
            mismatch = f"{name} is all zeros in the baseline only"
        elif not one.identical and reference.arrays[name].dtype.kind in "biu":
            mismatch = f"{name} holds integers, and they differ"
    return Difference(
        mismatch,
        max(errors.values(), default=None),
        min((one.cosine for one in metrics.values() if one.cosine is not None), default=None),
        max((one.max_abs_error for one in metrics.values() if one.max_abs_error is not None), default=None),
        max(errors, key=errors.__getitem__, default=None),
    )


def _structural_mismatch(reference: Outputs, actual: Outputs) -> str | None:
    for ours, theirs in ((reference.arrays, actual.arrays), (reference.texts, actual.texts)):
        for name in sorted(ours.keys() ^ theirs.keys()):
            return f"{name} is missing" if name in ours else f"{name} is not in the baseline's output"
    for name, array in reference.arrays.items():
        if actual.arrays[name].shape != array.shape:
            return f"{name} has shape {actual.arrays[name].shape}, and the baseline's has {array.shape}"
    if name_of_nonfinite := actual.first_nonfinite():
        return f"{name_of_nonfinite} has NaN or Inf"
    changed = (name for name, text in reference.texts.items() if actual.texts[name] != text)
    return next((f"the text of {name} differs" for name in changed), None)
