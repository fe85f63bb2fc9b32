"""Call a denoiser in only some steps, and extrapolate its output in the others.

The output is then a weighted sum of the present latents, and of the latents and outputs of the last calls.
The schedule and the weights hold for one list of timesteps. A generation that leaves it runs every step.
"""

import math
import warnings
from collections import Counter, deque
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..runtime.denoising import Branch, Loop, Tracker, tracker_for
from ..runtime.handle import Call, Handle

CALLS_KEPT = 3
# Before this step it may be a single call, or the steps that a solver makes to get started.
_WARNS_FROM_STEP = 3
_OFF_SCHEDULE = (
    "This generation runs all its remaining steps, since its timesteps or its scheduler differ from those "
    "that skip_steps was calibrated for."
)


class Step(TypedDict):
    timestep: float
    furthest_move: float
    """Latents that have moved further come from another generation, or from another kind of sampler."""
    weights: list[float]
    """For the latents and the output of each of the last calls, oldest first, and for the present latents.

    Empty in a step in which the model is called.
    """


def apply(module: nn.Module, loop: Loop, schedule: list[Step]) -> Handle:
    handle = Handle()
    handle.wrap(
        module, partial(partial, call_or_skip, tracker_for(handle, module, loop), schedule, handle.counts)
    )
    return handle


def call_or_skip(
    tracker: Tracker, schedule: list[Step], counts: Counter[str], forward: Call, /, *args: Any, **kwargs: Any
) -> Any:
    branch = tracker.follow(args, kwargs)
    if not (branch and _is_on_schedule(branch, schedule)):
        if branch:
            branch.kept.clear()
        if branch and branch.step >= _WARNS_FROM_STEP:
            warnings.warn(_OFF_SCHEDULE, stacklevel=1)
        return forward(*args, **kwargs)
    step, kept = schedule[branch.step], branch.kept
    if step["weights"]:
        output = _weighted_sum([*kept["terms"], branch.latents], step["weights"]).to(kept["dtype"])
        result = tree_unflatten([output], kept["structure"])
        counts["skipped"] += 1
    else:
        result = forward(*args, **kwargs)
        (output,), kept["structure"] = tree_flatten(result)
        kept["dtype"] = output.dtype
        terms = kept.setdefault("terms", deque(maxlen=2 * CALLS_KEPT))
        terms += branch.latents, output.to(torch.float32, copy=True)
    # Set last, so that a call that fails ends the schedule.
    kept["next"] = branch.step + 1
    return result


def _is_on_schedule(branch: Branch, schedule: list[Step]) -> bool:
    if branch.kept.get("next", 0) != branch.step or branch.step >= len(schedule):
        return False
    step = schedule[branch.step]
    return (
        math.isclose(branch.timestep, step["timestep"], rel_tol=1e-5)
        and branch.move() <= step["furthest_move"]
    )


def _weighted_sum(terms: list[Tensor], weights: list[float]) -> Tensor:
    total = torch.zeros_like(terms[1])
    for term, weight in zip(terms, weights, strict=True):
        if weight:
            total.add_(term, alpha=weight)
    return total
