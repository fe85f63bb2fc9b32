"""Finds how a sampler calls its denoiser, by watching the first steps."""

from collections.abc import Callable
from itertools import groupby, pairwise
from statistics import mode
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import NotApplied
from ..runtime.denoising import Loop, are_latents, positional_names, same_values, uniform
from .inference import RECORDS_GRADIENTS
from .site import Proof, Site
from .swapping import watched_forwards

_MOST_STEPS = 1000
_MOST_CALLS_KEPT = 8
_NO_SAMPLER = (
    "the module is not called with latents and a timestep that moves on. "
    "With a factory of your own, one step must be a whole generation"
)


def loop_of(site: Site) -> tuple[Loop, int]:
    """Run the first steps. Return the sampler's loop, and how many calls of the denoiser they made."""
    if any(entry["gradients"] for entry in site.outline["entries"]):
        raise NotApplied(RECORDS_GRADIENTS)
    if ["", "forward"] not in site.entries():
        raise NotApplied(_NO_SAMPLER)
    numbers: list[dict[str, float | None]] = []
    arguments: list[dict[str, Any]] = []

    def note(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = by_name(site.module, args, kwargs)
        # Without latents, a number that counts up is a position in a text.
        if any(map(are_latents, named.values())):
            numbers.append({name: uniform(value) for name, value in named.items()})
            if len(arguments) < _MOST_CALLS_KEPT:
                arguments.append(tree_map_only(Tensor, Tensor.clone, named))
        return forward(*args, **kwargs)

    with watched_forwards([(site.module, note)]):
        if site.workload.steps_per_sample > 1:
            step = site.workload.new_stepper()
            step(), step()
        else:
            site.probe()
    timestep, branches, rising = _timestep(numbers)
    first, later = arguments[0], arguments[min(branches, len(arguments) - 1)]
    moving = [
        name for name in first if not same_values(tree_leaves(first[name]), tree_leaves(later.get(name)))
    ]
    latents = next(name for name in (*moving, *first) if are_latents(first[name]))
    loop = Loop(timestep=timestep, latents=latents, moving=moving, branches=branches, rising=rising)
    return loop, len(numbers)


def by_name(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional_names(layer), args, strict=False)) | kwargs


def _timestep(calls: list[dict[str, float | None]]) -> tuple[str, int, bool]:
    """Find the argument that is one number a call and moves on, its calls with each value, and its way."""
    for name in calls[0] if calls else ():
        runs = [(value, len(list(same))) for value, same in groupby(call.get(name) for call in calls)]
        values = [value for value, _ in runs if value is not None]
        # One that comes back at once names the guidance branch.
        if len(values) == len(runs) > 1 and all(a != b for a, b in pairwise(values[::2])):
            # Some solvers, such as PNDM, repeat one of their first timesteps.
            return name, mode(length for _, length in runs), values[1] > values[0]
    raise NotApplied(_NO_SAMPLER)


def first_rise_of(proof: Proof, name: str) -> int:
    """Return the rise of a count in the first step that has one. A generation's first step never does."""
    generations = proof.counted("generations")
    for _ in range(_MOST_STEPS):
        risen = proof.rise_of(name)
        if risen or proof.counted("generations") > generations + 1:
            break
    return risen
