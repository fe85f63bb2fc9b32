"""An output judged by figures: those of its kind of workload, and the user's own quality functions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fusebench.accuracy.gate import Gate, errors_of, paired
from fusebench.accuracy.limits import BITS, LOW_PRECISIONS, Replay, Rerun
from fusebench.accuracy.outputs import SavedCall, compare_outputs, read_outputs
from fusebench.accuracy.scores import Pairs, Score
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.config.gate import Accuracy, Quality
from fusebench.measure.ranks import ON_RANK, rank_folders
from fusebench.measure.worker import SideFault, Worker, start_worker
from fusebench.result import AccuracyDetail
from fusebench.worker.session import Session

_Pair = tuple[SavedCall, SavedCall]


def _by_rank(pair: _Pair) -> list[tuple[str, Path, Path]]:
    folders = list(zip(*(rank_folders(call.folder) for call in pair), strict=True))
    return [
        (pair[0].label + (f"{ON_RANK}{rank}" if folders[1:] else ""), ours, theirs)
        for rank, (ours, theirs) in enumerate(folders)
    ]


def _outputs(calls: Iterable[_Pair]) -> Pairs:
    return [
        (label, read_outputs(ours), read_outputs(theirs))
        for pair in calls
        for label, ours, theirs in _by_rank(pair)
    ]


def with_scores(
    reference: Inspection, actual: Inspection, settings: Accuracy, precision: str, gate: Gate, replay: Replay
) -> Gate:
    """Adds the figures of the workload's kind. A wrong variant gets them too, and keeps its first reason."""
    if not (scorer := actual.side.definition.part("scores")):
        return gate
    calls = [pair for pair in paired(reference.calls.saved, actual.calls.saved) if not pair[0].final]
    pairs = _outputs(calls)
    compared = [(label, compare_outputs(ours, theirs)) for label, ours, theirs in pairs]
    for label, parts in compared:
        for name, part in parts.items():
            if part.mismatch:
                reason = f"In {label}, {name} is wrong: {part.mismatch}."
                return Gate("failed", AccuracyDetail(reason=reason, precision=precision))

    def drift() -> Pairs:
        """Pair the reference with itself, rounded to the precision, if that may be why the sides differ."""
        differs = not all(part.same for _, parts in compared for part in parts.values())
        rounded = replay(Rerun(BITS[precision])) if precision in LOW_PRECISIONS and differs else []
        return _outputs(paired([expected for expected, _ in calls], rounded))

    scores: list[Score] = scorer.scores(pairs, settings, precision, drift)
    if not gate.detail.calls:
        limited = any(score.margin < math.inf or score.min is not None for score in scores)
        if not (settings.quality or settings.evaluate or limited):
            return Gate(
                "not_checked", AccuracyDetail(reason="The output is no picture, so it has no PSNR or SSIM.")
            )
        errors = errors_of([part for _, parts in compared for part in parts.values()])
        gate = replace(
            gate, detail=gate.detail.model_copy(update=errors.model_dump() | {"calls": len(calls)})
        )
    return _judged(gate, [(score, score.sentence(f"The {score.name} is"), None) for score in scores])


def with_functions(
    bench: Bench, reference: Inspection, actual: Inspection, wanted: list[Quality], gate: Gate
) -> Gate:
    """Adds each function's score of the worst call, or of the whole job if there is one."""
    pairs = list(paired(reference.calls.saved, actual.calls.saved))
    pairs = [pair for pair in pairs if pair[0].final] or pairs
    if reference.calls.constant and actual.calls.constant:
        pairs = [pair for pair in pairs if not pair[0].plain or pair[0].number == 1]
    side = replace(actual.side, ranks=None)
    # A search's one process serves no verdict, and saves each trial the start of another.
    with (
        bench.pool.loaded(reference.side)
        if bench.pool.screens(actual.side) and not actual.side.ranks
        else start_worker(side, bench.log_of(side.name), bench.config.limits)
    ) as worker:
        worst = [_worst(worker, side.name, quality, pairs) for quality in wanted]
    return _judged(gate, [(score, score.sentence(f"{score.name}() gives"), pair) for score, pair in worst])


def _worst(worker: Worker, side: str, quality: Quality, pairs: Sequence[_Pair]) -> tuple[Score, _Pair]:
    name, found = quality.function.rpartition(":")[2], []
    for pair in pairs:
        for label, ours, theirs in _by_rank(pair):
            try:
                value = worker.ask(
                    Session.quality, side, quality.function, quality.params, str(ours), str(theirs)
                )
            except SideFault as fault:
                raise SideFault(
                    side, f"the quality function {name}() failed: {fault.reason}", fault.log
                ) from None
            score = Score(name, math.nan if value is None else value, quality.min, quality.max, f"in {label}")
            found.append((score, pair))
    return min(found, key=lambda scored: scored[0].margin)


def _judged(gate: Gate, found: Sequence[tuple[Score, str, _Pair | None]]) -> Gate:
    reason = " ".join([gate.detail.reason, *(sentence for _, sentence, _ in found)])
    missed = [(sentence, pair) for score, sentence, pair in found if score.margin < 0]
    if missed and gate.status != "failed":
        reason, gate = missed[0][0], replace(gate, status="failed", at=missed[0][1])
    quality = [*gate.detail.quality, *(score.stored for score, _, _ in found)]
    return replace(gate, detail=gate.detail.model_copy(update={"reason": reason, "quality": quality}))
