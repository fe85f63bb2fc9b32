"""What an optimisation's `find` and `count` are given. This file does not import torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...errors import NotApplied
from ...workloads.base import Call, Workload
from ..runtime.handle import Handle
from ..runtime.outline import Outline
from .swapping import watched_forwards


@dataclass(frozen=True)
class Site:
    """A workload, with the earlier optimisations on."""

    workload: Workload
    device: str
    """`cpu`, `cuda:N` or `npu:N`."""
    folder: Path | None = None
    """For the files that a plan names. It lasts as long as the run."""
    layers: Sequence[str] | None = None
    """The option of that name."""
    identity: object = None
    """Tells this model, with its earlier optimisations, from the others that share `folder`."""

    @property
    def module(self) -> Any:
        if self.workload.module is None:
            raise NotApplied("the workload has no nn.Module to change; let its factory return (step, module)")
        return self.workload.module

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def outline(self) -> Outline:
        assert self.module is not None and self.workload.outline
        return self.workload.outline

    def probe(self) -> object:
        """Run the shortest call that enters the model in every way."""
        with self.workload.inputs.using(self.workload.inputs.typical):
            return (self.workload.brief or self.workload.probe)()

    @property
    def timed_inputs(self) -> list[Any]:
        """The traffic that a change may be fitted to. A tuning keeps the rest for its confirmation."""
        return [self.workload.inputs.choices[number] for number in self.workload.inputs.planned]

    def run_traffic(self) -> None:
        """Call the model on each of `timed_inputs`. Without any, make one step and one checked call."""
        inputs, step = self.workload.inputs, self.workload.new_stepper()
        inputs.in_turn(step, inputs.planned)()
        if step is not self.workload.probe:
            self.workload.probe()

    @cached_property
    def allowed(self) -> dict[Any, str]:
        """The layers that may be changed, with their names."""
        from ..runtime.selecting import matches, named_layers

        within = set()
        for pattern in self.layers or [""]:
            if not (found := matches(self.module, pattern)):
                raise NotApplied(f"the model has no layer {pattern!r}")
            within |= {layer for outer in found.values() for _, layer in named_layers(outer)}
        return {layer: name for name, layer in named_layers(self.module) if layer in within}

    def entries(self, methods: bool = False) -> list[list[str]]:
        """Return the layer and the method of each call that a change of the whole model goes round.

        With `methods`, those such as `generate` are among them, unless they may also update the weights.
        """
        if self.workload.module is None and not self.layers:
            return []
        if self.layers:
            called = outermost([layer for layer in self.allowed if has_forward(layer)])
            return [[self.allowed[layer], "forward"] for layer in called]
        return [
            [entry["layer"], entry["method"]]
            for entry in self.outline["entries"]
            if entry["method"] == "forward" or (methods and not entry["gradients"])
        ]

    @contextmanager
    def trying(self, apply: Callable[..., Handle], steps: Iterable[dict[str, Any]]) -> Iterator[None]:
        """Have these steps of a plan on for a while."""
        from ..runtime.stack import Stack

        stack = Stack(self.module, self.outline)
        for step in steps:
            stack.add(partial(apply, self.module, **step))
        with stack.held():
            yield


@dataclass(frozen=True)
class Proof:
    """What it takes to show that an optimisation ran."""

    step: Call
    """One step, with this optimisation and the earlier ones."""
    step_without: Call
    """One step with only the earlier ones."""
    site: Site
    options: Any
    targets: Sequence[Any]
    counted: Callable[[str], int]
    """The sum of its handles' `counts` of this name, so far."""

    def calls_of(self, layers: Iterable[Any]) -> int:
        """Run one step, and return how often these layers were called."""
        calls = []

        def count(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            calls.append(forward)
            return forward(*args, **kwargs)

        with watched_forwards((layer, count) for layer in layers):
            self.step()
        return len(calls)

    def rise_of(self, name: str) -> int:
        """Run one step, and return by how much it raised a count."""
        before = self.counted(name)
        self.step()
        return self.counted(name) - before


def has_forward(layer: Any) -> bool:
    """Return whether a layer can be called. A container cannot."""
    import torch

    return "forward" in vars(layer) or type(layer).forward is not torch.nn.Module.forward


def outermost(modules: Sequence[Any]) -> list[Any]:
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in dict.fromkeys(modules) if module not in inner]
