"""Two sides taking turns, and the rule for when to stop. Nothing here knows of processes."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fusebench.config.measure import Measure
from fusebench.measure.statistics import (
    MIN_ROUNDS,
    Estimate,
    RoundRatio,
    early_looks,
    estimate,
    ratios_in_use,
    round_ratio,
    rounds_to_settle,
)
from fusebench.measure.verdict import slowdown_answer, speed_verdict
from fusebench.result import Verdict
from fusebench.worker.readings import LATENCY, is_rate

Step = Callable[[], float]
"""Does one step and returns its seconds."""
Clock = Callable[[], float]

# Slack for the last turn of a round taking longer than the ones before it.
_MARGIN = 1.25
# A process costs seconds to load, so a small budget is not cut finer than this.
_LEAST_ROUND_S = 1.0
_LEAST_PLANNED_ROUNDS = 6


@dataclass(frozen=True)
class Round:
    """The turns of one set of fresh processes."""

    baseline_s: list[float]
    variant_s: list[float]
    at_s: list[float]
    """When each turn began, from the start of the round's warm-up."""
    spent_s: float
    """Wall time, warm-up included."""
    metrics: dict[str, tuple[list[float], list[float]]] = field(default_factory=dict)
    """The baseline's and the variant's values of each further metric."""
    turns_per_job: int = 1

    def ratio(self, metric: str) -> RoundRatio:
        """Return the sides' ratio. A rate counts as the time for one item, so that less is always better."""
        sides = (self.baseline_s, self.variant_s) if metric == LATENCY else self.metrics[metric]
        if is_rate(metric):
            # Zero has no ratio, so half an item in the round stands in for it.
            least = 0.5 / max(sum(self.baseline_s), sum(self.variant_s))
            return round_ratio(*([1 / (value or least) for value in side] for side in sides))
        return round_ratio(*sides)


@dataclass(frozen=True)
class Allowance:
    """The time for one round: it aims at `target_s`, and goes on to `limit_s` only to reach `min_turns`."""

    target_s: float
    limit_s: float
    warmup_steps: int
    min_turns: int
    turns_per_job: int = 1
    """The steps of a sampler differ, so its round ends only after a whole job, however long that takes."""


def take_turns(
    baseline: Step, variant: Step, allowance: Allowance, rng: random.Random, clock: Clock = time.monotonic
) -> Round:
    """Alternate step by step, as ABBA or BAAB by lot, so that drift and order cancel."""
    start = clock()
    warmed = 0
    while warmed < allowance.warmup_steps:
        baseline()
        variant()
        warmed += 1
        if (clock() - start) * (warmed + 1) / warmed > allowance.limit_s / 2:
            break
    baseline_s: list[float] = []
    variant_s: list[float] = []
    at_s: list[float] = []
    baseline_first = False
    while True:
        baseline_first = not baseline_first if len(at_s) % 2 else rng.random() < 0.5
        at_s.append(clock() - start)
        for is_baseline in (baseline_first, not baseline_first):
            (baseline_s if is_baseline else variant_s).append(baseline() if is_baseline else variant())
        spent_s, turns = clock() - start, len(at_s)
        turn_s = (spent_s - at_s[0]) / turns
        job = allowance.turns_per_job
        # Each side goes first equally often, except in one turn of a job of odd length.
        block = max(2, job)
        enough = turns >= allowance.min_turns and turns % block == 0
        out_of_time = turns % job == 0 and spent_s + (job - 1 + _MARGIN) * turn_s > allowance.limit_s
        if out_of_time or (enough and spent_s + block * turn_s > allowance.target_s):
            return Round(baseline_s, variant_s, at_s, spent_s, turns_per_job=job)


