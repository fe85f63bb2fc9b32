"""Finding where step_cache goes."""

from contextlib import ExitStack
from itertools import groupby, pairwise
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.inference import watching_inference
from ..finding.places import shortened
from ..finding.site import Proof, Site
from . import Options
from .apply import as_list, positional_names, same_values

NEVER_RAN = "no step of a whole generation was reused. Raise its threshold"
_MOST_STEPS = 1000
_MOST_CALLS_KEPT = 8


def find(site: Site, options: Options) -> Plan:
    root = site.module
    lists = [
        layer
        for layer in root.modules()
        if isinstance(layer, nn.ModuleList | nn.Sequential) and len(layer) > 1
    ]
    chains = [_Chain(list(blocks)) for blocks in lists]
    calls: list[dict[str, float]] = []
    arguments: list[dict[str, Any]] = []

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = _by_name(layer, args, kwargs)
        # Without latents, a number that counts up is a position in a text.
        if any(
            isinstance(argument, Tensor) and argument.is_floating_point() and argument.dim() > 2
            for argument in named.values()
        ):
            calls.append(
                {name: value for name, argument in named.items() if (value := _uniform(argument)) is not None}
            )
            if len(arguments) < _MOST_CALLS_KEPT:
                arguments.append(tree_map_only(Tensor, Tensor.clone, named))

    with ExitStack() as stack:
        stack.enter_context(watching_inference(site, [root], note))
        for chain in chains:
            for block in chain.blocks:
                stack.enter_context(block.register_forward_hook(chain.note, with_kwargs=True))
        step = site.workload.new_stepper()
        for _ in range(min(2, site.workload.steps_per_sample)):
            step()
    schedule = _schedule(calls)
    whole = [found for found in chains if found.carried and found.passes == len(calls)]
    if not whole:
        raise NotApplied("the model has no list of blocks in which each takes just the last one's outputs")
    chain = max(
        whole, key=lambda found: sum(w.numel() for block in found.blocks[1:] for w in block.parameters())
    )
    names = {layer: name for name, layer in root.named_modules()}
    blocks = [names[block] for block in chain.blocks]
    plan = {"blocks": shortened(root, blocks), "carried": chain.carried, **schedule}
    first, later = arguments[0], arguments[min(schedule["branches"], len(arguments) - 1)]
    moving = [
        name for name in first if not same_values(tree_leaves(first[name]), tree_leaves(later.get(name)))
    ]
    plan |= {"moving": moving, "threshold": options.threshold}
    return {"steps": [plan], "targets": blocks[1:], "refused": []}


def count(proof: Proof) -> int:
    """Count the blocks skipped in the first step that skips any. A generation's first step never does."""
    generations = proof.counted("generations")
    for _ in range(_MOST_STEPS):
        skipped = proof.rise_of("blocks")
        if skipped or proof.counted("generations") > generations + 1:
            break
    return skipped


def _by_name(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional_names(layer), args, strict=False)) | kwargs


def _uniform(value: object) -> float | None:
    if isinstance(value, Tensor) and value.numel() and not value.is_complex():
        return float(value.max()) if value.min() == value.max() else None
    return float(value) if isinstance(value, int | float) else None


def _schedule(calls: list[dict[str, float]]) -> dict[str, Any]:
    """Find the argument that is one number a call, and moves on after equally many calls."""
    for name in calls[0] if calls else ():
        runs = [(value, len(list(same))) for value, same in groupby(call.get(name) for call in calls)]
        values = [value for value, _ in runs if value is not None]
        # One that comes back at once names the guidance branch.
        moves_on = len(values) == len(runs) > 1 and all(a != b for a, b in pairwise(values[::2]))
        if moves_on and len({length for _, length in runs}) == 1:
            return {"timestep": name, "branches": runs[0][1], "rising": values[1] > values[0]}
    raise NotApplied(
        "the module is not called with latents and a timestep that moves on. "
        "With a factory of your own, one step must be a whole generation"
    )


class _Chain:
    """Watches whether blocks run in turn, each on the outputs of the one before."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks = blocks
        self.carried: list[str] | None = []
        """The arguments that take those outputs. None once it is known to be no chain."""
        self.passes = 0
        self._next = 0
        self._outputs: list[Tensor] = []
        self._input_shapes: dict[str, object] = {}

    def note(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self.carried is None:
            return
        named, outputs = _by_name(block, args, kwargs), as_list(output)
        fits = block is self.blocks[self._next] and type(block) is type(self.blocks[0])
        fits &= all(
            isinstance(argument, Tensor) and all(argument is not x for x in named.values())
            for argument in outputs
        )
        if fits and self._next:
            takers = [next((name for name in named if named[name] is tensor), "") for tensor in self._outputs]
            shapes = [[tensor.shape for tensor in these] for these in (self._outputs, outputs)]
            fits = self.carried in ([], takers) and shapes == [list(map(self._input_shapes.get, takers))] * 2
            self.carried = takers
        if not fits:
            self.carried, self._outputs = None, []
            return
        self._next = (self._next + 1) % len(self.blocks)
        self.passes += not self._next
        self._outputs = outputs if self._next else []
        self._input_shapes = {name: getattr(argument, "shape", None) for name, argument in named.items()}
