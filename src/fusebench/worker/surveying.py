"""What an optimisation could gain on this model and device, seen without applying it."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .arm import Arm
from .optimizations.finding.site import outermost
from .optimizations.finding.swapping import swapped_forwards
from .optimizations.traits import catalogue
from .precision import around_products
from .protocol import Prospect

_REPEATS = 3
_MOST_SHAPES = 4
_ENOUGH_S = 0.3


def prospect_of(arm: Arm, options: dict[str, Any]) -> Prospect:
    """Raises NotApplied where it has no place."""
    traits, targets = catalogue()[options["name"]], []
    if traits["precision"] == "lower" and (cost := _cost_in(arm, options.get("dtype") or "bf16")):
        return {"share": None, "product_cost": cost}
    if not (traits.get("permanent") or traits.get("compiles")):
        targets = [arm.workload.module.get_submodule(name) for name in arm.find(options)["targets"]]
    share = _share_of(arm, outermost(targets)) if targets else None
    return {"share": share, "product_cost": None}


def _timed(arm: Arm, call: Callable[[], object]) -> tuple[Any, float]:
    arm.backend.synchronize()
    start = time.perf_counter()
    output = call()
    arm.backend.synchronize()
    return output, time.perf_counter() - start


def _share_of(arm: Arm, modules: Sequence[Any]) -> float:
    """Of a step's time. A backward pass cannot be told apart by module, so it is counted in proportion."""
    inside_s: list[float] = []

    def watched(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output, seconds = _timed(arm, partial(forward, *args, **kwargs))
        inside_s.append(seconds * (3 if getattr(output, "requires_grad", False) else 1))
        return output

    with swapped_forwards([(module, partial(watched, module.forward)) for module in modules]):
        _, step_s = _timed(arm, arm.step)
    return min(1.0, sum(inside_s) / step_s)


def _cost_in(arm: Arm, dtype: str) -> float | None:
    """The time of the step's costliest matrix products in a 16-bit type, as a multiple of their time now."""
    if not arm.workload.can_profile:
        return None
    import torch

    spent_s: defaultdict[object, float] = defaultdict(float)
    examples: dict[object, tuple[Callable[..., Any], Sequence[Any]]] = {}

    def note(product: Callable[..., Any], args: Sequence[Any]) -> Any:
        output, seconds = _timed(arm, partial(product, *args))
        if torch.is_tensor(output) and output.dtype == torch.float32:
            shapes = tuple(one.shape for one in args if torch.is_tensor(one))
            spent_s[shapes] += seconds
            examples[shapes] = product, args
            # An example holds its inputs in memory.
            if len(examples) > _MOST_SHAPES:
                del examples[min(examples, key=spent_s.__getitem__)]
        return output

    with around_products(note, in_place=False):
        arm.step()
    lower, lowered_s = torch.float16 if dtype == "fp16" else torch.bfloat16, 0.0
    for shapes, (product, args) in examples.items():
        cast = [one.to(lower) if torch.is_tensor(one) and one.is_floating_point() else one for one in args]
        with torch.no_grad():
            ratio = _least_s(arm, partial(product, *cast)) / _least_s(arm, partial(product, *args))
        lowered_s += ratio * spent_s[shapes]
    return lowered_s / sum(map(spent_s.__getitem__, examples)) if examples else None


def _least_s(arm: Arm, call: Callable[[], object]) -> float:
    # The first call may build a kernel.
    times_s = [_timed(arm, call)[1] for _ in range(2)]
    while len(times_s) <= _REPEATS and sum(times_s) < _ENOUGH_S:
        times_s.append(_timed(arm, call)[1])
    return min(times_s)
