"""Engine xla: times each group with XLA off and on, with the turns and the stopping rule of a benchmark.

TensorFlow takes seconds to import, so one fresh process gives every group one round.
"""

import logging
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from fusebench.autofuse.operators import DISABLED, ENABLED, SIDES, Finding
from fusebench.autofuse.results import judged, store_samples, with_check
from fusebench.autofuse.setting import Setting
from fusebench.autofuse.xla_capture import Group, Workers, failure, replay_side
from fusebench.measure.conditions import cores_for, threads_of
from fusebench.measure.pair import loops_for
from fusebench.measure.turns import Round, Tally, take_turns
from fusebench.measure.worker import SideFault, Worker

logger = logging.getLogger(__name__)


def time_groups(setting: Setting, groups: Sequence[Group]) -> list[Finding]:
    settings, rng = setting.config.measure, random.Random()
    tallies = {group.operator.name: Tally(settings) for group in groups}
    findings, left, number = [], list(groups), 0
    while left:
        number += 1
        progress = {"progress": 0.3 + 0.65 * (number - 1) / settings.max_processes}
        logger.info("Process %d: timing %d groups", number, len(left), extra=progress)
        with ExitStack() as stack:
            workers = Workers(setting, stack, "replay.log")
            for group in rng.sample(left, len(left)):
                tally = tallies[group.operator.name]
                try:
                    with workers.one() as worker:
                        tally.add(_one_round(setting, worker, group.operator.name, tally, rng))
                except SideFault as fault:
                    findings.append(failure(group.operator, fault))
                    left.remove(group)
                if tally.done:
                    findings.append(_finding(group, tally))
                    left.remove(group)
        store_samples(setting.run_dir, {name: _samples_us(tally) for name, tally in tallies.items()})
    return findings


def _one_round(setting: Setting, worker: Worker, name: str, tally: Tally, rng: random.Random) -> Round:
    off, on = (replay_side(setting, name, side) for side in SIDES)
    for side in rng.sample([off, on], 2):
        worker.load(side)
        worker.step(side.name)
    cores = (
        cores_for(off, tally.settings, threads_of(off, tally.settings))
        if setting.device.kind == "cpu"
        else None
    )
    worker.ask(off.name, "settle", cores=cores)
    loops = loops_for(max(worker.step(side.name) for side in (off, on)))
    return take_turns(
        lambda: worker.step(off.name, loops), lambda: worker.step(on.name, loops), tally.allowance(), rng
    )


def _finding(group: Group, tally: Tally) -> Finding:
    assert tally.gain is not None
    remedy = tally.what_would_settle() if tally.verdict == "inconclusive" else ""
    finding = judged(group.operator, tally.gain, tally.settings.min_effect_pct, remedy)
    assert finding.enabled is not None
    enabled = replace(finding.enabled, kernels=group.compiled.kernels)
    return with_check(replace(finding, enabled=enabled), group.check)


def _samples_us(tally: Tally) -> dict[str, list[list[float]]]:
    return {
        DISABLED: [[1e6 * step for step in one.baseline_s] for one in tally.rounds],
        ENABLED: [[1e6 * step for step in one.variant_s] for one in tally.rounds],
    }
