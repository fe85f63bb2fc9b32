"""Replays fused operators with fusion off and on, pass after pass, and judges their kernel times."""

import itertools
import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from fusebench.autofuse.context import RunContext
from fusebench.autofuse.ge_library import Library
from fusebench.autofuse.ge_plan import FUSED_TYPES, Inventory, ReplayCall, plan_replay
from fusebench.autofuse.ge_process import Kernels, ReplayResult, replay_once
from fusebench.autofuse.operators import DISABLED, ENABLED, SIDES, Finding, Operator, Timing, side_order
from fusebench.autofuse.results import judge_passes, store_findings, store_samples
from fusebench.errors import FusebenchError
from fusebench.profiles.readers.mstx import PMU_TIMES, RangeKernel

logger = logging.getLogger(__name__)

Passes = list[list[Kernels]]
"""One side of one operator: the calls of each fresh process."""

_WORDS = {DISABLED: "with fusion off", ENABLED: "with fusion on"}


def replay(context: RunContext, library: Library, found: Inventory) -> list[Finding]:
    """Replay all operators. Each pass is stored, so that a run that ends early keeps hours of work."""
    context.add_facts({"execute_graph": library.revision})
    calls, skipped = plan_replay(found, context.run_dir / "replay" / "inputs")
    passes = context.config.replay.passes
    measured: dict[str, dict[str, Passes]] = {
        call.operator.name: {side: [] for side in SIDES} for call in calls
    }
    dropped: dict[str, Finding] = {}
    for number in range(passes):
        for side in side_order(number):
            left = [call for call in calls if call.operator.name not in dropped]
            if left:
                message = "Pass %d of %d: replaying %d operators %s"
                progress = {"progress": 0.2 + 0.6 * number / passes}
                logger.info(message, number + 1, passes, len(left), _WORDS[side], extra=progress)
            try:
                replayed = _replay_side(context, library, left, side, number)
            except FusebenchError as error:
                kept = f"A pass failed; those before it are in {context.run_dir}. " if number else ""
                raise FusebenchError(f"{kept}{error}") from None
            for call in left:
                if finding := _accept(call.operator, side, replayed, measured[call.operator.name]):
                    dropped[call.operator.name] = finding
        findings = store_findings(context.run_dir, [*skipped, *_findings(context, calls, measured, dropped)])
    return findings


def _replay_side(
    context: RunContext, library: Library, calls: Sequence[ReplayCall], side: str, number: int
) -> ReplayResult:
    """Replay all calls in one process, and again those that another's failure may have spoiled."""
    merged, batches = ReplayResult(), [calls]
    labels = (f"pass-{number + 1}" + (f"-{attempt}" if attempt > 1 else "") for attempt in itertools.count(1))
    while batches:
        if not (batch := batches.pop(0)):
            continue
        replayed = replay_once(context, library, batch, side, next(labels))
        if replayed.died_in:
            merged.failures.update(replayed.failures)
            logger.info("%s ended its process; replaying the others again", replayed.died_in)
            at = [call.operator.name for call in batch].index(replayed.died_in)
            batches += [batch[:at], batch[at + 1 :]]
            continue
        earlier_failure = False
        for call in batch:
            name = call.operator.name
            failed = name in replayed.failures or not all(replayed.calls[name])
            if failed and earlier_failure:
                # An error on the device can outlive the operator that caused it.
                batches.append([call])
            elif name in replayed.failures:
                merged.failures[name] = replayed.failures[name]
            else:
                merged.calls[name] = replayed.calls[name]
            earlier_failure = earlier_failure or failed
    return merged


def _accept(
    operator: Operator, side: str, replayed: ReplayResult, sides: dict[str, Passes]
) -> Finding | None:
    """Add one process's calls to `sides`, or return why the operator is given up."""
    finding = reject_replay(operator, side, replayed, sides[side])
    if finding is None:
        sides[side].append(replayed.calls[operator.name])
    elif side == ENABLED and sides[DISABLED]:
        # What was measured on the other side is still shown.
        return replace(finding, disabled=_timing(sides[DISABLED]))
    return finding


