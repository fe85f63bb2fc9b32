"""Estimates how long a trial or a confirmation will take, and says when a trial counts as hung."""

from statistics import median

from fusebench.tune.space import Candidate, compiles, is_lossy, outer_of
from fusebench.tune.state import SearchState, Sizes

WHOLE_RUN = 2
"""The search and its confirmation together aim to take at most this many budgets."""

# Inductor on one core, from empty caches.
_COMPILE_S, _COMPILE_LAYER_S = 15, 0.3
# Exporting the model, and loading it into a runtime.
_EXPORT_S, _EXPORT_LAYER_S, _EXPORT_STEPS = 6, 0.08, 6
# A decoding step, whose layers share their code. An accelerator only captures it.
_DECODER_S, _CAPTURE_S = 50, 2
# Of the first compilation, when torch's caches are warm.
_WARM_SHARE = 0.4
_TRIAL_S, _TRIAL_STEPS = 1, 10
_CONFIRMATION_S, _CONFIRMATION_LOADS, _CONFIRMATION_STEPS = 20, 6, 60


def trial_s(state: SearchState, candidate: Candidate) -> float:
    """Estimate from the earlier trials of its own kind, or else from the model's size."""
    if tried := state.passed.get(candidate):
        return tried.trials[-1].cost_s * (
            _WARM_SHARE if compiles(candidate) and len(tried.trials) == 1 else 1
        )
    for other, tried in state.passed.items():
        if compiles(other) and other - outer_of(other) == candidate - outer_of(candidate):
            return _WARM_SHARE * tried.trials[0].cost_s
    sizes, kind = state.sizes, _kind(candidate)
    if alike := [tried.trials[0].cost_s for other, tried in state.passed.items() if _kind(other) == kind]:
        return median(alike)
    loads = any(choice.needs_own_process for choice in candidate) or not sizes.screens_in_place
    compile_s = _COMPILE_S + _COMPILE_LAYER_S * sizes.layers
    if kind[-1]:
        # The runtime takes most of the trial's steps, and takes them more quickly.
        return (
            _EXPORT_S + _EXPORT_LAYER_S * sizes.layers + _EXPORT_STEPS * sizes.step_s + sizes.load_s * loads
        )
    if any(choice.kind == "decoder" for choice in candidate):
        compile_s = _CAPTURE_S if sizes.on_accelerator else _DECODER_S
    return _TRIAL_S + _TRIAL_STEPS * sizes.step_s + sizes.load_s * loads + compile_s * compiles(candidate)


def _kind(candidate: Candidate) -> tuple[bool, ...]:
    loads = any(choice.needs_own_process for choice in candidate)
    decodes = any(choice.kind == "decoder" for choice in candidate)
    return (
        compiles(candidate),
        is_lossy(candidate),
        loads,
        decodes,
        any(choice.is_runtime for choice in candidate),
    )


def least_confirmation_s(sizes: Sizes) -> float:
    return _CONFIRMATION_S + _CONFIRMATION_LOADS * sizes.load_s + _CONFIRMATION_STEPS * sizes.step_s


def confirmation_s(state: SearchState, candidate: Candidate) -> float:
    """A candidate that starts slowly compiles in every fresh process, and gets a quicker recipe beside it."""
    least_s = least_confirmation_s(state.sizes)
    if not any(choice.starts_slowly for choice in candidate):
        return least_s
    tried = state.passed.get(candidate)
    return 2 * least_s + (1 + 3 * _WARM_SHARE) * (
        tried.trials[0].cost_s if tried else trial_s(state, candidate)
    )


def time_limit_s(state: SearchState, candidate: Candidate) -> float:
    """Return when a trial counts as hung, so that one hang cannot take the whole budget."""
    expected_s = trial_s(state, candidate)
    if compiles(candidate):
        return max(0.5 * state.budget_s, 3 * expected_s)
    return max(0.2 * state.budget_s, 5 * state.sizes.load_s + 5 * expected_s)
