"""Measuring a variant against its reference, round after round, each in other processes."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusebench.config.measure import Measure
from fusebench.measure.conditions import cores_for, threads_of, with_conditions
from fusebench.measure.pool import Layout, Pool
from fusebench.measure.side import Side
from fusebench.measure.turns import Allowance, Round, SequentialTest, take_rounds, take_turns
from fusebench.measure.worker import SideFault, Worker
from fusebench.worker.readings import LATENCY, PEAK_MEMORY, RATE
from fusebench.worker.session import Session

Live = Sequence[tuple[Worker, Side]]
"""Loaded sides, each with the worker that holds it."""
_Values = dict[str, list[float]]

# A shorter step is repeated within a turn, or waking the worker would be most of what is timed.
_LEAST_TURN_S = 0.005
_MOST_LOOPS = 10_000
_CHEAP_STEP_S = 0.5


def loops_for(step_s: float) -> int:
    """Return how many steps one turn has."""
    return min(_MOST_LOOPS, math.ceil(_LEAST_TURN_S / step_s))


def measure_pair(
    baseline: Side,
    variant: Side,
    settings: Measure,
    pool: Pool,
    *,
    layout: Layout | None = None,
    deciding: str = LATENCY,
    whole_jobs: bool = True,
    step_s: float | None = None,
    after_round: Callable[[Live], None] = lambda live: None,
    on_round: Callable[[SequentialTest], None] = lambda test: None,
) -> SequentialTest:
    """Returns a finished test, or raises SideFault.

    `after_round` gets the workers once their turns are over: both sides, or with `in_turn` one at a time.
    `on_round` may end the measurement, with `SequentialTest.stop`.
    Without `whole_jobs`, a round may cover only a sampler's first steps, which is enough for a rough figure.
    With `step_s`, the known time of a step, sides that have run before make no untimed steps to find it.
    """
    baseline, variant = with_conditions(baseline, settings), with_conditions(variant, settings)
    pair = _Pair(baseline, variant, settings, pool, after_round, deciding, whole_jobs, step_s)
    one_round = {"shared": pair.in_one_process, "separate": pair.in_two_processes, "in_turn": pair.in_turn}[
        layout or pool.plan(baseline, variant, settings)
    ]

    def planned_round(_: str, allowance: Allowance, swapped: bool) -> Round:
        pair.plan = baseline.launcher.plan_round(baseline, variant)
        return one_round(allowance, swapped)

    test = SequentialTest(settings, deciding)
    for _ in take_rounds({variant.name: test}, planned_round, pair.rng):
        on_round(test)
    return test


@dataclass(eq=False)
class _Pair:
    baseline: Side
    variant: Side
    settings: Measure
    pool: Pool
    after_round: Callable[[Live], None]
    deciding: str
    whole_jobs: bool
    step_s: float | None
    rng: random.Random = field(default_factory=random.Random)
    plan: Sequence[object] = ()
    """Of the present round."""
    _threads: int = 1

    def _settle(self, live: Live) -> int:
        """Make each side's first call, pin all to the same cores, and return the steps of one turn."""
        is_warm = all(side.name in worker.first_call_s and not side.compiles for worker, side in live)
        known_s = self.step_s if is_warm else None
        steps_s = [known_s or worker.step(side.name) for worker, side in live if side.launcher.has_first_call]
        for worker, side in live:
            chosen = worker.ask(Session.threads, side.name, threads_of(side, self.settings))
            own = (threads_of(paired, self.settings) for paired in (self.baseline, self.variant))
            self._threads = max(self._threads, chosen, *own)
        for worker, side in live:
            worker.ask(Session.settle, side.name, cores_for(side, self.settings, self._threads))
            side.launcher.begin_round(worker, side, self.plan)
        self_timed = any(worker.loaded[side.name]["self_timed"] for worker, side in live)
        # A cache that skips some steps of a job can be timed only over all of them.
        if any(
            traits["precision"] == "lossy" for side in (self.baseline, self.variant) for traits in side.traits
        ):
            job = max(worker.loaded[side.name]["steps_per_sample"] for worker, side in live)
            if job > 1 and not self_timed:
                return job
        if self_timed or min(steps_s, default=math.inf) > _CHEAP_STEP_S:
            return 1
        # A first call says little about a short step. Both sides get as many, to stay at the same step.
        return loops_for(
            known_s or max(min(worker.step(side.name) for _ in range(2)) for worker, side in live)
        )

    def _turns_per_job(self, live: Live, loops: int) -> int:
        steps = max(worker.loaded[side.name]["steps_per_sample"] for worker, side in live)
        job = math.ceil(steps / loops) if self.whole_jobs else 1
        return max(job, self.baseline.launcher.turns_for(self.baseline, self.deciding))

    def _turns(self, baseline: Worker, variant: Worker, loops: int, allowance: Allowance) -> Round:
        job = self._turns_per_job([(baseline, self.baseline), (variant, self.variant)], loops)
        taken = take_turns(
            lambda: baseline.step(self.baseline.name, loops),
            lambda: variant.step(self.variant.name, loops),
            replace(allowance, turns_per_job=job),
            self.rng,
        )
        alone = baseline is not variant
        metrics = self._paired(
            _metrics(baseline, self.baseline, taken.baseline_s, alone),
            _metrics(variant, self.variant, taken.variant_s, alone),
        )
        self.after_round([(baseline, self.baseline), (variant, self.variant)])
        return replace(taken, metrics=metrics)

    def _paired(self, baseline: _Values, variant: _Values) -> dict[str, tuple[list[float], list[float]]]:
        for side, values in ((self.baseline, baseline), (self.variant, variant)):
            if self.deciding not in (LATENCY, *values):
                reason = f"it does not give {self.deciding}, which decides, in every step"
                raise SideFault(side.name, reason + side.launcher.missing_metric_advice)
        return {
            name: (baseline[name][: len(variant[name])], variant[name][: len(baseline[name])])
            for name in baseline
            if name in variant
        }

    def in_one_process(self, allowance: Allowance, swapped: bool) -> Round:
        with self.pool.together(self.baseline, self.variant, self) as worker:
            loops = self._settle([(worker, self.baseline), (worker, self.variant)])
            return self._turns(worker, worker, loops, allowance)

    def in_two_processes(self, allowance: Allowance, swapped: bool) -> Round:
        with self.pool.apart(self.baseline, self.variant, self, swapped) as (baseline, variant):
            live = [(baseline, self.baseline), (variant, self.variant)]
            loops = self._settle(live[::-1] if swapped else live)
            if self.baseline.device == "cpu":
                baseline.freeze()
                variant.freeze()
            return self._turns(baseline, variant, loops, allowance)

    def in_turn(self, allowance: Allowance, swapped: bool) -> Round:
        swapped = swapped or self.pool.holds(self.variant)
        first, second = [self.baseline, self.variant][:: -1 if swapped else 1]
        earlier = self._block(first, allowance, allowance.limit_s / 2, None)
        later = self._block(second, allowance, allowance.limit_s - earlier.spent_s, len(earlier.steps_s))
        at_s = [start_s + other for start_s, other in zip(earlier.at_s, later.at_s, strict=False)]
        baseline, variant = (later, earlier) if swapped else (earlier, later)
        return Round(
            baseline.steps_s[: len(at_s)],
            variant.steps_s[: len(at_s)],
            at_s,
            earlier.spent_s + later.spent_s,
            self._paired(baseline.metrics, variant.metrics),
            earlier.turns_per_job,
        )

    def _block(self, side: Side, allowance: Allowance, limit_s: float, count: int | None) -> "_Block":
        """Time `count` steps of one side, or half a round of them."""
        with self.pool.alone(side) as worker:
            loops = self._settle([(worker, side)])
            start = time.monotonic()
            for _ in range(allowance.warmup_steps):
                worker.step(side.name, loops)
                if time.monotonic() - start > limit_s / 3:
                    break
            steps_s: list[float] = []
            at_s: list[float] = []
            job = self._turns_per_job([(worker, side)], loops)
            while True:
                at_s.append(time.monotonic() - start)
                steps_s.append(worker.step(side.name, loops))
                spent_s = time.monotonic() - start
                if len(steps_s) % job:
                    continue
                next_end_s = 2 * spent_s - at_s[-job]
                enough = len(steps_s) >= allowance.min_turns and next_end_s > allowance.target_s / 2
                if (enough if count is None else len(steps_s) >= count) or next_end_s > limit_s:
                    metrics = _metrics(worker, side, steps_s, alone=True)
                    self.after_round([(worker, side)])
                    return _Block(steps_s, at_s, spent_s, metrics, job)


class _Block(NamedTuple):
    steps_s: list[float]
    at_s: list[float]
    spent_s: float
    metrics: _Values
    turns_per_job: int


def _metrics(worker: Worker, side: Side, steps_s: list[float], alone: bool) -> _Values:
    """Return the further metrics of the last turns. With `alone`, no other side is in the process."""
    info = worker.loaded[side.name]
    values = side.launcher.metrics(worker, side, len(steps_s))
    values |= {item + RATE: [count / step_s for step_s in steps_s] for item, count in info["items"].items()}
    if alone and (peak_bytes := side.launcher.memory(worker, side)["peak_bytes"]):
        values[PEAK_MEMORY] = [peak_bytes]
    return values