@dataclass
class SequentialTest:
    """Collects rounds until its question is settled or the budget is spent."""

    settings: Measure
    deciding: str = LATENCY
    """The metric that the question is about."""
    rounds: list[Round] = field(default_factory=list)
    done: bool = False
    gains: dict[str, Estimate] = field(default_factory=dict)
    """Of each metric that every round has. Set at each planned look, and so always once `done`."""
    _ratios: dict[str, list[RoundRatio]] = field(default_factory=dict)

    @property
    def gain(self) -> Estimate | None:
        return self.gains.get(self.deciding)

    @property
    def spent_s(self) -> float:
        return math.fsum(taken.spent_s for taken in self.rounds)

    @property
    def ratios(self) -> Sequence[RoundRatio]:
        return self.ratios_of(self.deciding)

    def ratios_of(self, metric: str) -> Sequence[RoundRatio]:
        """Return each round's ratio, as the gain uses it."""
        return ratios_in_use(self._ratios[metric])

    @property
    def verdict(self) -> Verdict:
        return speed_verdict(self.gain, self.settings.min_effect_pct) if self.gain else "inconclusive"

    @property
    def settled(self) -> bool:
        """Tell whether the limit on the slowdown is settled, or the verdict if there is no limit.

        Either is asked only at the planned looks, of the one interval, and so keeps its error rate.
        """
        limit_pct = self.settings.max_slowdown_pct
        if limit_pct is None or self.gain is None:
            return self.verdict != "inconclusive"
        return slowdown_answer(self.gain.ci_low_pct, self.gain.ci_high_pct, limit_pct) != "unsure"

    def allowance(self) -> Allowance:
        settings = self.settings
        least_s = min(_LEAST_ROUND_S, settings.budget_s / _LEAST_PLANNED_ROUNDS)
        left_s = settings.budget_s - self.spent_s
        # What earlier rounds left unused goes to the later ones.
        target_s = max(left_s / (settings.max_processes - len(self.rounds)), least_s)
        # Enough is held back for the rounds without which there is no interval.
        limit_s = left_s / max(1, MIN_ROUNDS - len(self.rounds))
        return Allowance(min(target_s, limit_s), limit_s, settings.warmup_steps, settings.min_turns)

    def add(self, taken: Round) -> None:
        self.rounds.append(taken)
        for metric in (LATENCY, *taken.metrics):
            self._ratios.setdefault(metric, []).append(taken.ratio(metric))
        most = self.settings.max_processes
        last = len(self.rounds) >= most or not self._can_afford_another()
        if last or len(self.rounds) in early_looks(most):
            self._look(last)
            self.done = last or self.settled

    def stop(self) -> None:
        """End now, for a reason other than the times."""
        self._look(last=True)
        self.done = True

    def _look(self, last: bool) -> None:
        self.gains = {
            metric: estimate(ratios, self.settings.max_processes, last=last)
            for metric, ratios in self._ratios.items()
            if len(ratios) == len(self.rounds)
        }

    def _turn_s(self) -> float:
        latest = self.rounds[-1]
        return (latest.spent_s - latest.at_s[0]) / len(latest.at_s)

    def _can_afford_another(self) -> bool:
        left_s = self.settings.budget_s - self.spent_s
        if len(self.rounds) < MIN_ROUNDS:
            return (
                left_s
                >= (self.rounds[-1].turns_per_job + min(1, self.settings.warmup_steps)) * self._turn_s()
            )
        # A round much shorter than the others would only add noise.
        return left_s >= max(
            0.8 * self.spent_s / len(self.rounds), self.rounds[-1].turns_per_job * self._turn_s()
        )

    def what_would_settle(self) -> str:
        """Name the settings that would probably give a verdict, after an inconclusive end."""
        if self.settled:
            return ""
        settings = self.settings
        turns = max(settings.min_turns, self.rounds[-1].turns_per_job)
        full_round_s = _MARGIN * (settings.warmup_steps + turns) * self._turn_s()
        if self.gain is None or self.gain.ci_low_pct is None:
            return (
                f"The budget held only {len(self.rounds)} of the {MIN_ROUNDS} fresh processes a side that an "
                f"interval needs. Set measure.budget_s to {math.ceil(2 * MIN_ROUNDS * full_round_s)} or more."
            )
        least = settings.min_effect_pct
        needed = rounds_to_settle(self._ratios[self.deciding], least)
        if needed is None:
            return (
                f"At this noise, no budget would tell the effect from {least:g}%. "
                "Use a quieter machine, or raise measure.min_effect_pct."
            )
        needed = max(needed, len(self.rounds) + 2)
        budget_s = math.ceil(needed * max(full_round_s / _MARGIN, self.spent_s / len(self.rounds)))
        return f"About measure.budget_s={budget_s} with measure.max_processes={needed} would settle it."


def take_rounds(
    tests: Mapping[str, SequentialTest],
    one_round: Callable[[str, Allowance, bool], Round | None],
    rng: random.Random,
) -> Iterator[None]:
    """Give each open test a round, in a drawn order, and yield; again until none is open.

    `one_round` also gets a flag that alternates, for which side starts first. None gives a test up.
    """
    left, swapped = dict(tests), rng.random() < 0.5
    while left:
        swapped = not swapped
        for name in rng.sample(list(left), len(left)):
            if taken := one_round(name, left[name].allowance(), swapped):
                left[name].add(taken)
            else:
                del left[name]
        yield
        left = {name: test for name, test in left.items() if not test.done}
