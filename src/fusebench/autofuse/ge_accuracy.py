"""Each fused operator's outputs against the same tensors in a capture with fusion off."""

import os
from collections.abc import Sequence
from pathlib import Path

from fusebench.accuracy.layers import LayerComparison, compare_layers, made_its_error
from fusebench.autofuse.ge_plan import Material
from fusebench.autofuse.operators import Check
from fusebench.autofuse.setting import Setting


def check_outputs(setting: Setting, off: Material, on: Material, names: Sequence[str]) -> dict[str, Check]:
    """The replay cannot tell: its library returns no outputs."""
    graph, reference_graph = (Path(os.path.commonpath(side.graphs)) for side in (on, off))
    comparison = compare_layers(off.dump_path, on.dump_path, graph, reference_graph, setting.config.accuracy)
    if (first := comparison.first_divergence) and comparison.status == "FAIL":
        setting.add_note(f"The runs with fusion off and on first differ at {first.operator}: {first.reason}.")
    return {name: _check(comparison, name) for name in names}


def _check(comparison: LayerComparison, name: str) -> Check:
    found = comparison.of_operator(name)
    if found is None:
        return Check(reason="Its outputs have no counterpart in the capture with fusion off.")
    errors = found.relative_l2, found.max_abs_error
    inputs, outputs = (
        [one for one in comparison.tensors if (one.operator, one.kind) == (name, kind)]
        for kind in ("input", "output")
    )
    unpaired = [one for one in comparison.unmatched if (one.side, one.operator) == ("actual", name)]
    if found.status == "FAIL":
        own_fault = any(made_its_error(one, inputs) for one in outputs if one.status == "FAIL")
        if own_fault and not any(one.kind == "input" for one in unpaired):
            return Check("failed", f"Its output differs from the unfused one: {found.reason}.", *errors)
        reason = (
            "Its output differs, but so may its inputs: an earlier operator is off, or the script does not "
            "seed its weights and data."
        )
        return Check("not_checked", reason, *errors)
    compared = {one.index for one in outputs}
    if missed := [one for one in unpaired if one.kind == "output" and one.index not in compared]:
        return Check(
            "not_checked", f"Output {missed[0].index} was not compared: {missed[0].reason}.", *errors
        )
    if any(one.metrics and one.metrics.reference_nan for one in outputs):
        return Check(reason="The output has NaN with fusion off too, so it proves nothing.")
    return Check("passed", found.reason and f"Note: {found.reason}.", *errors)
