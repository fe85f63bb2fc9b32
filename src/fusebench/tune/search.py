"""Chooses the next trial, by Bayesian optimisation with expected improvement per second.

Every choice is first tried alone, which shows whether it applies and is right. A compiler is too costly for
that, and starts on top of what looks best. After that, the candidates are the combinations near the best.
The next is the one that promises most for the time that it takes, as in Snoek, Larochelle and Adams,
"Practical Bayesian Optimization of Machine Learning Algorithms" (2012).

A runtime makes most other changes itself, so it starts with only those that go round it. A setting that
trades quality for speed, such as a threshold or a share of the layers, is bisected with the real gate.

A flag starts on top of the best too. Each trial restarts a server, and one flag may help only with another.

The choice depends on the state alone, so a search that was stopped can go on.
"""

import math
from collections.abc import Iterator
from functools import reduce
from statistics import NormalDist

from fusebench.tune import costs
from fusebench.tune.space import NOTHING, Candidate, Choice, compiles, outer_of, with_choice
from fusebench.tune.state import SearchState
from fusebench.tune.surrogate import Surrogate, part_costs

# The search ends when no trial promises this much, as a change of the log ratio.
_LEAST_IMPROVEMENT = 0.0005
_MOST_TRIALS = 3
_LEADERS = 3
# The untried kinds of change go first once the time left is this many trials of the costliest.
_LAST_CALL = 3
_STANDARD = NormalDist()


def next_candidates(state: SearchState, count: int = 1) -> list[Candidate]:
    """Return at most `count` candidates, to be tried side by side. None are left when the search is over."""
    search = _Search(state)
    priorities = {candidate: search.priority(candidate) for candidate in dict.fromkeys(search.proposals())}
    wanted = [candidate for candidate, priority in priorities.items() if priority > 0]
    return sorted(wanted, key=priorities.__getitem__, reverse=True)[:count]


def _inner(candidate: Candidate) -> Candidate:
    """Return what decides the quality."""
    return candidate - _lossless_outer(candidate) if _has_lossy_runtime(candidate) else candidate


def _lossless_outer(candidate: Candidate) -> Candidate:
    return frozenset(choice for choice in outer_of(candidate) if choice.precision == "same")


def _has_lossy_runtime(candidate: Candidate) -> bool:
    return any(choice.kind == "lossy runtime" for choice in candidate)