def reject_replay(operator: Operator, side: str, replayed: ReplayResult, earlier: Passes) -> Finding | None:
    """Return why the times of one process cannot be believed, or None if they can."""
    calls = replayed.calls.get(operator.name, [])
    counts = {len(call) for call in (*calls, *itertools.chain(*earlier))}
    fused = [any(map(_is_fused, call)) for call in calls]
    casts = any(kernel.op_type == "Cast" for call in calls for kernel in call)
    if operator.name in replayed.failures:
        return Finding(operator, "failed", f"{replayed.failures[operator.name]}, {_WORDS[side]}.")
    if not all(_duration_us(call) > 0 for call in calls):
        reason = f"No kernel ran {_WORDS[side]}, so its graph did not load or compile. See CANN's log."
        return Finding(operator, "failed", reason)
    if len(counts) > 1:
        reason = f"Some calls {_WORDS[side]} were cut short: they ran {min(counts)} of {max(counts)} kernels."
        return Finding(operator, "failed", reason)
    if side == ENABLED and not all(fused):
        ran = ", ".join(dict.fromkeys(kernel.op_type or kernel.name for kernel in calls[0]))
        reason = (
            f"With fusion on it still ran unfused, as {ran}. Give AUTOFUSE_FLAGS the value that the model "
            "ran with, such as --autofuse_enable_pass=reduce,concat."
        )
        return Finding(operator, "not_applied", reason)
    if side == DISABLED and any(fused):
        return Finding(
            operator, "not_applied", "With fusion off it still ran fused, so there is no baseline."
        )
    if casts and all(node.type != "Cast" for node in operator.nodes):
        reason = (
            f"It ran Cast kernels {_WORDS[side]}, although its subgraph has none. GE compiled it in another "
            "precision than the model's, so its time would not be the model's."
        )
        return Finding(operator, "failed", reason)
    return None


def _is_fused(kernel: RangeKernel) -> bool:
    """Tell whether a kernel is fused. An unfused one is named `<fused operator>_origin_subgraph/...`."""
    named = kernel.name.startswith("autofuse_") and "_origin_subgraph" not in kernel.name
    return kernel.op_type in FUSED_TYPES or named


def _findings(
    context: RunContext,
    calls: Sequence[ReplayCall],
    measured: dict[str, dict[str, Passes]],
    dropped: dict[str, Finding],
) -> list[Finding]:
    samples = {
        name: {
            side: [[_duration_us(call) for call in process] for process in passes]
            for side, passes in sides.items()
        }
        for name, sides in measured.items()
    }
    store_samples(context.run_dir, samples)
    findings = list(dropped.values())
    for operator in (call.operator for call in calls if call.operator.name not in dropped):
        sides = measured[operator.name]
        finding = judge_passes(operator, samples[operator.name], context.config.measure.min_effect_pct)
        assert finding.gain is not None
        off = replace(_timing(sides[DISABLED]), duration_us=1e6 * finding.gain.baseline_s)
        on = replace(_timing(sides[ENABLED]), duration_us=1e6 * finding.gain.variant_s)
        findings.append(replace(finding, disabled=off, enabled=on))
    return findings


def _duration_us(call: Kernels) -> float:
    """Sum a call's kernels. Those without counters, such as the AI CPU's, count too."""
    return math.fsum(kernel.duration_us for kernel in call)


def _timing(passes: Passes) -> Timing:
    calls = [call for process in passes for call in process]
    pipes: dict[str, float | None] = {}
    for pipe in PMU_TIMES:
        counted = [[us for kernel in call if (us := kernel.pmu_us[pipe]) is not None] for call in calls]
        sums = [math.fsum(values) for values in counted if values]
        pipes[pipe] = statistics.median(sums) if sums else None
    return Timing(statistics.median(map(_duration_us, calls)), len(calls[0]), pipes)
