"""How the runtimes round a layer to int8, and the same rounding in torch, to measure its error."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.fingerprint import processor
from ..runtime.handle import Call
from .swapping import swapped

_LEAST_PEAK = 1e-5


def weight_bits() -> int:
    """Return how many bits a weight may use. Without VNNI, x86 sums in 16 bits, which can saturate."""
    machine, instructions = processor()
    return 7 if machine == "x86_64" and not any("vnni" in name for name in instructions) else 8


def channel_peaks(values: Tensor) -> Tensor:
    return values.abs().reshape(-1, values.shape[-1]).amax(0)


@dataclass(frozen=True)
class Rounding:
    """Each row of a weight has its own scale."""

    smoothing: float
    """SmoothQuant's exponent, by which the outliers of a linear layer's input move to the weight."""
    per_token: bool = False
    """Each token of an input has its own scale."""
    outliers_only: bool = False
    """Channels below the mean are not smoothed. One that is quiet in the samples may be loud later."""

    def divisors(self, input_peaks: Tensor, weight_peaks: Tensor) -> Tensor:
        """Return what each channel of the input is divided by, and of the weight multiplied by."""
        inputs = input_peaks.clamp_min(self.outliers_only * input_peaks.mean() + _LEAST_PEAK)
        return inputs**self.smoothing / weight_peaks.clamp_min(_LEAST_PEAK) ** (1 - self.smoothing)

    def imitate(self, layer: Any, forward: Call, /, given: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Make a layer's call in torch, with the input and the weight rounded."""
        weight = layer.weight.detach()
        if weight.dim() == 2:
            divisors = self.divisors(channel_peaks(given), channel_peaks(weight))
            given, weight = given / divisors, weight * divisors
        sizes = _positive(given.abs().amax(-1, keepdim=True)) if self.per_token else given.new_ones(())
        lowest, highest = (given / sizes).aminmax()
        step = sizes * (highest.clamp_min(0) - lowest.clamp_max(0)) / 255
        steps = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True) / (
            2 ** (weight_bits() - 1) - 1
        )
        with swapped([(layer, "weight", _rounded(weight, steps))]):
            return forward(_rounded(given, step), *args, **kwargs)


def _rounded(values: Tensor, step: Tensor) -> Tensor:
    step = _positive(step)
    return (values / step).round() * step


def _positive(values: Tensor) -> Tensor:
    return values.clamp_min(torch.finfo(values.dtype).tiny)
