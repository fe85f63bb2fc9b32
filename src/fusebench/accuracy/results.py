"""A layer-by-layer comparison as a run: what it stores, for the command and the flow alike."""

from collections import Counter
from pathlib import Path

from fusebench import runs
from fusebench.accuracy.grading import STATUSES
from fusebench.accuracy.layers import FUSED, LayerComparison, compare_layers
from fusebench.config.accuracy import AccuracyConfig
from fusebench.errors import InputError
from fusebench.files import write_json
from fusebench.render.units import plural
from fusebench.result import AccuracyResult, Comparison

TENSORS = "tensors.json"
_FORMAT_VERSION = 1


def compare(config: AccuracyConfig) -> LayerComparison:
    """Raises InputError if not one tensor could be compared: that is no PASS."""
    graph, reference_graph = (Path(path) if path else None for path in (config.graph, config.reference_graph))
    found = compare_layers(
        Path(config.reference), Path(config.actual), graph, reference_graph, config.thresholds
    )
    if found.tensors:
        return found
    if found.unreadable:
        raise InputError(found.unreadable[0])
    examples = {entry.side: entry for entry in reversed(found.unmatched)}
    names = "; ".join(f"{side} has '{entry.operator}' ({entry.reason})" for side, entry in examples.items())
    raise InputError(
        f"No tensor of {config.actual} has a counterpart in {config.reference}: {names}. "
        "If the compiler renamed the operators, give its Build graph as graph (--graph)."
    )


def _shortfall(found: LayerComparison, config: AccuracyConfig) -> str | None:
    """Say why what was compared is too little to pass."""
    filled = [tensor for tensor in found.tensors if tensor.metrics is None or tensor.metrics.elements]
    outputs = [tensor for tensor in filled if tensor.kind == "output"]
    if not filled:
        return "Every tensor that has a counterpart is empty."
    if not outputs:
        both_files = Path(config.reference).is_file() and Path(config.actual).is_file()
        return (
            None if both_files and not found.unmatched else "Only inputs have a counterpart, and no output."
        )
    left = Counter[str](
        tensor.side
        for tensor in found.unmatched
        if tensor.kind == "output" and not tensor.reason.startswith(FUSED)
    )
    # Origin names show that the compiler has fused away tensors of the fuller side.
    pick = min if any(tensor.matched_by == "origin" for tensor in outputs) else max
    side = pick(("reference", "actual"), key=lambda role: left[role])
    total = len(outputs) + left[side]
    if len(outputs) >= config.min_matched_share * total:
        return None
    return (
        f"Only {len(outputs):,} of the {total:,} outputs of the {side} side have a counterpart. "
        "If the compiler renamed the operators, give its Build graph as graph (--graph). "
        "To accept so few, lower min_matched_share."
    )


def store(found: LayerComparison, config: AccuracyConfig, run_dir: Path) -> None:
    """Raises InputError, once all is stored, if a file was damaged or too little could be compared."""
    tensors = {"format_version": _FORMAT_VERSION, "tensors": found.tensors, "unmatched": found.unmatched}
    write_json(run_dir / TENSORS, tensors)
    counts = Counter(tensor.status for tensor in found.tensors)
    first = next((tensor for tensor in found.tensors if tensor.status == found.status != "PASS"), None)
    shortfall = None if found.status == "FAIL" else _shortfall(found, config)
    summary = {
        "status": found.status,
        "counts": {**{str(status): counts[status] for status in STATUSES}, "unmatched": len(found.unmatched)},
        "first_divergence": found.first_divergence,
        "first_of_status": first,
        "ordered_by": found.ordered_by,
        "unreadable": found.unreadable,
        "notes": found.notes,
        "shortfall": shortfall,
    }
    comparisons = []
    if first and found.status == "FAIL":
        # In the form that history and alerts read.
        blamed = found.first_divergence or first
        reason = f"{blamed.operator}: {blamed.reason}"
        comparisons.append(Comparison(variant="actual", verdict="wrong", reason=reason, accuracy="failed"))
    with runs.edit_result(run_dir, AccuracyResult) as result:
        result.layers, result.comparisons = summary, comparisons
    if found.unreadable:
        raise InputError(
            f"{found.unreadable[0]}\n{plural(len(found.unreadable), 'file')} could not be read. "
            f"The rest are compared in {run_dir / runs.HTML}"
        )
    if shortfall:
        raise InputError(f"{shortfall} See {run_dir / runs.HTML}")
