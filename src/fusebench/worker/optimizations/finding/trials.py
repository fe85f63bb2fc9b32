"""Tries swaps beside the layers that they would replace, during a real step.

Each is judged where its layer is called, since the inputs of a large model's layers would not fit in memory
together. The step itself goes on with the original's output.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..runtime.unsupported import Unsupported
from .findings import Settings
from .flow import step_with
from .site import Site
from .swapping import swapped

NEVER_RUNS = "the step does not call it"
_MOST_SHAPES = 3
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3}
# By default, cuDNN and CANN round the operands of an fp32 convolution to about ten bits.
_FP32_TOLERANCES = {True: 1e-4, False: 2e-3}


@dataclass(frozen=True, eq=False)
class LayerSwap:
    layer: nn.Module
    settings: Settings
    forward: Callable[..., torch.Tensor]
    then: Callable[[torch.Tensor], torch.Tensor] = lambda output: output
    """What follows the layer in the model, if `forward` does that too."""


def in_each_layout(layer: nn.Module, forward: Callable[..., torch.Tensor]) -> list[LayerSwap]:
    """A convolution's output follows its input or its weight on a CPU and on CUDA, and neither on an NPU."""
    return [
        LayerSwap(layer, {} if layout == "input" else {"layout": layout}, partial(forward, layer, layout))
        for layout in ("input", "contiguous", "channels_last")
    ]


def tried(site: Site, swaps: Sequence[LayerSwap], drawn: bool = False) -> dict[nn.Module, Settings | str]:
    """Return for each layer the settings of its first swap that gives the same result, or why none does.

    With `drawn`, it must do so on drawn weights and inputs too: a weight of 0 or 1 hides its use.
    """
    trials: dict[nn.Module, _Trial] = {}
    busy: list[_Trial] = []
    for swap in swaps:
        trials.setdefault(swap.layer, _Trial(drawn, busy)).standing.append(swap)
    if trials:
        step_with(site, {layer: trial.around for layer, trial in trials.items()})
    return {layer: trial.outcome() for layer, trial in trials.items()}


class _Trial:
    def __init__(self, drawn: bool, busy: list["_Trial"]) -> None:
        self.standing: list[LayerSwap] = []
        self._drawn = drawn
        self._busy = busy
        self._shapes: set[object] = set()
        self._fault = ""

    def outcome(self) -> Settings | str:
        if not self.standing:
            return self._fault
        return self.standing[0].settings if self._shapes else NEVER_RUNS

    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = next(iter([*args, *kwargs.values()]), None)
        if self._busy or not self.standing:
            return forward(*args, **kwargs)
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
            self.standing, self._fault = [], "its input is not a plain tensor"
            return forward(*args, **kwargs)
        shape = (x.shape, x.stride(), x.dtype, len(args), tuple(kwargs))
        if shape in self._shapes or len(self._shapes) >= _MOST_SHAPES:
            return forward(*args, **kwargs)
        self._shapes.add(shape)
        before = x.detach().clone()
        output = forward(*args, **kwargs)

        def call_with(given: torch.Tensor, function: Callable[..., Any]) -> Any:
            if args:
                return function(given, *args[1:], **kwargs)
            return function(**{**kwargs, next(iter(kwargs)): given})

        self._busy.append(self)
        try:
            if not ((x == before) | before.isnan()).all():
                self.standing, self._fault = [], "it changes its input"
            del before
            self._judge(partial(call_with, x), x, output, "real")
            if self._drawn and self.standing:
                with _drawn_weights(self.standing[0].layer), torch.no_grad():
                    other = torch.empty_like(x).copy_(draw(x.shape))
                    self._judge(partial(call_with, other), other, call_with(other, forward), "drawn")
        finally:
            self._busy.pop()
        return output

    def _judge(self, call: Callable[[Any], Any], x: torch.Tensor, output: Any, inputs: str) -> None:
        faults = {
            swap: _fault(partial(call, swap.forward), swap, x, output, inputs) for swap in self.standing
        }
        self.standing = [swap for swap, fault in faults.items() if not fault]
        self._fault = next(filter(None, faults.values()), self._fault)


def _fault(
    run: Callable[[], torch.Tensor], swap: LayerSwap, x: torch.Tensor, output: Any, inputs: str
) -> str:
    if not isinstance(output, torch.Tensor):
        return "it does not return one tensor"
    try:
        # Activation checkpointing would count what is saved here, and miss it when the layer runs again.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor):
            actual, expected = run().detach(), swap.then(output).detach()
    except Unsupported as error:
        return str(error)
    except Exception as error:
        return f"the swap fails on its {inputs} input ({str(error).strip().partition(chr(10))[0][:160]})"
    if actual.shape != expected.shape or not error_of(actual, expected) <= _tolerance(x, expected):
        return f"on {inputs} inputs the swap gives other values"
    if actual.dtype != expected.dtype:
        return f"the swap gives {actual.dtype} in place of {expected.dtype}"
    strides = zip(expected.shape, actual.stride(), expected.stride(), strict=True)
    if expected.numel() and any(size > 1 and ours != theirs for size, ours, theirs in strides):
        return "the swap's output lies in memory in another order"
    return ""


def _tolerance(x: torch.Tensor, output: torch.Tensor) -> float:
    dtypes = [x.dtype, output.dtype]
    if torch.is_autocast_enabled(x.device.type):
        dtypes.append(torch.get_autocast_dtype(x.device.type))
    return max(_TOLERANCES.get(dtype, _FP32_TOLERANCES[x.device.type == "cpu"]) for dtype in dtypes)


def agree(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    """Tell whether two outputs have the same shapes, and the same values but for rounding."""
    return len(actual) == len(expected) and all(
        ours.shape == theirs.shape and error_of(ours, theirs) <= _tolerance(ours, theirs)
        for ours, theirs in zip(actual, expected, strict=True)
    )


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative L2 error. It is not finite if only one of the two has a NaN or an infinity."""
    actual, expected = actual.float(), expected.float()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = float((actual - expected).masked_fill_(same, 0).norm())
    return difference and difference / max(float(expected.nan_to_num(0, 0, 0).norm()), 1e-30)


def draw(shape: Sequence[int], seed: int = 0) -> torch.Tensor:
    """Draw values that are the same on every device, without moving the model's generator."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed), device="cpu")


def _drawn_weights(block: nn.Module) -> AbstractContextManager[None]:
    owned = [(layer, name, getattr(layer, name)) for layer in block.modules() for name in layer._parameters]
    changes = []
    for seed, (layer, name, weight) in enumerate(owned, 1):
        if weight is not None and weight.is_floating_point() and weight.numel():
            values = draw(weight.shape, seed) * (weight[0].numel() ** -0.5 if weight.dim() else 1)
            changes.append((layer, name, nn.Parameter(torch.empty_like(weight).copy_(values), False)))
    return swapped(changes)
