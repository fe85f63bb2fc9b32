"""Following a denoiser's calls through a generation, for the entries that reuse the work of earlier steps.

The timestep tells guidance branches and generations apart. What an entry keeps belongs to one branch of one
generation in one thread, so no other generation can get it.
"""

import inspect
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .handle import Handle


class Loop(TypedDict):
    """How a sampler calls its denoiser."""

    timestep: str
    """The name of that argument."""
    latents: str
    moving: list[str]
    """The arguments that change from step to step. All others, such as the prompt, hold for a generation."""
    branches: int
    """The calls with each timestep."""
    rising: bool


@dataclass
class Branch:
    """One guidance branch of a generation, as of its latest call."""

    conditions: list[Any]
    latents: Tensor
    """A copy, in fp32."""
    timestep: float
    step: int = 0
    earlier_latents: Tensor | None = None
    kept: dict[Any, Any] = field(default_factory=dict)
    """Whatever the entry wants for later steps."""

    def move(self) -> float:
        """Return how far the latents have moved since the last step, in relative L2 of the furthest row."""
        if self.earlier_latents is None:
            return 0.0
        moved, size = (
            rows.flatten(1).square().sum(1)
            for rows in (self.latents - self.earlier_latents, self.earlier_latents)
        )
        return float((moved / size.clamp_min(1e-30)).max().sqrt())


class Tracker(threading.local):
    def __init__(self, module: nn.Module, loop: Loop, counts: Counter[str]) -> None:
        self._names, self._loop, self._counts = positional_names(module), loop, counts
        self.reset()

    def reset(self) -> None:
        self._progress, self._number = float("inf"), 0
        self._branches: dict[int, Branch] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Branch | None:
        """Return the branch that a call continues or starts. None for a call that is no step of a sampler."""
        given, loop = dict(zip(self._names, args, strict=False)) | kwargs, self._loop
        timestep, latents = uniform(given.get(loop["timestep"])), given.get(loop["latents"])
        if timestep is None or not are_latents(latents) or torch.is_grad_enabled():
            self.reset()
            return None
        progress = timestep if loop["rising"] else -timestep
        self._number = self._number + 1 if progress == self._progress else 0
        if progress < self._progress or self._number == loop["branches"]:
            self.reset()
            self._counts["generations"] += 1
        self._progress = progress
        fixed = {name: value for name, value in given.items() if name not in loop["moving"]}
        conditions = [*fixed, *tree_leaves(fixed), *latents.shape, str(latents.device), str(latents.dtype)]
        # Copies, since a caller may write the next prompt or the next latents into the same tensor.
        latents, branch = latents.to(torch.float32, copy=True), self._branches.get(self._number)
        if branch and same_values(branch.conditions, conditions):
            branch.earlier_latents, branch.latents = branch.latents, latents
            branch.timestep, branch.step = timestep, branch.step + 1
        else:
            branch = Branch(tree_map_only(Tensor, Tensor.clone, conditions), latents, timestep)
            self._branches[self._number] = branch
        return branch


def tracker_for(handle: Handle, module: nn.Module, loop: Loop) -> Tracker:
    """Return a tracker that forgets its generation whenever the model's weights or layers change."""
    tracker = Tracker(module, loop, handle.counts)
    handle.resets.append(tracker.reset)
    handle.copies(module.modules())
    handle.assume(module.modules(), "layers")
    return tracker


def positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [given.name for given in parameters if given.kind <= given.POSITIONAL_OR_KEYWORD][1:]


def are_latents(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 2 and value.numel() > 0


def uniform(value: object) -> float | None:
    """Return the one number that a value holds, however often."""
    if isinstance(value, Tensor) and value.numel() and not value.is_complex():
        on_host = value.detach().cpu()
        return float(on_host.max()) if on_host.min() == on_host.max() else None
    return float(value) if isinstance(value, int | float) else None


def same_values(left: list[Any], right: list[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)

    return len(left) == len(right) and all(map(same, left, right))
