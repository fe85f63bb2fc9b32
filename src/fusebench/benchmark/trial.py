"""A trial: one side checked and timed against a reference. A search calls it in a loop of its own."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fusebench import runs
from fusebench.benchmark import (
    checking,
    conclusion,
    explanation,
    inspection,
    profiling,
    resuming,
    timing,
)
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import Checked
from fusebench.benchmark.explanation import Explained
from fusebench.benchmark.faults import faulted
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.profiling import Recording
from fusebench.benchmark.resuming import Progress, keep
from fusebench.benchmark.sides import on_common_rows
from fusebench.benchmark.timing import Timed
from fusebench.config.variant import Variant
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.result import Comparison

logger = logging.getLogger(__name__)


# Each stage stores its value before it returns, since a flow can be paused between two of them.
def check_accuracy(bench: Bench, reference: Inspection, actual: Inspection) -> Checked:
    checked = checking.check_accuracy(bench, reference, actual)
    keep(bench, reference, actual.side, Progress(actual, checked))
    return checked


def measure(bench: Bench, reference: Inspection, actual: Inspection, checked: Checked) -> Timed:
    timed = timing.measure(bench, reference, actual, checked)
    keep(bench, reference, actual.side, Progress(actual, checked, timed))
    return timed


def explain(
    bench: Bench,
    reference: Inspection,
    actual: Inspection,
    checked: Checked,
    timed: Timed,
    *recordings: Recording,
) -> Explained:
    explained = explanation.explain(bench, reference, actual, timed, recordings)
    keep(bench, reference, actual.side, Progress(actual, checked, timed, explained))
    return explained


@dataclass(frozen=True)
class Stages:
    """The plain functions, or for a flow the tasks that wrap them."""

    recall: Callable[[Bench, Inspection, Side], Progress] = resuming.recall
    inspect: Callable[[Bench, Side, Inspection], Inspection] = inspection.inspect
    check_accuracy: Callable[[Bench, Inspection, Inspection], Checked] = check_accuracy
    measure: Callable[[Bench, Inspection, Inspection, Checked], Timed] = measure
    parse_recordings: Callable[..., list[Recording]] = profiling.parse_recordings
    explain: Callable[..., Explained] = explain
    conclude: Callable[[Inspection, Inspection, Checked, Timed, Explained, float], Comparison] = (
        conclusion.conclude
    )


PLAIN = Stages()


def trial(
    bench: Bench, reference: Inspection, side: Side, stages: Stages = PLAIN, *, time_wrong: bool = True
) -> Comparison:
    """Check and time one side. A stage that fails gives `failed` or `not_applied`, and raises nothing.

    A wrong variant gets one short round, or none without `time_wrong`, as a search would have it.
    """
    if not (alike := on_common_rows(reference.side, side)):
        return _trial(bench, reference, side, stages, time_wrong)
    # A reference of its own, so that the other variants keep all their inputs.
    try:
        return _trial(bench, stages.inspect(bench, alike[0], reference), alike[1], stages, time_wrong)
    except SideFault as fault:
        return faulted(side.name, fault, bench.run_dir)
    finally:
        bench.pool.release(alike[0].name)


def _trial(bench: Bench, reference: Inspection, side: Side, stages: Stages, time_wrong: bool) -> Comparison:
    done = stages.recall(bench, reference, side) if bench.config.resume else Progress()
    try:
        actual = done.seen or stages.inspect(bench, side, reference)
        checked = done.checked or stages.check_accuracy(bench, reference, actual)
        if (checked.status == "failed" and not time_wrong) or not checking.wants_timing(bench):
            return conclusion.untimed(actual, checked)
        timed = done.timed or stages.measure(bench, reference, actual, checked)
    except SideFault as fault:
        _discard_recordings(bench, side)
        return faulted(side.name, fault, bench.run_dir)
    finally:
        bench.pool.release(side.name)
    try:
        recordings = [] if done.explained else timed.takes
        if any(recording.raw for recording in recordings):
            recordings = stages.parse_recordings(bench, side, *recordings)
        explained = done.explained or stages.explain(bench, reference, actual, checked, timed, *recordings)
    except SideFault as fault:
        # The raw profiles stay, as the warning says.
        explained = Explained(warnings=[profiling.lost(fault)])
    else:
        _discard_recordings(bench, side)
    comparison = stages.conclude(
        reference, actual, checked, timed, explained, bench.config.measure.min_effect_pct
    )
    if export := side.definition.part("export"):
        export.write(bench.config, comparison, timed.rounds_s, reference.steps_per_sample, bench.run_dir)
    return comparison


def _discard_recordings(bench: Bench, side: Side) -> None:
    folder = bench.run_dir / profiling.recordings_folder(side.name)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()


def record(bench: Bench, comparison: Comparison) -> None:
    """Put a variant's comparison into result.json, in the config's order."""
    logger.info("%s: %s. %s", comparison.variant, comparison.verdict, comparison.reason)
    known = {listed.variant: listed for listed in (*runs.load_result(bench.run_dir).comparisons, comparison)}
    ordered = [known[variant.name] for variant in bench.config.variants if variant.name in known]
    runs.update_result(bench.run_dir, comparisons=ordered)


@contextmanager
def deciding(bench: Bench, stopped: Iterable[Variant | Side]) -> Iterator[None]:
    """Record a side's fault within the block as the verdict of all in `stopped`."""
    try:
        yield
    except SideFault as fault:
        for variant in stopped:
            record(bench, faulted(variant.name, fault, bench.run_dir))
