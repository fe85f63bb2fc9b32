"""Which module of a model made its output wrong, from two recordings by `worker.module_outputs`."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusebench.accuracy.grading import Tolerance, objection
from fusebench.accuracy.metrics import compare_tensors
from fusebench.dumps.dtypes import Array
from fusebench.dumps.npy import load_npy
from fusebench.errors import InputError
from fusebench.files import read_json
from fusebench.worker import module_outputs

ROOT_NAME = "(whole model)"
# A module made an error, rather than passed one on, if its output is this many times worse than its inputs.
_GROWTH = 4
# An inner module is the source of its parent's error if it made at least this share of it.
_SHARE = 0.1


@dataclass(frozen=True)
class _Distance:
    relative_l2: float = 0.0
    """Infinite for a difference that has no size, such as one of shape."""
    reason: str = ""
    estimated: bool = False


@dataclass(frozen=True)
class _Call:
    position: int
    first_inner: int
    module: str
    type: str
    number: int
    inputs: _Distance
    outputs: _Distance

    @property
    def made_its_error(self) -> bool:
        return self.outputs.relative_l2 > _GROWTH * self.inputs.relative_l2


def first_wrong_module(reference: Path, actual: Path, max_relative_l2: float) -> dict[str, Any] | None:
    """Find the first and innermost module whose inputs agree and whose output does not.

    None if there is none (the error arose outside the module), or if a recording is missing.
    """
    if not all((folder / module_outputs.INDEX).is_file() for folder in (reference, actual)):
        return None
    calls = _compare_calls(reference, actual)
    wrong = [call for call in calls if call.inputs.relative_l2 <= max_relative_l2 < call.outputs.relative_l2]
    if not wrong:
        return None
    found = next((call for call in wrong if call.made_its_error), wrong[0])
    # An error can start below the tolerance and pass it only some layers later.
    sources = (
        call
        for call in calls
        if found.first_inner <= call.position < found.position
        and call.made_its_error
        and call.outputs.relative_l2 >= _SHARE * found.outputs.relative_l2
    )
    found = next(sources, found)
    error = found.outputs.relative_l2
    return {
        "module": found.module or ROOT_NAME,
        "type": found.type,
        "call": found.number,
        "relative_l2": error if math.isfinite(error) else None,
        "input_relative_l2": found.inputs.relative_l2,
        "estimated": found.outputs.estimated,
        "reason": found.outputs.reason,
    }


def _read(folder: Path) -> tuple[list[dict[str, Any]], bool, Array]:
    index = read_json(folder / module_outputs.INDEX)
    if not isinstance(index, dict) or index.get("format_version") != module_outputs.FORMAT_VERSION:
        raise InputError(f"{folder}: not a recording of module outputs that this version can read.")
    return index["calls"], index["complete"], load_npy(folder / module_outputs.VALUES)


def _compare_calls(reference: Path, actual: Path) -> list[_Call]:
    """Compare the calls that both sides made, in the order that the actual ones ended."""
    expected_calls, expected_whole, expected_values = _read(reference)
    found_calls, found_whole, found_values = _read(actual)
    by_module: dict[str, list[dict[str, Any]]] = {}
    for call in expected_calls:
        by_module.setdefault(call["module"], []).append(call)
    totals = Counter(call["module"] for call in found_calls)
    seen: Counter[str] = Counter()
    compared = []
    for position, call in enumerate(found_calls):
        name = call["module"]
        others, number = by_module.get(name, []), seen[name]
        seen[name] += 1
        # A variant that calls a module more or less often, as chunking does, has no matching calls.
        if number >= len(others) or (expected_whole and found_whole and len(others) != totals[name]):
            continue
        inputs, outputs = (
            _distance(others[number][part], expected_values, call[part], found_values)
            for part in ("inputs", "outputs")
        )
        compared.append(_Call(position, call["first_inner"], name, call["type"], number, inputs, outputs))
    return compared


def _distance(
    expected: dict[str, Any], expected_values: Array, found: dict[str, Any], found_values: Array
) -> _Distance:
    """Measure the worst tensor. Arguments pair by order if one has moved to or from a keyword."""
    if expected.keys() != found.keys() and len(expected) == len(found):
        pairs = list(zip(expected.values(), found.values(), strict=True))
    else:
        pairs = [(expected[key], found[key]) for key in expected if key in found]
    worst = _Distance()
    for left, right in pairs:
        if (left["shape"], left["count"]) != (right["shape"], right["count"]):
            return _Distance(math.inf, f"its output has shape {right['shape']}, not {left['shape']}")
        metrics = compare_tensors(
            expected_values[left["start"] :][: left["count"]],
            found_values[right["start"] :][: right["count"]],
        )
        if not metrics.identical and (reason := objection(metrics, Tolerance(math.inf))):
            return _Distance(math.inf, f"its output differs: {reason}")
        if (error := metrics.relative_l2 or 0.0) > worst.relative_l2:
            estimated = math.prod(left["shape"]) > left["count"]
            worst = _Distance(error, f"its output is off by a relative L2 of {error:.3g}", estimated)
    return worst
