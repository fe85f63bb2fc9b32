"""Each fused operator's outputs against the same tensors in a capture with fusion off."""

import os
from collections.abc import Sequence
from pathlib import Path

from fusebench.accuracy.layers import LayerComparison, compare_layers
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
    if found.status != "FAIL":
        return Check("passed", found.reason and f"Note: {found.reason}.", *errors)
    differ = any(
        one.status == "FAIL" for one in comparison.tensors if (one.operator, one.kind) == (name, "input")
    )
    unpaired = any(
        (one.side, one.operator, one.kind) == ("actual", name, "input") for one in comparison.unmatched
    )
    if differ or unpaired:
        reason = (
            "Its output differs, but so may its inputs: an earlier operator is wrong, or the script does not "
            "seed its weights and data."
        )
        return Check("not_checked", reason, *errors)
    return Check("failed", f"Its output differs from the unfused one: {found.reason}.", *errors)
