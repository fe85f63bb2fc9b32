"""Measuring a variant against the baseline, round after round of fresh processes."""

import math
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fusebench.config.measure import Limits, Measure
from fusebench.files import safe_name
from fusebench.measure.conditions import cores_for, threads_of, with_conditions
from fusebench.measure.side import Side
from fusebench.measure.turns import Allowance, Round, Step, Tally, take_turns
from fusebench.measure.worker import Worker, start_worker

Layout = Literal["shared", "separate", "in_turn"]

# A shorter step is repeated within a turn, or waking the worker would be most of what is timed.
_LEAST_TURN_S = 0.005
_MOST_LOOPS = 10_000
_CHEAP_STEP_S = 0.5


def loops_for(step_s: float) -> int:
    """The steps of one turn."""
    return min(_MOST_LOOPS, math.ceil(_LEAST_TURN_S / step_s))


def choose_layout(baseline: Side, variant: Side, settings: Measure, both_fit: bool = True) -> Layout:
    if settings.layout != "auto":
        return settings.layout
    if variant.can_share_process_with(baseline):
        return "shared"
    return "separate" if both_fit else "in_turn"


def measure_pair(
    baseline: Side,
    variant: Side,
    settings: Measure,
    limits: Limits,
    logs: Path,
    *,
    layout: Layout | None = None,
    on_round: Callable[[Tally], None] = lambda tally: None,
) -> Tally:
    """Returns a finished tally, or raises SideFault. Each side's log is `logs/<name>.log`."""
    layout = layout or choose_layout(baseline, variant, settings)
    pair = _Pair(
        with_conditions(baseline, settings), with_conditions(variant, settings), settings, limits, logs
    )
    tally = Tally(settings)
    rng = random.Random()
    swapped = rng.random() < 0.5
    while not tally.done:
        # Which side starts first alternates, in case that matters.
        swapped = not swapped
        if layout == "in_turn":
            tally.add(pair.one_after_the_other(tally.allowance(), swapped))
        elif layout == "shared":
            tally.add(pair.in_one_process(tally.allowance(), rng))
        else:
            tally.add(pair.in_two_processes(tally.allowance(), rng, swapped))
        on_round(tally)
    return tally


@dataclass
class _Pair:
    baseline: Side
    variant: Side
    settings: Measure
    limits: Limits
    logs: Path
    _threads: int = 1

    def _start(self, stack: ExitStack, side: Side) -> Worker:
        return stack.enter_context(start_worker(side, self.logs / f"{safe_name(side.name)}.log", self.limits))

    def _settle(self, loaded: list[tuple[Worker, Side]], self_timed: bool) -> int:
        """Make each side's first call, pin all to the same cores, and return the steps of one turn."""
        # A command has no first call to get out of the way: each of its steps is one.
        steps_s = (
            [] if self.baseline.kind == "command" else [worker.step(side.name) for worker, side in loaded]
        )
        for worker, side in loaded:
            chosen = worker.ask(side.name, "threads", given=threads_of(side, self.settings))
            own = (threads_of(one, self.settings) for one in (self.baseline, self.variant))
            self._threads = max(self._threads, chosen, *own)
        for worker, side in loaded:
            worker.ask(side.name, "settle", cores=cores_for(side, self.settings, self._threads))
        if self_timed or min(steps_s, default=math.inf) > _CHEAP_STEP_S:
            return 1
        # A first call says little about a short step. Both sides get as many, to stay at the same step.
        longest_s = max(min(worker.step(side.name) for _ in range(2)) for worker, side in loaded)
        return loops_for(longest_s)

    def in_one_process(self, allowance: Allowance, rng: random.Random) -> Round:
        with ExitStack() as stack:
            worker = self._start(stack, self.variant)
            self_timed = worker.load(self.baseline)["self_timed"]
            worker.load(self.variant, reuse=self.baseline.name)
            loops = self._settle([(worker, self.baseline), (worker, self.variant)], self_timed)
            return take_turns(
                lambda: worker.step(self.baseline.name, loops),
                lambda: worker.step(self.variant.name, loops),
                allowance,
                rng,
            )

    def in_two_processes(self, allowance: Allowance, rng: random.Random, swapped: bool) -> Round:
        sides = [self.baseline, self.variant][:: -1 if swapped else 1]
        with ExitStack() as stack:
            loaded = [(self._start(stack, side), side) for side in sides]
            for worker, side in loaded:
                worker.start_loading(side)
            self_timed = [worker.finish_loading(side.name)["self_timed"] for worker, side in loaded]
            loops = self._settle(loaded, any(self_timed))
            steps = {side.name: _alone(worker, side, loops) for worker, side in loaded}
            return take_turns(steps[self.baseline.name], steps[self.variant.name], allowance, rng)

    def one_after_the_other(self, allowance: Allowance, swapped: bool) -> Round:
        first, second = [self.baseline, self.variant][:: -1 if swapped else 1]
        first_s, first_at_s, first_spent_s = self._block(first, allowance, allowance.limit_s / 2, None)
        second_s, second_at_s, spent_s = self._block(
            second, allowance, allowance.limit_s - first_spent_s, len(first_s)
        )
        at_s = [one + other for one, other in zip(first_at_s, second_at_s, strict=False)]
        first_s = first_s[: len(second_s)]
        baseline_s, variant_s = (second_s, first_s) if swapped else (first_s, second_s)
        return Round(baseline_s, variant_s, at_s, first_spent_s + spent_s)

    def _block(
        self, side: Side, allowance: Allowance, limit_s: float, count: int | None
    ) -> tuple[list[float], list[float], float]:
        """One side's steps, their starts and the wall time: `count` steps, or half a round of them."""
        with ExitStack() as stack:
            worker = self._start(stack, side)
            loops = self._settle([(worker, side)], worker.load(side)["self_timed"])
            start = time.monotonic()
            for _ in range(allowance.warmup_steps):
                worker.step(side.name, loops)
                if time.monotonic() - start > limit_s / 3:
                    break
            steps_s: list[float] = []
            at_s: list[float] = []
            while True:
                at_s.append(time.monotonic() - start)
                steps_s.append(worker.step(side.name, loops))
                spent_s = time.monotonic() - start
                next_end_s = 2 * spent_s - at_s[-1]
                enough = len(steps_s) >= allowance.min_turns and next_end_s > allowance.target_s / 2
                if (enough if count is None else len(steps_s) == count) or next_end_s > limit_s:
                    return steps_s, at_s, spent_s


def _alone(worker: Worker, side: Side, loops: int) -> Step:
    """On a CPU a waiting side is frozen, or its spinning thread pool would slow the other."""
    if side.device != "cpu":
        return lambda: worker.step(side.name, loops)

    def step() -> float:
        worker.resume()
        seconds = worker.step(side.name, loops)
        worker.pause()
        return seconds

    worker.pause()
    return step
