"""Each fused operator's outputs against the same tensors in a capture with fusion off."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fusebench.accuracy.grading import STATUSES, grade, proves_nothing
from fusebench.accuracy.layers import LayerComparison, compare_layers, made_its_error
from fusebench.accuracy.metrics import TensorMetrics
from fusebench.autofuse.context import RunContext
from fusebench.autofuse.ge_plan import Material
from fusebench.autofuse.operators import Check
from fusebench.config.accuracy import Thresholds


def check_outputs(context: RunContext, off: Material, on: Material, names: Sequence[str]) -> dict[str, Check]:
    """Check each operator's outputs in the two dumps, since the replay's library returns none."""
    graph, reference_graph = (Path(os.path.commonpath(side.graphs)) for side in (on, off))
    comparison = compare_layers(off.dump_path, on.dump_path, graph, reference_graph, context.config.accuracy)
    if (first := comparison.first_divergence) and comparison.status == "FAIL":
        context.add_note(f"The runs with fusion off and on first differ at {first.operator}: {first.reason}.")
    return {name: _check(comparison, name, context.config.accuracy) for name in names}


def grade_outputs(outputs: Sequence[tuple[int, TensorMetrics]], limits: Thresholds) -> Check:
    """Grade an operator by the worst of its numbered outputs, for either engine."""
    usable = [
        (index, metrics) for index, metrics in outputs if metrics.elements and not proves_nothing(metrics)
    ]
    graded = [(*grade(metrics, limits), index, metrics) for index, metrics in usable]
    unusable = Check(reason="The output has NaN, or only Inf, with fusion off too, so it proves nothing.")
    has_unusable = any(proves_nothing(metrics) for _, metrics in outputs)
    if not graded:
        nothing = "It has no output with values in it and a counterpart in the run with fusion off."
        return unusable if has_unusable else Check(reason=nothing)
    status, reason, index, worst = max(
        graded, key=lambda row: (STATUSES.index(row[0]), row[3].relative_l2 or 0)
    )
    errors = worst.relative_l2, worst.max_abs_error
    if status == "FAIL":
        return Check("failed", f"Output {index} differs from the unfused one: {reason}.", *errors)
    if has_unusable:
        return unusable
    return Check("passed", reason and f"Output {index}: {reason}.", *errors)


def _check(comparison: LayerComparison, name: str, limits: Thresholds) -> Check:
    tensors = comparison.of_operator(name)
    inputs, outputs = ([tensor for tensor in tensors if tensor.kind == kind] for kind in ("input", "output"))
    check = grade_outputs([(tensor.index, tensor.metrics) for tensor in outputs if tensor.metrics], limits)
    if misshapen := [tensor for tensor in outputs if not tensor.metrics]:
        check = Check("failed", f"Output {misshapen[0].index} has the {misshapen[0].reason}.")
    unpaired = [
        tensor for tensor in comparison.unmatched if (tensor.side, tensor.operator) == ("actual", name)
    ]
    compared = {tensor.index for tensor in outputs}
    if check.accuracy == "failed":
        own_fault = any(made_its_error(tensor, inputs) for tensor in outputs if tensor.status == "FAIL")
        if own_fault and not any(tensor.kind == "input" for tensor in unpaired):
            return check
        reason = (
            "Its output differs, but so may its inputs: an earlier operator is off, or the script does not "
            "seed its weights and data."
        )
    elif missed := [
        tensor for tensor in unpaired if tensor.kind == "output" and tensor.index not in compared
    ]:
        reason = f"Output {missed[0].index} was not compared: {missed[0].reason}."
    else:
        return check
    return replace(check, accuracy="not_checked", reason=reason)
