"""Two runs of a model compared tensor by tensor, and the operator where they part."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from fusebench.accuracy import alignment
from fusebench.accuracy.grading import STATUSES, Status, grade, worst
from fusebench.accuracy.matching import How, Match, Matcher, OperatorRun, Place, read_ops
from fusebench.accuracy.metrics import TensorMetrics, compare_tensors
from fusebench.config.accuracy import Thresholds
from fusebench.dumps.dump import Kind
from fusebench.dumps.dump_index import DumpIndex, Execution, index_dumps
from fusebench.dumps.dump_names import mangle
from fusebench.dumps.layouts import LayoutError, Shape
from fusebench.errors import InputError

logger = logging.getLogger(__name__)

Order = Literal["time", "graph", "name"]
FUSED = "fused into"
# An operator made an error, rather than passed one on, if its output is this many times worse than its input.
_GROWTH = 10


@dataclass(frozen=True)
class TensorResult:
    order: int
    """The place of its operator in execution order, from 1."""
    operator: str
    op_type: str | None
    kind: Kind
    index: int
    folder: str
    status: Status
    reason: str
    reference: str
    """The tensor that it was compared with."""
    matched_by: How
    shape: Shape
    dtype: str
    reference_dtype: str
    layout_note: str
    metrics: TensorMetrics | None
    """None when the shapes differ."""

    @property
    def error(self) -> float:
        """Return its relative L2 error, which is infinite for a difference that has no such size."""
        metrics = self.metrics
        if metrics is None or metrics.nonfinite_mismatches:
            return math.inf
        if metrics.relative_l2 is None:
            return 0.0 if self.status == "PASS" else math.inf
        return metrics.relative_l2


@dataclass(frozen=True)
class Unmatched:
    side: Literal["reference", "actual"]
    operator: str
    kind: Kind
    index: int
    folder: str
    reason: str


@dataclass(frozen=True)
class Divergence:
    """The first operator whose inputs agree and whose output does not."""

    order: int
    operator: str
    op_type: str | None
    fused_from: tuple[str, ...]
    output: int
    status: Status
    reason: str
    inputs_checked: bool
    """False if some input had no counterpart, so that only the tensors before it vouch for its inputs."""


@dataclass(frozen=True)
class LayerComparison:
    tensors: tuple[TensorResult, ...]
    unmatched: tuple[Unmatched, ...]
    unreadable: tuple[str, ...]
    """One message for each damaged file."""
    first_divergence: Divergence | None
    ordered_by: Order
    notes: tuple[str, ...]

    @cached_property
    def status(self) -> Status:
        return worst(tensor.status for tensor in self.tensors)

    def of_operator(self, name: str) -> list[TensorResult]:
        """Return the tensors of an operator of the actual run, over all its executions."""
        return self._by_operator.get(name) or self._by_operator.get(mangle(name), [])

    @cached_property
    def _by_operator(self) -> dict[str, list[TensorResult]]:
        found: dict[str, list[TensorResult]] = {}
        for tensor in self.tensors:
            found.setdefault(tensor.operator, []).append(tensor)
        return found


def compare_layers(
    reference: Path,
    actual: Path,
    graph: Path | None = None,
    reference_graph: Path | None = None,
    thresholds: Thresholds | None = None,
) -> LayerComparison:
    """Compare two folders, or two files. A graph that is not given is looked for in its side's folder."""
    expected, found = index_dumps(reference), index_dumps(actual)
    if reference.is_file() and actual.is_file():
        expected = replace(expected, executions=(_named_as(expected.executions[0], found.executions[0]),))
    reference_ops, ops = (
        read_ops(given or (folder if folder.is_dir() else None))
        for given, folder in ((reference_graph, reference), (graph, actual))
    )
    for given, read in ((reference_graph, reference_ops), (graph, ops)):
        if given and not read:
            raise InputError(f"{given}: holds no ge_proto_*_Build.txt. Give the graph's file.")
    matcher = Matcher(expected, found, reference_ops, ops)
    steps, ordered_by = _in_order(matcher, list(ops))
    walk = _Walk(matcher, expected, found, thresholds or Thresholds())
    for order, step in enumerate(steps, 1):
        if order % max(1, len(steps) // 5) == 0 and len(steps) > 100:
            logger.info("Operator %d of %d", order, len(steps), extra={"progress": order / len(steps)})
        for place in (*step.places("input"), *step.places("output")):
            walk.visit(order, place)
    return LayerComparison(
        tensors=tuple(walk.results.values()),
        unmatched=(*walk.unmatched, *walk.unused_references()),
        unreadable=tuple(dict.fromkeys(walk.unreadable)),
        first_divergence=_first_divergence(steps, walk.results, matcher),
        ordered_by=ordered_by,
        notes=(*_repeated_runs(expected), *_repeated_runs(found)),
    )


def _named_as(reference: Execution, actual: Execution) -> Execution:
    # Two files that were named one by one belong together, whatever they are called.
    own = [*reference.inputs.values(), *reference.outputs.values()]
    if len(own) == len(actual.inputs) + len(actual.outputs) == 1:
        inputs, outputs = (dict.fromkeys(places, own[0]) for places in (actual.inputs, actual.outputs))
        reference = replace(reference, inputs=inputs, outputs=outputs)
    return replace(reference, name=actual.name)


def _repeated_runs(dumps: DumpIndex) -> list[str]:
    # GE adds a folder for each run to `dump_path`, so an old run can be compared in place of the last.
    stamps: dict[tuple[str, int | None], set[str]] = {}
    for execution in dumps.executions:
        if execution.stamp:
            stamps.setdefault((execution.name, execution.device), set()).add(execution.stamp)
    most = sorted(max(stamps.values(), key=len, default=()))
    if len(most) < 2:
        return []
    return [
        f"{dumps.root} holds {len(most)} runs, from {most[0]} to {most[-1]}, and they are paired oldest "
        "first. To check one run, give its folder."
    ]


def _in_order(matcher: Matcher, graph_order: list[str]) -> tuple[list[OperatorRun], Order]:
    steps = matcher.actual
    if all(step.execution.time_us is not None for step in steps):
        return steps, "time"
    known: Order = "graph"
    if not graph_order and all(step.execution.time_us is not None for step in matcher.reference):
        graph_order, known = [step.name for step in matcher.reference], "time"
    position = {mangle(name): place for place, name in reversed(list(enumerate(graph_order)))}
    ordered = sorted(steps, key=lambda step: position.get(mangle(step.name), len(graph_order)))
    return ordered, known if position else "name"


class _Walk:
    """Compares one actual tensor after another, and keeps account of those that have no partner."""

    def __init__(self, matcher: Matcher, reference: DumpIndex, actual: DumpIndex, limits: Thresholds) -> None:
        self.results: dict[Place, TensorResult] = {}
        self.unmatched: list[Unmatched] = []
        self.unreadable = [problem.message for side in (reference, actual) for problem in side.unreadable]
        self._matcher, self._limits = matcher, limits
        self._roots = {"reference": reference.root, "actual": actual.root}
        self._used: set[Place] = set()

    def visit(self, order: int, place: Place) -> None:
        match = self._matcher.match(place)
        reason = "the reference has no such tensor"
        if match:
            try:
                if self._compare_with(order, place, match):
                    return
                reason = "no input of the operators that it replaced has these values"
            except LayoutError as error:
                reason = str(error)
            except InputError as error:
                self.unreadable.append(str(error))
                reason = "a file is damaged"
        self.unmatched.append(self._without_partner("actual", place, reason))

    def unused_references(self) -> list[Unmatched]:
        fused = {
            mangle(name): step.name
            for step in self._matcher.actual
            for name in (step.op.original_names if step.op else ())
        }
        return [
            self._without_partner(
                "reference",
                place,
                f"{FUSED} {fused[mangle(step.name)]}"
                if mangle(step.name) in fused
                else "the actual run has no such tensor",
            )
            for step in self._matcher.reference
            for place in (*step.places("input"), *step.places("output"))
            if place not in self._used
        ]

    def _compare_with(self, order: int, place: Place, match: Match) -> bool:
        if match.how != "value":
            self._used.update(match.candidates)
            self.results[place] = self._compare(order, place, match.candidates[0], match.how)
            return True
        agreeing = []
        for candidate in match.candidates:
            with suppress(LayoutError):
                result = self._compare(order, place, candidate, match.how)
                if result.status == "PASS":
                    agreeing.append((result, candidate))
        if agreeing:
            self.results[place], chosen = min(agreeing, key=lambda pair: pair[0].error)
            self._used.add(chosen)
        return bool(agreeing)

    def _compare(self, order: int, place: Place, partner: Place, how: How) -> TensorResult:
        for raw in (place.tensor.raw, partner.tensor.raw):
            if raw and raw.dtype.npy is None:
                raise LayoutError(f"{raw.dtype.name} does not hold numbers")
        expected = alignment.load(partner.tensor, partner.descriptor)
        found = alignment.load(place.tensor, place.descriptor)
        shapes = [side.logical_shape or side.array.shape for side in (found, expected)]
        mismatch = TensorResult(
            order=order,
            operator=place.step.name,
            op_type=place.step.op.type if place.step.op else place.step.execution.op_type,
            kind=place.kind,
            index=place.index,
            folder=self._folder("actual", place),
            status="FAIL",
            reason=f"shape {shapes[0]} against the reference's {shapes[1]}",
            reference=f"{partner.step.name} {partner.kind} {partner.index}",
            matched_by=how,
            shape=shapes[0],
            dtype=found.dtype,
            reference_dtype=expected.dtype,
            layout_note="",
            metrics=None,
        )
        results = []
        for reading in alignment.readings(expected, found):
            metrics = compare_tensors(reading.reference, reading.actual, self._limits.outlier_error)
            status, reason = grade(metrics, self._limits)
            graded = replace(mismatch, status=status, reason=reason, metrics=metrics)
            results.append(replace(graded, shape=reading.actual.shape, layout_note=reading.note))
        return min(results, key=_badness, default=mismatch)

    def _without_partner(self, side: Literal["reference", "actual"], place: Place, reason: str) -> Unmatched:
        return Unmatched(side, place.step.name, place.kind, place.index, self._folder(side, place), reason)

    def _folder(self, side: str, place: Place) -> str:
        return place.step.execution.folder.relative_to(self._roots[side]).as_posix()


def _badness(result: TensorResult) -> tuple[int, float]:
    return STATUSES.index(result.status), result.error


def made_its_error(output: TensorResult, inputs: Sequence[TensorResult]) -> bool:
    """Tell whether the inputs agree too well to explain the output's difference."""
    before = worst(result.status for result in inputs)
    grew = all(output.error > _GROWTH * result.error for result in inputs)
    return before == "PASS" or (before == "WARNING" and grew)


def _first_divergence(
    steps: list[OperatorRun], results: dict[Place, TensorResult], matcher: Matcher
) -> Divergence | None:
    # A WARNING is named only if no operator is found to have made the first FAIL by itself.
    first: Divergence | None = None
    earlier: list[TensorResult] = []
    failed = False
    for step in steps:
        places = step.places("input") or matcher.producers(step)
        inputs = [results[place] for place in places if place in results]
        checked = bool(places) and len(inputs) == len(places)
        outputs = [results[place] for place in step.places("output") if place in results]
        # Where an input was not compared, any earlier difference may have reached it.
        evidence = inputs if checked else inputs + earlier
        earlier = [max(seen, key=_badness)] if (seen := earlier + inputs + outputs) else []
        if not outputs or (output := max(outputs, key=_badness)).status == "PASS":
            continue
        fused_from = step.op.original_names if step.op else ()
        found = Divergence(
            output.order,
            output.operator,
            output.op_type,
            fused_from,
            output.index,
            output.status,
            output.reason,
            checked,
        )
        if output.status == "FAIL" and not failed:
            failed = True
            if made_its_error(output, evidence):
                return found
        if worst(result.status for result in evidence) == "PASS":
            first = first or found
    return first
