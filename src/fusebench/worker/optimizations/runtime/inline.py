"""What the entries share that fuse code written between layers. Each decides call by call whether it can."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .handle import Handle
from .tracing import is_traced

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Relative L2. Two orders of rounding stay well within these, and a wrong formula does not.
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FP32_TOLERANCE = 1e-4

Outcome = tuple[Tensor, Callable[[], Tensor]] | str
"""A fused result, with a way to get the original code's. Or why the original code ran."""

listeners: list[Callable[[str, Outcome], None]] = []
"""Each is told the kind and the outcome of every call. Add one to see what is fused."""


def report(kind: str, outcome: Outcome) -> None:
    for listener in listeners:
        listener(kind, outcome)


def surround(handle: Handle, layer: nn.Module, around: Callable[..., Any]) -> None:
    """Make the layer's calls `around(forward, *args, **kwargs)`. A compiler sees the original code."""
    handle.wrap(layer, lambda forward: partial(_call, around, forward))


def _call(around: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_traced():
        return forward(*args, **kwargs)
    return around(forward, *args, **kwargs)


def agree(actual: Tensor, expected: Tensor, *computed_in: torch.dtype) -> bool:
    if actual.shape != expected.shape:
        return False
    tolerance = max(_TOLERANCES.get(dtype, _FP32_TOLERANCE) for dtype in (expected.dtype, *computed_in))
    expected = expected.detach().float()
    return bool((actual.detach().float() - expected).norm() <= tolerance * expected.norm())


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def learns(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_capturing(device: torch.device) -> bool:
    """While a graph is being captured, no value may be read back from the device."""
    return device.type in ("cuda", "npu") and bool(getattr(torch, device.type).is_current_stream_capturing())


@cache
def is_a2_or_later(device: torch.device) -> bool:
    """A plain Ascend910B is of the first generation; the A2's names end in a digit."""
    import torch_npu

    return bool(re.match(r"Ascend(910B\d|910_9|95)", torch_npu.npu.get_device_name(device.index)))
