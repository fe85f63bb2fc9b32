"""Faults that show only late in a process, from the summaries that a worker takes between timed turns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusebench.accuracy.outputs import is_ignored
from fusebench.result import AccuracyDetail
from fusebench.worker.output_summaries import without_input
from fusebench.worker.protocol import OutputSummary, TensorSummary

# A summary holds few values, so its error is only an estimate.
_MARGIN = 3
# Rounding that compounds grows call by call. A fault makes the error jump.
_JUMP = 30
_LEAST_JUMP = 0.01
_LONGEST_GAP = 16
_ENOUGH_CALLS = 8
# Calls that a worker makes without counting them, as when it proves an optimisation.
_UNCOUNTED = 4


@dataclass(frozen=True)
class SideOutputs:
    """What was seen of one side's outputs in one round."""

    first: OutputSummary
    """Of its first call, when it was inspected."""
    summaries: Sequence[OutputSummary]
    constant: bool
    """Its step gave one output in all the inspected calls."""
    inspected: int


def first_flaw(side: SideOutputs, reference: SideOutputs, ignore: Sequence[str]) -> str | None:
    """Finds NaN or Inf. A mask of -Inf is no flaw in an output where the reference has one."""
    summaries = (reference.first, *reference.summaries)
    masks = {
        name
        for summary in summaries
        for name, tensor in summary["outputs"].items()
        if tensor["flaw"] == "-Inf"
    }
    for summary in side.summaries:
        for name, tensor in summary["outputs"].items():
            if (
                tensor["flaw"]
                and not (tensor["flaw"] == "-Inf" and name in masks)
                and not is_ignored(without_input(name), ignore)
            ):
                return f"{name} has {tensor['flaw']} in call {summary['call']:,}"
    return None


def first_fault(
    reference: SideOutputs, side: SideOutputs, detail: AccuracyDetail, ignore: Sequence[str], same_draws: bool
) -> str | None:
    known = [name for name in side.first["outputs"] if name in reference.first["outputs"]]
    for name in known:
        if without_input(name) in detail.not_compared or is_ignored(without_input(name), ignore):
            continue
        if reference.constant and (fault := _changed(reference, side, name, detail)):
            return fault
        # Processes of a constant step are reused, and so are not at the same call.
        in_step = same_draws and not (reference.constant and side.constant)
        if in_step and (fault := _parted(reference, side, name, detail)):
            return fault
    return None


def _changed(reference: SideOutputs, side: SideOutputs, name: str, detail: AccuracyDetail) -> str | None:
    """Compares a side with its own first call, for as long as the reference is known to stay the same."""
    limit = _MARGIN * max(detail.tolerance or 0, detail.relative_l2 or 0)

    def changes(outputs: SideOutputs) -> Iterator[tuple[int, float]]:
        for summary in outputs.summaries:
            error = _distance(outputs.first["outputs"][name], summary["outputs"].get(name), sums=True)
            if error > limit:
                yield summary["call"], error

    steady = max(reference.inspected, *(summary["call"] for summary in reference.summaries), 0)
    if next(changes(reference), None):
        return None
    call, error = next(changes(side), (0, 0.0))
    if not call or call > steady - _UNCOUNTED * (call > reference.inspected):
        return None
    return f"{name} has changed by call {call:,}{_size(error)}, and the reference's has not"


def _parted(reference: SideOutputs, side: SideOutputs, name: str, detail: AccuracyDetail) -> str | None:
    """Compares a side with the same call of the reference."""
    expected = {
        summary["call"]: summary["outputs"][name]
        for summary in reference.summaries
        if name in summary["outputs"]
    }
    exact = reference.first["outputs"][name]["exact"]
    # In a lower precision, a label or a token may flip at any time.
    if exact and detail.precision not in ("float32", "float64"):
        return None
    # An output that comes round again has not been compounding since the process began.
    cyclic = len({tuple(tensor["samples"]) for tensor in expected.values()}) < len(expected)
    limit = max(_MARGIN * (detail.tolerance or 0), _LEAST_JUMP * (10 if exact or not cyclic else 1))
    # A side that has matched to the last bit for long enough does not round differently.
    strict = (
        not exact and detail.identical and (detail.final is not None or (detail.calls or 0) >= _ENOUGH_CALLS)
    )
    earlier = max(detail.relative_l2 or 0, (detail.final and detail.final.relative_l2) or 0)
    last = min(reference.inspected, side.inspected)
    for summary in (summary for summary in side.summaries if summary["call"] in expected):
        call = summary["call"]
        error = _distance(expected[call], summary["outputs"].get(name))
        sudden = cyclic or not earlier or call - last <= _LONGEST_GAP
        if (strict and error > _MARGIN * (detail.tolerance or 0)) or (
            sudden and error > max(limit, _JUMP * earlier)
        ):
            return f"{name} differs from the reference's in call {call:,}{_size(error)}"
        earlier, last = max(earlier, error), max(last, call)
    return None


def _distance(expected: TensorSummary, found: TensorSummary | None, sums: bool = False) -> float:
    """Estimates the relative L2 error; for whole numbers, the share that differ."""
    if found is None or found["size"] != expected["size"]:
        return math.inf
    if not expected["size"]:
        return 0.0
    errors = [0.0]
    for left, right in [(expected["samples"], found["samples"]), *[(expected["sums"], found["sums"])] * sums]:
        if left == right or len(left) != len(right):
            continue
        if expected["exact"]:
            errors.append(sum(value != other for value, other in zip(left, right, strict=True)) / len(left))
        else:
            scale = max(math.hypot(*left), expected["rms"] * math.sqrt(len(left)), 1e-6)
            errors.append(math.dist(left, right) / scale)
    return max(errors)


def _size(error: float) -> str:
    return f" (by about {error:.2g})" if math.isfinite(error) else " (in its size, or it is missing)"
