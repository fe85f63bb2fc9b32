"""Engine xla: times each group with XLA off and on, with the turns and the stopping rule of a benchmark.

TensorFlow takes seconds to import, so one fresh process gives every group one round.
"""

import logging
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from fusebench.autofuse.context import RunContext
from fusebench.autofuse.operators import DISABLED, ENABLED, SIDES, Finding
from fusebench.autofuse.results import judge_gain, store_samples, with_check
from fusebench.autofuse.xla_capture import Group, WorkerPool, failure, replay_side
from fusebench.measure.conditions import cores_for, threads_of
from fusebench.measure.pair import loops_for
from fusebench.measure.turns import Allowance, Round, SequentialTest, take_rounds, take_turns
from fusebench.measure.worker import SideFault, Worker
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)


def time_groups(context: RunContext, groups: Sequence[Group]) -> list[Finding]:
    settings, rng = context.config.measure, random.Random()
    tallies = {group.operator.name: SequentialTest(settings) for group in groups}
    operators = {group.operator.name: group.operator for group in groups}
    failed: dict[str, Finding] = {}

    def one_round(name: str, allowance: Allowance, swapped: bool) -> Round | None:
        try:
            with workers.lease() as worker:
                return _one_round(context, worker, name, allowance, swapped, rng)
        except SideFault as fault:
            failed[name] = failure(operators[name], fault)
            return None

    with ExitStack() as stack:
        workers = WorkerPool(context, stack, "replay.log")
        for number, _ in enumerate(take_rounds(tallies, one_round, rng), 1):
            stack.close()
            workers = WorkerPool(context, stack, "replay.log")
            store_samples(context.run_dir, {name: _samples_us(tally) for name, tally in tallies.items()})
            left = sum(not (tally.done or name in failed) for name, tally in tallies.items())
            progress = {"progress": 0.3 + 0.65 * number / settings.max_processes}
            logger.info("Process %d: %d groups are still open", number, left, extra=progress)
    return [
        failed.get(group.operator.name) or _finding(group, tallies[group.operator.name]) for group in groups
    ]


def _one_round(
    context: RunContext, worker: Worker, name: str, allowance: Allowance, swapped: bool, rng: random.Random
) -> Round:
    off, on = (replay_side(context, name, side) for side in SIDES)
    for side in (on, off) if swapped else (off, on):
        worker.load(side)
        worker.step(side.name)
    measure, on_cpu = context.config.measure, context.device.kind == "cpu"
    cores = cores_for(off, measure, threads_of(off, measure)) if on_cpu else None
    worker.ask(Session.settle, off.name, cores)
    loops = loops_for(max(worker.step(side.name) for side in (off, on)))
    return take_turns(
        lambda: worker.step(off.name, loops), lambda: worker.step(on.name, loops), allowance, rng
    )


def _finding(group: Group, tally: SequentialTest) -> Finding:
    assert tally.gain is not None
    remedy = tally.what_would_settle() if tally.verdict == "inconclusive" else ""
    finding = judge_gain(group.operator, tally.gain, tally.settings.min_effect_pct, remedy)
    assert finding.enabled is not None
    enabled = replace(finding.enabled, kernels=group.compiled.kernels)
    return with_check(replace(finding, enabled=enabled), group.check)


def _samples_us(tally: SequentialTest) -> dict[str, list[list[float]]]:
    return {
        DISABLED: [[1e6 * step for step in round_.baseline_s] for round_ in tally.rounds],
        ENABLED: [[1e6 * step for step in round_.variant_s] for round_ in tally.rounds],
    }
