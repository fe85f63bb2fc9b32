"""Holds all that a search has seen so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, variance

from fusebench.config.measure import Measure
from fusebench.measure.statistics import gain_pct_of
from fusebench.result import Evaluation, Proof, QualityScore
from fusebench.tune.space import Candidate, Choice

# The spread of a process's own speed, which one trial cannot show.
_PROCESS_BIAS = 0.007


@dataclass(frozen=True)
class TrialResult:
    """One short trial of one candidate. It is stored for `--resume`, so it must go through JSON and back."""

    labels: list[str]
    outcome: str
    """`timed` if it passed the gate and has a time. Otherwise why it cannot be chosen."""
    cost_s: float
    log_ratio: float = 0.0
    """ln(candidate / baseline)."""
    variance: float = 0.0
    reason: str = ""
    relative_l2: float | None = None
    peak_memory_bytes: int | None = None
    proofs: list[Proof] = field(default_factory=list)
    log: str | None = None
    quality: list[QualityScore] = field(default_factory=list)
    evaluation: Evaluation | None = None


@dataclass(frozen=True)
class Tried:
    """A candidate with all its trials."""

    candidate: Candidate
    trials: Sequence[TrialResult]

    @cached_property
    def outcome(self) -> str:
        """A trial that the budget cut short says nothing against the earlier ones."""
        outcomes = [trial.outcome for trial in self.trials if trial.outcome != "unfinished"] or ["unfinished"]
        return next((outcome for outcome in outcomes if outcome != "timed"), "timed")

    @cached_property
    def timed(self) -> list[TrialResult]:
        return [trial for trial in self.trials if trial.outcome == "timed"]

    @cached_property
    def log_ratio(self) -> float:
        return fmean(trial.log_ratio for trial in self.timed)

    @cached_property
    def error(self) -> float:
        """The standard error of `log_ratio`."""
        within = fmean(trial.variance for trial in self.timed) + _PROCESS_BIAS**2
        between = variance(trial.log_ratio for trial in self.timed) if len(self.timed) > 1 else 0.0
        return math.sqrt(max(within, between) / len(self.timed))

    def gain_pct(self, errors: float = 0) -> float:
        """Return the gain, moved by this many standard errors."""
        return gain_pct_of(self.log_ratio - errors * self.error)


@dataclass(frozen=True)
class Sizes:
    """What the baseline has shown, from which the cost of a first trial is guessed."""

    load_s: float
    step_s: float
    layers: int
    """Those that hold weights. The time to compile grows with them."""
    screens_in_place: bool
    on_accelerator: bool = False


@dataclass(frozen=True)
class SearchState:
    choices: Sequence[Choice]
    sizes: Sizes
    budget_s: float
    spent_s: float = 0.0
    trials: Sequence[TrialResult] = ()
    min_effect_pct: float = Measure().min_effect_pct

    @property
    def least_gain_pct(self) -> float:
        """The least that is worth confirming. A trial is noisy, so it is a little under what matters."""
        return 0.75 * self.min_effect_pct

    @property
    def left_s(self) -> float:
        return self.budget_s - self.spent_s

    @cached_property
    def tried(self) -> dict[Candidate, Tried]:
        """In the order of their first trials."""
        by_label = {same.label: same for choice in self.choices for same in (*choice.ladder, choice)}
        trials: dict[Candidate, list[TrialResult]] = {}
        for trial in self.trials:
            trials.setdefault(frozenset(by_label[label] for label in trial.labels), []).append(trial)
        return {candidate: Tried(candidate, own) for candidate, own in trials.items()}

    @cached_property
    def passed(self) -> dict[Candidate, Tried]:
        return {candidate: tried for candidate, tried in self.tried.items() if tried.outcome == "timed"}

    @cached_property
    def outdone(self) -> list[Choice]:
        """The compilers of a whole model, once its decoding step is compiled. They cannot join it."""
        gaining = (candidate for candidate, tried in self.passed.items() if tried.log_ratio < 0)
        if not any(choice.kind == "decoder" for candidate in gaining for choice in candidate):
            return []
        return [choice for choice in self.untried if choice.compiles and not (choice.generates or choice.own)]

    @cached_property
    def untried(self) -> list[Choice]:
        """The choices that are in no candidate whose trial came to an end."""
        ended = [candidate for candidate, tried in self.tried.items() if tried.outcome != "unfinished"]
        return [choice for choice in self.choices if not any(choice in candidate for candidate in ended)]

    @cached_property
    def not_reached(self) -> list[Choice]:
        """The untried choices that more time would try."""
        return [choice for choice in self.untried if choice not in self.outdone]
