"""The outputs that a worker saved, and how two sets of them differ."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fusebench.accuracy.metrics import Array, compare_tensors
from fusebench.files import read_json
from fusebench.worker.outputs import INDEX


@dataclass(frozen=True)
class Outputs:
    files: dict[str, Path]
    """Opened one at a time: a model can have more gradients than a process may have open files."""
    texts: dict[str, str]
    dtypes: frozenset[str]
    """As the workload returned them, which npy cannot always say."""
    opaque: dict[str, str]
    """The type of each value that is neither numbers nor text, and so is not compared."""

    def array(self, name: str) -> Array:
        array: Array = np.load(self.files[name], mmap_mode="r")
        return array

    @property
    def empty(self) -> bool:
        return not self.texts and not any(self.array(name).size for name in self.files)

    def first_nonfinite(self) -> str | None:
        return next((name for name in self.files if not np.isfinite(self.array(name)).all()), None)


@dataclass(frozen=True)
class Difference:
    """Each figure is the worst over all outputs."""

    mismatch: str | None = None
    """A difference that no tolerance excuses."""
    relative_l2: float | None = None
    cosine: float | None = None
    max_abs_error: float | None = None
    worst_output: str | None = None
    parts: dict[str, "Difference"] = field(default_factory=dict)
    """The same for each output alone."""


def read_outputs(folder: Path) -> Outputs:
    index = read_json(folder / INDEX)
    return Outputs(
        {one["name"]: folder / one["file"] for one in index if "file" in one},
        {one["name"]: one["text"] for one in index if "text" in one},
        frozenset(one["dtype"] for one in index if "file" in one),
        {one["name"]: one["opaque"] for one in index if "opaque" in one},
    )


def difference(reference: Outputs, actual: Outputs, exact_integers: bool = True) -> Difference:
    for ours, theirs in ((reference.files, actual.files), (reference.texts, actual.texts)):
        for name in sorted(ours.keys() ^ theirs.keys()):
            how = "missing" if name in ours else "not in the baseline's output"
            return Difference(f"{name} is {how}")
    parts = {
        name: _of_arrays(name, reference.array(name), actual.array(name), exact_integers)
        for name in reference.files
    }
    for name, text in reference.texts.items():
        parts[name] = Difference(None if actual.texts[name] == text else f"the text of {name} differs")
    errors = {name: one.relative_l2 for name, one in parts.items() if one.relative_l2 is not None}
    return Difference(
        next((one.mismatch for one in parts.values() if one.mismatch), None),
        max(errors.values(), default=None),
        min((one.cosine for one in parts.values() if one.cosine is not None), default=None),
        max((one.max_abs_error for one in parts.values() if one.max_abs_error is not None), default=None),
        max(errors, key=errors.__getitem__, default=None),
        parts,
    )


def _of_arrays(name: str, reference: Array, actual: Array, exact_integers: bool) -> Difference:
    if actual.shape != reference.shape:
        return Difference(f"{name} has shape {actual.shape}, and the baseline's has {reference.shape}")
    if not np.isfinite(actual).all():
        return Difference(f"{name} has NaN or Inf")
    found, mismatch = compare_tensors(reference, actual), None
    if found.relative_l2 is None and found.max_abs_error:
        mismatch = f"{name} is all zeros in the baseline only"
    elif exact_integers and not found.identical and reference.dtype.kind in "biu":
        mismatch = f"{name} holds integers, and they differ"
    return Difference(mismatch, found.relative_l2, found.cosine, found.max_abs_error, name)