class _Search:
    def __init__(self, state: SearchState) -> None:
        self._state = state
        self._surrogate = Surrogate(state)
        self._ranking = sorted([NOTHING, *self._surrogate.ranking()], key=self._mean)
        self._proven = sorted({choice for candidate in state.passed for choice in candidate})
        self._failed = [
            _inner(candidate) if tried.outcome == "wrong" else candidate
            for candidate, tried in state.tried.items()
            if tried.outcome not in ("timed", "unfinished")
        ]
        self._kinds_tried = {choice.kind for choice in state.choices if choice not in state.untried}
        if "runtime" in self._kinds_tried:
            # It has made the changes that torch's compilers would.
            self._kinds_tried.add("compiler")
        self._is_last_call = any(
            1 < state.left_s / costs.trial_s(state, frozenset({choice})) < _LAST_CALL
            for choice in state.untried
            if choice.kind not in self._kinds_tried
        )

    def proposals(self) -> Iterator[Candidate]:
        eager = [candidate for candidate in self._ranking if not compiles(candidate)][:_LEADERS]
        # A compiled decoding step comes before the compilers of a whole model, and takes their place.
        waits = any(
            choice.kind == "decoder" and self.priority(self._climb(with_choice(eager[0], choice))) > 0
            for choice in self._state.untried
        )
        for choice in self._state.choices:
            if choice in self._state.outdone or (waits and choice.compiles and not choice.generates):
                continue
            if self._waits(choice):
                continue
            if choice.compiles and not choice.is_runtime and choice in self._state.untried:
                yield self._climb(with_choice(eager[0], choice))
            elif choice.is_runtime and choice in self._state.untried:
                yield with_choice(outer_of(eager[0]), choice)
            elif choice.axis and choice in self._state.untried:
                yield with_choice(eager[0], choice)
            elif choice not in self._proven and not self._has_hung(choice):
                # Where a compiler has failed, the fault may have been its company's.
                yield frozenset({choice})
        for rung in self._along_ladders():
            yield reduce(with_choice, _lossless_outer(eager[0]), rung) if _has_lossy_runtime(rung) else rung
        for leader in (*eager, *list(filter(compiles, self._ranking))[:_LEADERS]):
            yield from (leader, self._climb(leader), *self._neighbours(leader))
        for compiler in filter(lambda choice: choice.compiles, self._proven):
            yield self._climb(with_choice(eager[0], compiler))

    def _waits(self, choice: Choice) -> bool:
        """A runtime is tried without int8 first. That is the surer gain, and int8 starts from its export."""
        safer = [
            other
            for other in self._state.choices
            if other.names == choice.names and other.precision != "lossy"
        ]
        is_new = bool(safer) and all(other in self._state.untried for other in safer)
        return choice.is_runtime and choice.precision == "lossy" and is_new

    def _along_ladders(self) -> Iterator[Candidate]:
        """Yield the setting halfway between the mildest that was wrong and the boldest that was not."""
        tried = {_inner(candidate): trials for candidate, trials in self._state.tried.items()}
        passed = set(map(_inner, self._state.passed))
        for candidate in tried:
            is_alone, is_wrong = len(candidate) == 1, tried[candidate].outcome == "wrong"
            for choice in candidate:
                others = candidate - {choice}
                # In company it may be another's fault, unless the others are right without it.
                if not ((is_alone and candidate in passed) or (is_wrong and (is_alone or others in passed))):
                    continue
                ladder = [others | {rung} for rung in choice.ladder]
                ended = [at for at, rung in enumerate(ladder) if rung in tried]
                above = max((at for at in ended if tried[ladder[at]].outcome == "wrong"), default=-1)
                below = min((at for at in ended if at > above), default=len(ladder))
                if below - above > 1:
                    # What is right alone has missed the limit only just.
                    is_near = not is_alone and ladder[above] - others in passed
                    yield ladder[above + 1 if is_near else (above + below) // 2]

    def priority(self, candidate: Candidate) -> float:
        """Return the expected improvement for each second of its trial, or 0 if it is not to be tried."""
        state, tried = self._state, self._state.tried.get(candidate)
        if not candidate or self._is_ruled_out(candidate) or (tried and len(tried.trials) >= _MOST_TRIALS):
            return 0
        cost_s = costs.trial_s(state, candidate)
        if not self._can_afford(candidate, cost_s):
            return 0
        new = [choice for choice in candidate if choice not in self._proven]
        improvement = self._improvement(candidate, bool(new))
        if not new and improvement <= _LEAST_IMPROVEMENT:
            return 0
        is_urgent = self._is_last_call and any(choice.kind not in self._kinds_tried for choice in new)
        return is_urgent + max(improvement, _LEAST_IMPROVEMENT) / cost_s

    def _improvement(self, candidate: Candidate, is_new: bool) -> float:
        mean, sd = self._surrogate.score(candidate)
        if compiles(candidate):
            rivals = self._ranking
        elif is_new:
            # What a choice gains alone can be added to the best, less what it would push out of that.
            best = self._ranking[0] if len(candidate) == 1 and not min(candidate).axis else NOTHING
            rivals = [best - reduce(with_choice, candidate, best)]
        else:
            # The best that needs no compiler is wanted too: it starts quickly, and guides the costly trials.
            rivals = [other for other in self._ranking if not compiles(other)]
        rival = next(self._surrogate.score(other) for other in rivals if other != candidate)
        lead = rival.mean - mean
        if not is_new:
            # Which of the gains that are too small for a recipe is the largest does not matter.
            lead = min(lead, -self._state.least_gain_pct / 100 - mean + part_costs(candidate))
        if candidate in self._state.passed:
            # A measured lead is no longer something to gain, but either side of it may have been lucky.
            lead, sd = -abs(lead), math.hypot(sd, rival.sd)
        return lead * _STANDARD.cdf(lead / sd) + sd * _STANDARD.pdf(lead / sd)

    def _can_afford(self, candidate: Candidate, cost_s: float) -> bool:
        state, best = self._state, self._ranking[0]
        if cost_s >= state.left_s:
            return False
        # Once there is a gain to confirm, time is kept for that.
        confirmation_s = max(costs.confirmation_s(state, chosen) for chosen in (candidate, best))
        is_usual = confirmation_s == costs.least_confirmation_s(state.sizes)
        return (
            not best or is_usual or state.spent_s + cost_s + confirmation_s < costs.WHOLE_RUN * state.budget_s
        )

    def _climb(self, candidate: Candidate) -> Candidate:
        """Follow the predictions downhill, one change at a time, with the compiler left as it is."""
        compiler = {choice for choice in candidate if choice.compiles}
        while True:
            alike = (
                other
                for other in self._neighbours(candidate)
                if {choice for choice in other if choice.compiles} == compiler
            )
            best = min([candidate, *alike], key=self._mean)
            if best == candidate:
                return best
            candidate = best

    def _neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        for choice in self._proven:
            other = candidate - {choice} if choice in candidate else with_choice(candidate, choice)
            if not self._is_ruled_out(other):
                yield other

    def _is_ruled_out(self, candidate: Candidate) -> bool:
        return any(failed <= candidate for failed in self._failed)

    def _has_hung(self, choice: Choice) -> bool:
        tried = self._state.tried
        return any(choice in candidate and tried[candidate].outcome == "timed_out" for candidate in tried)

    def _mean(self, candidate: Candidate) -> float:
        return self._surrogate.score(candidate).mean
