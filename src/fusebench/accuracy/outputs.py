"""The outputs that a worker saved, and how two sets of them differ, name by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

import numpy as np

from fusebench.accuracy.grading import Tolerance, objection
from fusebench.accuracy.metrics import TensorMetrics, compare_tensors
from fusebench.dumps.dtypes import Array
from fusebench.files import read_json
from fusebench.measure.ranks import ON_RANK
from fusebench.worker.outputs import INDEX, NOT_FINITE
from fusebench.worker.training import GRADIENT, UPDATE

# What a match proves, in values. One real number is evidence; one whole number may be only a count.
_REAL_NUMBER = 1.5
# What must be matched elsewhere before the rest can pass without this output.
_UNREADABLE = 1.25
_CONSTANT = 2.5
_LEAST_CONSTANT_SIZE = 16


@dataclass(frozen=True)
class SavedCall:
    number: int
    """From 1."""
    input: int
    """0 for the step's own, or the number of another input."""
    final: bool
    folder: Path
    draws: str | None = None
    """The state of the random generators after it, if it drew from them."""
    passes: int = 1
    """About how many times it ran the model. It is known only in a replay with rounding."""
    traffic: int = 0
    """How many timed inputs the workload has. The further inputs' numbers come after theirs."""

    @property
    def label(self) -> str:
        if self.final:
            return "the whole job"
        if self.is_timed_input:
            return f"timed_inputs[{self.input}]"
        further = self.input - max(0, self.traffic - 1)
        return f"further input {further}" if self.input else f"call {self.number}"

    @property
    def is_timed_input(self) -> bool:
        """Tell whether it is on an input of the traffic, other than the first."""
        return 0 < self.input < self.traffic

    @property
    def plain(self) -> bool:
        return not (self.final or self.input)


@dataclass(frozen=True)
class SavedValue:
    """Two that are equal hold the same, wherever their files are."""

    file: Path | None = field(default=None, compare=False)
    """Opened one at a time: a model can have more gradients than a process may have open files."""
    digest: str | None = None
    text: str | None = None
    opaque: str | None = None
    """The type of a value that is neither numbers nor text."""
    dtype: str | None = field(default=None, compare=False)
    """As the workload returned it, which npy cannot always say."""
    size: int = 0
    flaw: str | None = None
    slack: float = field(default=0.0, compare=False)

    def array(self) -> Array:
        assert self.file is not None
        array: Array = np.load(self.file, mmap_mode="r")
        return array


Outputs = dict[str, SavedValue]


@dataclass(frozen=True)
class Part:
    """One output on both sides. With no field set, they are the same."""

    weight: float = 0.0
    """How much a match proves, or, if it is `skipped`, how much is missed."""
    metrics: TensorMetrics | None = None
    mismatch: str = ""
    """A difference that has no size."""
    skipped: str = ""
    """Why it cannot be compared."""
    slack: float = 0.0
    real: bool = False

    @property
    def same(self) -> bool:
        return not self.mismatch and (self.metrics is None or self.metrics.identical)

    @property
    def error(self) -> float:
        return (self.metrics and self.metrics.relative_l2) or 0.0

    @property
    def is_lost(self) -> bool:
        """Tells whether it is all zeros, where the reference is not."""
        metrics = self.metrics
        zeros = metrics and metrics.elements > 1 and metrics.actual_mean == 0 == metrics.actual_std
        return bool(zeros and self.error)

    def objection(self, tolerance: Tolerance) -> str:
        metrics = self.metrics
        if metrics is None:
            return self.mismatch
        if self.slack and (metrics.max_abs_error or 0) <= self.slack and not metrics.nonfinite_mismatches:
            return ""
        return objection(metrics, replace(tolerance, exact_integers=False) if self.slack else tolerance)


def is_trained(name: str) -> bool:
    return name.startswith((GRADIENT, UPDATE))


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """Tell whether a pattern names the output or one above it. Brackets are positions, not sets."""
    globs = (pattern.replace("[", "[[]") for pattern in patterns)
    return any(fnmatchcase(name, glob + end) for glob in globs for end in ("", ".*", "[[]*", f"{ON_RANK}*"))


def read_outputs(folder: Path, ignore: Sequence[str] = ()) -> Outputs:
    kept = ("digest", "text", "opaque", "dtype", "size", "flaw", "slack")
    return {
        entry["name"]: SavedValue(
            folder / entry["file"] if "file" in entry else None,
            **{key: entry[key] for key in kept if key in entry},
        )
        for entry in read_json(folder / INDEX)
        if not is_ignored(entry["name"], ignore)
    }


def first_nonfinite(outputs: Outputs) -> str | None:
    """Names a returned output with NaN or Inf. A mask of -Inf among finite values does not count."""
    arrays = {name: value for name, value in outputs.items() if value.file and not is_trained(name)}
    return next((name for name, value in arrays.items() if _content(value)[1] == NOT_FINITE), None)


def largest(outputs: Outputs) -> SavedValue | None:
    """Returns the output that says most, if any says anything."""
    telling = [value for value in outputs.values() if not value.opaque and not _content(value)[1]]
    return max(telling, key=lambda value: _content(value)[0], default=None)


