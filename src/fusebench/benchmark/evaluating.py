"""Scores both sides on the user's own examples, as `accuracy.evaluate` asks."""

import logging
from dataclasses import replace

from fusebench.accuracy.evaluation import compare_scores, describe, too_few
from fusebench.accuracy.gate import Gate
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.replays import cache_path
from fusebench.config.gate import Evaluate
from fusebench.files import read_json, write_json
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.result import Evaluation
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)


def with_evaluation(
    bench: Bench, reference: Inspection, actual: Inspection, wanted: Evaluate, gate: Gate
) -> tuple[Gate, Evaluation | None]:
    """Adds the scores to the gate's answer."""
    name = wanted.function.rpartition(":")[2]
    before, after = (
        _reference_scores(bench, reference.side, wanted),
        _scores(bench, actual.side, wanted),
    )
    if len(before) != len(after):
        reason = f"{name}() gave {len(after):,} scores, and {len(before):,} for the reference"
        raise SideFault(actual.side.name, reason)
    if None in after:
        reason = f"{name}() gives NaN or Inf for example {after.index(None) + 1:,}."
        return gate.revised("failed", reason), None
    # Every second one, since examples are often sorted by their class.
    stride = 2 if actual.side.holds_out else 1
    found = compare_scores(before[::stride], [score or 0.0 for score in after[::stride]], wanted.max_drop)
    status, reason = gate.status, f"{gate.detail.reason} {describe(found)}"
    if not found.met:
        status, reason = "failed", describe(found)
    elif not any(before) and not any(after):
        status, reason = "not_checked", f"Accuracy is not checked: {name}() gives 0 for every example."
    warnings = [*gate.warnings, *([too_few(found)] if status == "passed" and not found.resolved else [])]
    return replace(gate.revised(status, reason), at=None, warnings=warnings), found


def _reference_scores(bench: Bench, side: Side, wanted: Evaluate) -> list[float]:
    file = cache_path(bench, replace(side, holds_out=False), wanted.function, wanted.params) / "scores.json"
    if not file.exists():
        scores = _scores(bench, side, wanted)
        if None in scores:
            raise SideFault(side.name, f"its score for example {scores.index(None) + 1:,} is NaN or Inf")
        write_json(file, scores)
    return list(read_json(file))


def _scores(bench: Bench, side: Side, wanted: Evaluate) -> list[float | None]:
    logger.info("%s: scoring it on your examples", side.name)
    with bench.pool.loaded(side) as worker:
        try:
            return worker.ask(Session.evaluate, side.name, wanted.function, wanted.params)
        except SideFault as fault:
            fault.reason = f"in accuracy.evaluate: {fault.reason}"
            raise
