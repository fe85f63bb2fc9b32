"""The order in memory of a convolution's output. Callers rely on it when they `view` the result."""

from torch import Tensor


def wants_channels_last(x: Tensor, axes: int, layout: str) -> bool:
    """`layout` is `contiguous`, `channels_last`, or `input` for the order that the input has."""
    if axes < 2 or x.dim() != axes + 2 or layout == "contiguous":
        return False
    return layout == "channels_last" or (x.stride(1) == 1 and not x.is_contiguous())
