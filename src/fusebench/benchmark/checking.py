"""Checks a variant's output against its reference's."""

import logging
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fusebench.accuracy.gate import Gate, judge
from fusebench.accuracy.limits import lowest_precision, usual_limit
from fusebench.accuracy.modules import first_wrong_module
from fusebench.accuracy.outputs import SavedCall, is_ignored, is_trained, largest, read_outputs
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.calls import outputs_folder
from fusebench.benchmark.evaluating import with_evaluation
from fusebench.benchmark.faults import faults_of
from fusebench.benchmark.inspection import Inspection, not_finite
from fusebench.benchmark.quality import with_functions, with_scores
from fusebench.benchmark.replays import is_lowered, replay
from fusebench.config.gate import Accuracy
from fusebench.errors import FusebenchError
from fusebench.files import safe_name
from fusebench.measure.side import Side
from fusebench.result import ACCURACY_SKIPPED, AccuracyDetail, AccuracyStatus, Evaluation, RequestSummary
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)

_MOST_KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class Checked:
    """The answer of the check. It is stored for `--resume`, so every field must go through JSON and back."""

    status: AccuracyStatus
    detail: AccuracyDetail
    warnings: list[str] = field(default_factory=list)
    evaluation: Evaluation | None = None
    requests: dict[str, RequestSummary] = field(default_factory=dict)
    """Of a server, once it has been timed."""


@faults_of("check accuracy")
def check_accuracy(bench: Bench, reference: Inspection, actual: Inspection) -> Checked:
    """Checks the variant, and deletes its outputs. Those of a wrong call are kept, if they are small."""
    try:
        gate, evaluation, settings = _check(bench, reference, actual), None, settings_of(bench, actual)
        if settings.evaluate and gate.status != "failed" and actual.side.variant.accuracy != "skip":
            gate, evaluation = with_evaluation(bench, reference, actual, settings.evaluate, gate)
        detail = gate.detail
        if gate.at:
            _keep(bench, dict(zip((reference.side.name, actual.side.name), gate.at, strict=True)))
        traceable = detail.call == "call 1" and detail.output and not is_trained(detail.output)
        traceable = traceable and (actual.side.ranks or 1) == 1 and not actual.side.definition.forced_tokens
        if traceable and reference.has_module and settings.find_module:
            # The output's own drift says nothing of how far rounding moves an inner module's.
            usual = usual_limit(detail.precision or "float32", settings, actual.side.device != "cpu")
            module = _trace(bench, reference.side, actual.side, max(detail.tolerance or 0, usual))
            detail = detail.model_copy(update={"first_wrong_module": module})
        return Checked(gate.status, detail, [*gate.warnings, *actual.calls.warnings], evaluation)
    finally:
        if actual.side.name != reference.side.name:
            for folder in (outputs_folder(bench, actual.side), _modules_folder(bench, actual.side)):
                shutil.rmtree(folder, ignore_errors=True)


def settings_of(bench: Bench, actual: Inspection) -> Accuracy:
    return bench.config.accuracy.of_variant(actual.side.variant.accuracy)


def wants_timing(bench: Bench) -> bool:
    """Tells whether the run asks for more than accuracy. A search always does."""
    return not (bench.config.accuracy.only and bench.config.flow == "benchmark")


def _check(bench: Bench, reference: Inspection, actual: Inspection) -> Gate:
    settings, skip = settings_of(bench, actual), actual.side.variant.accuracy == "skip"
    precision = lowest_precision(reference.precisions | actual.precisions)
    kind, rerun = actual.side.definition, partial(replay, bench, reference, actual)
    if skip:
        gate = Gate("not_checked", AccuracyDetail(reason=ACCURACY_SKIPPED))
    elif not (reference.has_output and actual.has_output):
        gate = Gate("not_checked", AccuracyDetail(reason="The workload gives no output to compare."))
    elif kind.batch_changes_data and actual.items != reference.items:
        gate = _not_checked("with another batch, the factory trains on other data.")
    elif actual.calls.unfinished and not reference.calls.unfinished:
        reason = (
            f"The output of {actual.calls.unfinished} was still being written after the step had returned."
        )
        return Gate("failed", AccuracyDetail(reason=reason, call=actual.calls.unfinished))
    elif own := kind.part("judge"):
        gate = own.check(reference.calls.saved, actual.calls.saved, actual.side, settings)
    elif not settings.by_closeness(kind):
        gate = _by_quality_alone(reference, precision, settings)
    else:
        # The text that a side writes by itself may fork at a near-tie.
        calls = [call for call in actual.calls.saved if not (call.final and kind.forced_tokens)]
        on_accelerator, lowered = actual.side.device != "cpu", is_lowered(reference, actual)
        gate = judge(reference.calls.saved, calls, precision, settings, rerun, on_accelerator, lowered)
    # Nobody changes an output into NaN on purpose, and the variant may have made more calls.
    if fault := not_finite(actual.calls.saved, settings.ignore or ()):
        return gate if gate.status == "failed" else Gate("failed", AccuracyDetail(reason=f"Its {fault}."))
    if skip or not reference.has_output:
        return gate
    gate = with_scores(reference, actual, settings, precision, gate, rerun)
    if settings.quality and gate.status != "failed":
        gate = with_functions(bench, reference, actual, settings.quality, gate)
    return gate if gate.status == "failed" else _with_doubts(reference, actual, settings, gate)