@lru_cache(maxsize=4096)
def _content(value: SavedValue) -> tuple[float, str | None, bool]:
    """Returns its weight, why a match of it would prove nothing, and whether it holds real numbers."""
    if value.file is None:
        weight = np.inf if value.flaw == NOT_FINITE else _UNREADABLE if value.flaw else value.size
        return weight, value.flaw, False
    array = value.array()
    real = array.dtype.kind in "fc"
    if not array.size:
        return _UNREADABLE, "is empty", real
    finite = np.isfinite(array)
    if not finite.all() and not (finite.any() and (finite | (array == -np.inf)).all()):
        return np.inf, NOT_FINITE, real
    if not array.any():
        return _CONSTANT if array.size > 1 else 0, "is all zeros", real
    if array.size >= _LEAST_CONSTANT_SIZE and (array == array.flat[0]).all():
        return _CONSTANT, "is constant", real
    return _REAL_NUMBER if real and array.size == 1 else array.size, None, real


def compare_outputs(reference: Outputs, actual: Outputs) -> dict[str, Part]:
    parts = {}
    for name in reference | actual:
        if not is_trained(name):
            parts[name] = _compare(name, reference.get(name), actual.get(name))
    return parts | _compare_training(reference, actual)


def _compare(name: str, expected: SavedValue | None, found: SavedValue | None) -> Part:
    if expected and expected.opaque and not (found and found.file and expected.opaque == "null"):
        return Part(_UNREADABLE, skipped=f"is a {expected.opaque}")
    if expected is None or found is None:
        if "._" in name or (found and found.opaque):
            return Part(skipped="exists on one side only")
        return Part(mismatch="it is missing" if expected else "the reference has no such output")
    if (expected.file is None) != (found.file is None) or found.opaque:
        return Part(mismatch=f"it is {_kind(found)}, and the reference's is {_kind(expected)}")
    weight, flaw, real = _content(expected)
    if expected == found:
        return Part(weight, skipped=flaw or "", real=real)
    if expected.file is None:
        return Part(weight, mismatch="the text differs")
    shapes = found.array().shape, expected.array().shape
    if shapes[0] != shapes[1]:
        return Part(weight, mismatch=f"shape {shapes[0]} against the reference's {shapes[1]}")
    metrics = _metrics(expected, found)
    skipped = flaw if flaw and metrics.identical else ""
    return Part(
        weight if skipped or not flaw else 0, metrics, skipped=skipped, slack=expected.slack, real=real
    )


def _kind(value: SavedValue) -> str:
    return f"a {value.opaque}" if value.opaque else "numbers" if value.file else "text"


@lru_cache(maxsize=4096)
def _metrics(expected: SavedValue, found: SavedValue) -> TensorMetrics:
    return compare_tensors(expected.array(), found.array())


def _compare_training(reference: Outputs, actual: Outputs) -> dict[str, Part]:
    # A parameter without a gradient, or without an update, has a single 0 in its place.
    ours, theirs = (
        [name.removeprefix(UPDATE) for name in side if name.startswith(UPDATE)]
        for side in (reference, actual)
    )
    if ours and not theirs:
        return {UPDATE + "every parameter": Part(mismatch="there is none, and no gradient either")}
    partners = _partners(ours, theirs)
    present = [
        {name for name, value in side.items() if is_trained(name) and value.dtype != "int64"}
        for side in (reference, actual)
    ]
    updates = [any(name.startswith(UPDATE) for name in side) for side in present]
    # A step that has no optimiser may clear its gradients before they can be seen.
    hidden = any(
        updated and not any(name.startswith(GRADIENT) for name in side)
        for side, updated in zip(present, updates, strict=True)
    )
    parts = {}
    for kind in (GRADIENT, UPDATE):
        for parameter in ours:
            name, other = kind + parameter, kind + partners.get(parameter, "")
            unneeded = kind == GRADIENT and (hidden or (updates[0] and UPDATE + parameter not in present[0]))
            if unneeded or name not in reference or not (name in present[0] or other in present[1]):
                continue
            if other not in actual:
                parts[name] = Part(skipped="has no counterpart in the variant")
            elif name in present[0] or kind == UPDATE:
                parts[name] = _compare_trained(reference[name], actual[other])
    return parts


def _partners(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Pairs parameters by name, and the rest in their order, since a wrapper renames them."""
    shared = set(ours) & set(theirs)
    left, right = ([name for name in side if name not in shared] for side in (ours, theirs))
    return {name: name for name in shared} | dict(
        zip(left, right, strict=True) if len(left) == len(right) else ()
    )


def _compare_trained(expected: SavedValue, found: SavedValue) -> Part:
    weight, flaw, _ = _content(expected)
    if flaw == NOT_FINITE:
        return Part(skipped=flaw)
    if expected == found:
        return Part(weight, real=True)
    left, right = expected.array(), found.array()
    if left.ndim and right.ndim and left.shape != right.shape:
        return Part(skipped="has another size in the variant")
    if left.ndim == right.ndim:
        metrics = _metrics(expected, found)
    else:
        left, right = np.broadcast_arrays(left, right)
        metrics = compare_tensors(left, right)
    # These are samples in a row, so a place in them means nothing.
    return Part(weight, replace(metrics, slice_error=None, slice_at=None), slack=expected.slack, real=True)
