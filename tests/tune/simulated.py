"""A search on a simulated clock, with choices whose true effects are known."""

import math
import random
from itertools import combinations

from fusebench.tune import costs
from fusebench.tune.search import next_candidates
from fusebench.tune.space import NOTHING, Choice, compiles, labels_of, with_choice
from fusebench.tune.state import SearchState, Sizes, TrialResult
from fusebench.tune.surrogate import Surrogate

LOAD_S, ROUND_S, COMPILE_S = 5, 2, 30
SIZES = Sizes(load_s=LOAD_S, step_s=0.1, layers=50, screens_in_place=True)
KERNEL = Choice("kernel", [{"name": "fused_rms_norm"}])
LAYOUT = Choice("layout", [{"name": "channels_last"}])
HALF = Choice("half", [{"name": "half_weights"}])
INT8 = Choice("int8", [{"name": "int8_weights"}])
COMPILE = Choice("compile", [{"name": "aot_inductor"}])
SLOW_START = Choice("slow start", [{"name": "torch_compile"}])


def own(label):
    return Choice(label, env={label: "1"}, own=True)


def cost_s(candidate, first):
    loads = any(choice.needs_own_process for choice in candidate)
    return ROUND_S + LOAD_S * loads + (COMPILE_S if first else LOAD_S) * compiles(candidate)


def search(choices, truth, seed=0, budget_s=600, noise=0.01, slots=1, propose=next_candidates, sizes=SIZES):
    """`truth` gives a candidate's time as a share of the baseline's, or the outcome of one that has none."""
    rng, state = random.Random(seed), SearchState(choices, sizes, budget_s)
    while candidates := propose(state, slots):
        results = []
        for candidate in candidates:
            labels = labels_of(candidate)
            true, took_s = truth(set(labels)), cost_s(candidate, candidate not in state.tried)
            took_s = costs.time_limit_s(state, candidate) if true == "timed_out" else took_s
            if took_s > state.left_s:
                results.append(TrialResult(labels, "unfinished", state.left_s))
            elif isinstance(true, str):
                results.append(TrialResult(labels, true, took_s))
            else:
                log_ratio = math.log(true) + rng.gauss(0, noise)
                results.append(TrialResult(labels, "timed", took_s, log_ratio, noise**2 / 2))
        spent_s = state.spent_s + max(result.cost_s for result in results)
        state = SearchState(choices, sizes, budget_s, spent_s, [*state.trials, *results])
    return state


def at_random(state, count):
    """The rival: each choice is in a candidate with probability one half, until the budget is spent."""
    rng, candidate = random.Random(repr((state.budget_s, state.trials))), NOTHING
    while not candidate:
        for choice in rng.sample(list(state.choices), len(state.choices)):
            candidate = with_choice(candidate, choice) if rng.random() < 0.5 else candidate
    return [candidate] if state.left_s > 0 else []


def chosen(state):
    surrogate = Surrogate(state)
    return set(labels_of(min([NOTHING, *state.passed], key=lambda other: surrogate.score(other).mean)))


def random_space(seed):
    """Five cheap choices and a compiler. Any pair may help or hinder each other, and one choice is wrong."""
    rng = random.Random(seed)
    choices = [own("a"), own("b"), LAYOUT, own("wrong"), KERNEL, COMPILE]
    effects = {choice.label: rng.choice([1, 1, 1.05, 0.97, 0.9, 0.8]) for choice in choices}
    pairs = {pair: rng.choice([*[1] * 8, 1.03, 0.98, 1.1]) for pair in combinations(sorted(effects), 2)}

    def truth(labels):
        if "wrong" in labels:
            return "wrong"
        together = (pairs[pair] for pair in combinations(sorted(labels), 2))
        return math.prod([*(effects[label] for label in labels), *together])

    return choices, truth


def whole_space(choices, truth):
    """The best time, and what it takes to give every combination the three rounds of a shortest benchmark."""
    best, spent_s = 1.0, 0
    for count in range(1, len(choices) + 1):
        for candidate in map(frozenset, combinations(choices, count)):
            true = truth(set(labels_of(candidate)))
            spent_s += cost_s(candidate, True)
            if not isinstance(true, str):
                best, spent_s = min(best, true), spent_s + 2 * cost_s(candidate, False)
    return best, spent_s