def _with_doubts(reference: Inspection, actual: Inspection, settings: Accuracy, gate: Gate) -> Gate:
    """Takes a pass back if the variant reuses its output's memory, or was not given all inputs."""

    def in_the_variant_alone(names: list[str], in_the_reference: list[str]) -> str | None:
        own = [name for name in names if name not in in_the_reference]
        return next((name for name in own if not is_ignored(name, settings.ignore or ())), None)

    ours, theirs = reference.calls, actual.calls
    if name := in_the_variant_alone(theirs.overwritten, [*ours.overwritten, *ours.reused]):
        reason = f"A later call overwrites {name}, and the reference's does not. Return a copy."
        return gate.revised("failed", reason)
    if gate.status != "passed":
        return gate
    # With another input, overwriting would have shown.
    if ours.distinct < 2 and (name := in_the_variant_alone(theirs.reused, ours.reused)):
        doubt = (
            f"{name} is the same buffer in every call, unlike the reference's. Return a copy, or give the "
        )
        return _not_checked(doubt + "step further_inputs, to show that no call overwrites it.", gate)
    if theirs.required_inputs < ours.required_inputs and not actual.side.holds_out:
        return _not_checked("the variant's step lacks some of the reference's further_inputs.", gate)
    return gate


def _not_checked(why: str, gate: Gate | None = None) -> Gate:
    reason = f"Accuracy is not checked: {why}"
    detail = gate.detail.model_copy(update={"reason": reason}) if gate else AccuracyDetail(reason=reason)
    return Gate("not_checked", detail, warnings=[*(gate.warnings if gate else ()), reason])


def _by_quality_alone(reference: Inspection, precision: str, settings: Accuracy) -> Gate:
    fed = reference.side.definition.forced_tokens
    if not (settings.evaluate or any(largest(read_outputs(call.folder)) for call in reference.calls.saved)):
        return Gate("not_checked", AccuracyDetail(reason="The reference's output is empty or constant."))
    reason = "Both sides were fed the baseline's tokens." if fed else "Only its quality is checked."
    return Gate("passed", AccuracyDetail(reason=reason, precision=precision))


def _keep(bench: Bench, calls: dict[str, SavedCall]) -> None:
    sizes = [sum(file.stat().st_size for file in call.folder.rglob("*")) for call in calls.values()]
    if max(sizes) <= _MOST_KEPT_BYTES and not bench.config.workload.definition.private_calls:
        for side, call in calls.items():
            kept = bench.run_dir / "outputs" / safe_name(side) / call.folder.name
            shutil.copytree(call.folder, kept, dirs_exist_ok=True)


def _trace(bench: Bench, reference: Side, side: Side, tolerance: float) -> dict[str, Any] | None:
    logger.info("%s: looking for the first module whose output differs", side.name)
    try:
        return first_wrong_module(_record(bench, reference), _record(bench, side), tolerance)
    except FusebenchError as error:
        logger.warning("%s: the modules' outputs could not be compared: %s", side.name, error)
        return None


def _modules_folder(bench: Bench, side: Side) -> Path:
    return bench.work / "modules" / safe_name(side.name)


def _record(bench: Bench, side: Side) -> Path:
    folder = _modules_folder(bench, side)
    if not folder.exists():
        with bench.pool.fresh(side) as worker:
            worker.ask(Session.save_module_outputs, side.name, str(folder))
    return folder
