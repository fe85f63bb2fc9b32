"""Makes the reference's calls again, to see how far they move when nothing is wrong. Each is made once."""

import hashlib
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from fusebench.accuracy.limits import BITS, LOW_PRECISIONS, Rerun, lowest_precision
from fusebench.accuracy.outputs import SavedCall
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.calls import replay_calls
from fusebench.benchmark.inspection import Inspection
from fusebench.files import read_json, safe_name, to_json, write_json
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.worker.protocol import Rounding

logger = logging.getLogger(__name__)


def cache_path(bench: Bench, side: Side, *conditions: object) -> Path:
    """Names the place of what is computed once for a reference. One name can stand for several sides."""
    digest = hashlib.sha256(to_json([side.spec, *conditions]).encode()).hexdigest()[:16]
    return bench.work / "replays" / safe_name(side.name) / digest


def is_lowered(reference: Inspection, actual: Inspection) -> bool:
    """Tells whether the variant computes in a lower precision than its reference."""
    return lowest_precision(reference.precisions | actual.precisions) != lowest_precision(
        reference.precisions
    )


def replay(bench: Bench, reference: Inspection, actual: Inspection, rerun: Rerun) -> list[SavedCall]:
    """Returns the reference's calls made again. With `bits` they are rounded as `actual` would be."""
    side, bits, rounded_calls = reference.side, rerun.bits, rerun.rounded_calls
    low = bits in [BITS[precision] for precision in LOW_PRECISIONS]
    # A lower precision will need the whole job's drift too. Generated text is not compared.
    final = rerun.final or (low and rerun == Rerun(bits) and not side.definition.forced_tokens)
    calls = [call for call in reference.calls.saved if final or not call.final]
    if bits and not reference.can_profile:
        # Only torch's operators can be rounded.
        return calls
    rounding: Rounding | None = None
    if bits:
        rounding = {
            "bits": bits,
            "grid": rerun.grid,
            "low_weights": low and _has_low_weights(reference, actual),
        }
    # The first call of a constant step stands for its others.
    same_again = {call for call in calls[1:] if call.plain and bits and reference.calls.constant}
    made = [call for call in calls if call not in same_again]
    folder = cache_path(bench, side, rounding, rounded_calls, [call.label for call in made])
    if not (folder / "passes.json").exists():
        _replay(bench, side, made, folder, rounding, rounded_calls)
    if not (passes := read_json(folder / "passes.json")):
        return calls
    sources = [calls[0] if call in same_again else call for call in calls]
    return [
        replace(call, folder=folder / source.folder.name, passes=passes[source.label])
        for call, source in zip(calls, sources, strict=True)
    ]


def _has_low_weights(reference: Inspection, actual: Inspection) -> bool:
    """Tells whether to round more than autocast does. That is assumed unless autocast is known to be all."""
    precision, side = lowest_precision(actual.precisions), actual.side
    entries = zip((*side.optimizations, *side.within), side.traits, strict=True)
    lowering = {entry["name"] for entry, traits in entries if traits.get("precision") == "lower"}
    by_hand = actual.has_module and actual.products is not None and precision in actual.products["dtypes"]
    only_autocast = lowering == {"autocast"} or (by_hand and not lowering)
    return is_lowered(reference, actual) and (precision in actual.calls.weight_dtypes or not only_autocast)


def _replay(
    bench: Bench,
    side: Side,
    calls: list[SavedCall],
    folder: Path,
    rounding: Rounding | None,
    rounded_calls: int | None,
) -> None:
    how = "how far rounding alone moves" if rounding else "how well a second process repeats"
    logger.info("Measuring %s the output of %s", how, side.name)
    shutil.rmtree(folder, ignore_errors=True)
    # How well a second process repeats can only be seen in one.
    with bench.pool.loaded(side) if rounding else bench.pool.fresh(side) as worker:
        try:
            made = replay_calls(worker, side, calls, folder, rounding, rounded_calls)
        except SideFault as fault:
            # A process that was ended, as when a trial's time is up, says nothing of the next attempt.
            if not (rounding and worker.alive):
                raise
            logger.warning("%s cannot be rounded, so its drift is unknown: %s", side.name, fault.reason)
            made = []
    write_json(folder / "passes.json", {call.label: call.passes for call in made})
