"""Predicts the time of any candidate from the trials so far, with the uncertainty of the prediction.

It is a Bayesian linear model of ln(candidate / baseline), with a term for each choice and for each pair.
The priors only set the order of the search. A few trials outweigh them.
"""

import math
from collections.abc import Hashable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fusebench.tune.space import Candidate, Choice, compiles
from fusebench.tune.state import SearchState
from fusebench.worker.optimizations.traits import traits_of


class Normal(NamedTuple):
    mean: float
    sd: float


_PRIORS = {
    "rewrite": Normal(-0.01, 0.06),
    "setting": Normal(-0.01, 0.05),
    "own": Normal(-0.05, 0.2),
    "replay": Normal(-0.2, 0.25),
    "drafts": Normal(-0.1, 0.25),
    "outer": Normal(-0.2, 0.25),
    "lower": Normal(-0.2, 0.25),
    "lossy": Normal(-0.2, 0.3),
    # Beyond what all compilers share.
    "compiler": Normal(0.0, 0.06),
    "decoder": Normal(-0.6, 0.3),
}
_FEWER_CALLS_SD = 0.15
_ANY_COMPILER = Normal(-0.25, 0.25)
# A runtime's choices share these terms, so that each trial tells of the others.
_RUNTIME = {"name": Normal(-0.5, 0.3), "dtype": Normal(-0.5, 0.3), "int8": Normal(-0.45, 0.25)}
_ONE_RUNTIME = Normal(0.0, 0.1)
# So do the values of one flag.
_ANY_VALUE, _ONE_VALUE = Normal(-0.05, 0.17), Normal(0.0, 0.1)
# Two choices interact by about this share of the smaller one's effect.
_INTERACTION = 0.5
_LEAST_INTERACTION = 0.005
_LEAST_UNDER_A_COMPILER = 0.03
# What no term describes.
_RESIDUAL = 0.01
# What a further part must gain to be worth having, and a part that compiles again at every start.
_PART_COST = 0.004
_SLOW_START_COST = 0.03


class Surrogate:
    def __init__(self, state: SearchState) -> None:
        self._passed, self._on_accelerator = state.passed, state.sizes.on_accelerator
        self._alone = {
            min(candidate): tried.log_ratio
            for candidate, tried in state.passed.items()
            if len(candidate) == 1
        }
        self._scores: dict[Candidate, Normal] = {}
        observed = [dict(self._terms(candidate)) for candidate in state.passed]
        # For each term, the trials that it is a part of.
        self._members = {
            key: np.array([key in terms for terms in observed], float) for terms in observed for key in terms
        }
        noise = np.diag([tried.error**2 for tried in state.passed.values()])
        covariance = np.array([self._covariance(terms) for terms in observed]).reshape(noise.shape)
        self._precision = np.linalg.inv(covariance + noise)
        expected = [sum(prior.mean for prior in terms.values()) for terms in observed]
        surprise = np.array([tried.log_ratio for tried in state.passed.values()]) - expected
        self._weights = self._precision @ surprise

    def score(self, candidate: Candidate) -> Normal:
        """Predict the log ratio, plus the cost of having its parts. Lower is better."""
        if candidate not in self._scores:
            terms = dict(self._terms(candidate))
            covariance = self._covariance(terms)
            mean = sum(prior.mean for prior in terms.values()) + covariance @ self._weights
            variance = (
                sum(prior.sd**2 for prior in terms.values()) - covariance @ self._precision @ covariance
            )
            cost = part_costs(candidate)
            self._scores[candidate] = Normal(float(mean) + cost, math.sqrt(max(variance, 1e-12)))
        return self._scores[candidate]

    def ranking(self) -> list[Candidate]:
        """List the candidates that passed, with the best first."""
        return sorted(self._passed, key=lambda candidate: self.score(candidate).mean)

    def _covariance(self, terms: dict[Hashable, Normal]) -> np.ndarray:
        shared = (prior.sd**2 * self._members[key] for key, prior in terms.items() if key in self._members)
        return sum(shared, np.zeros(len(self._passed)))

    def _terms(self, candidate: Candidate) -> Iterator[tuple[Hashable, Normal]]:
        eager = sorted(choice for choice in candidate if not choice.compiles)
        for choice in candidate:
            if choice.is_runtime:
                yield from _of_a_runtime(choice)
            elif choice.axis:
                yield from ((("flag", choice.axis), _ANY_VALUE), (choice, _ONE_VALUE))
            else:
                yield choice, _prior(choice)
        for first, second in combinations(eager, 2):
            smaller = min(abs(self._effect(first)), abs(self._effect(second)))
            usual = Normal(0.0, _LEAST_INTERACTION + _INTERACTION * smaller)
            kinds = {first.kind: first, second.kind: second}
            is_replayed = kinds.keys() == {"lower", "replay"}
            yield (first, second), (is_replayed and self._without_its_casts(kinds["lower"])) or usual
        if compiles(candidate):
            if not any(choice.is_runtime for choice in candidate):
                yield "compiled", _ANY_COMPILER
            decodes = any(choice.kind == "decoder" for choice in candidate)
            for choice in eager:
                yield ("compiled", choice), self._under_a_compiler(choice, decodes)
        if len(candidate) > 2:
            yield candidate, Normal(0.0, _RESIDUAL)

    def _effect(self, choice: Choice) -> float:
        return self._alone.get(choice, _prior(choice).mean)

    def _under_a_compiler(self, choice: Choice, decodes: bool) -> Normal:
        effect = self._effect(choice)
        sd = max(_LEAST_UNDER_A_COMPILER, _INTERACTION * abs(effect))
        if choice.kind == "rewrite":
            # A compiler makes such changes itself, and cannot fuse across another's kernels.
            return Normal(_PART_COST - effect, sd)
        if not decodes and any(entry.get("weights_only") for entry in choice.optimizations):
            # Fewer bytes help a step that waits for memory, and the arithmetic stays the same.
            return Normal(0.0, sd)
        return self._without_its_casts(choice) or Normal(0.0, sd)

    def _without_its_casts(self, choice: Choice) -> Normal | None:
        """A narrower type that loses alone often gains once its casts are fused, or need no launch."""
        effect = self._effect(choice)
        is_narrow = choice.kind == "lossy" or (choice.kind == "lower" and self._on_accelerator)
        if not (is_narrow and effect > 0):
            return None
        prior = _PRIORS[choice.kind]
        return Normal(prior.mean - effect, max(_INTERACTION * effect, prior.sd))


def part_costs(candidate: Candidate) -> float:
    return sum(_PART_COST + _SLOW_START_COST * choice.starts_slowly for choice in candidate)


def _prior(choice: Choice) -> Normal:
    if choice.calls_left < 1:
        return Normal(math.log(choice.calls_left), _FEWER_CALLS_SD)
    return _PRIORS[choice.kind]


def _of_a_runtime(choice: Choice) -> Iterator[tuple[Hashable, Normal]]:
    (entry,) = (entry for entry in choice.optimizations if traits_of(entry).get("runtime"))
    keys = [key for key in _RUNTIME if entry.get(key) not in (None, False, "fp32")]
    yield from (((entry["name"], key), _RUNTIME[key]) for key in keys)
    given_up = 1 - entry.get("share", 1)
    yield choice, _ONE_RUNTIME._replace(mean=-given_up * _RUNTIME[keys[-1]].mean)
