"""A residual sum and the RMSNorm after it as one kernel, on an NPU.

The sum is written between layers, often in another block than the norm. So the layer that makes one of the
terms marks its output. Adding to that runs the kernel, and the norm hands over the result when it is given
the same sum. Any other call runs as the model wrote it.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..runtime.handle import Handle
from ..runtime.inline import FLOATS, is_a2_or_later, is_plain, learns, report, surround
from ..runtime.selecting import select

_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)


def apply(
    module: nn.Module, terms: Sequence[str], norms: Sequence[str], eps: float, weight: str = "weight"
) -> Handle:
    """The output of each of `terms` is added to something, and the sum goes to that one of `norms`."""
    handle = Handle()
    for term, norm in zip(select(module, terms), select(module, norms), strict=True):
        pair = _Pair(norm, eps, weight)
        surround(handle, term, pair.marked)
        surround(handle, norm, pair.normed)
        handle.assume([norm], "layers", "settings", "no wrapper")
        # A hook would be handed the marked output.
        handle.assume([term], "hooks")
    return handle


class _Pair:
    def __init__(self, norm: nn.Module, eps: float, weight: str) -> None:
        self._norm, self._eps, self._weight = norm, eps, weight
        self._ready: tuple[Tensor, int, Tensor] | str = "no sum came before it"

    def marked(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not is_plain(output) or output.requires_grad:
            self._ready = "npu_add_rms_norm has no backward pass"
            return output
        term = Tensor._make_subclass(_Term, output)
        term.plain, term.pair = output, self
        return term

    def added(self, a: Tensor, b: Tensor) -> Tensor | None:
        import torch_npu

        weight = getattr(self._norm, self._weight)
        if why := _objection(a, b, weight):
            self._ready = why
            return None
        # Tensors of inference mode do not count their writes, and the sum may be changed before the norm.
        with (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            torch.no_grad(),
        ):
            normed, _, total = torch_npu.npu_add_rms_norm(a, b, weight, epsilon=self._eps)
        self._ready = total, total._version, normed
        result: Tensor = total
        return result

    def normed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        ready, self._ready = self._ready, "no sum came before it"
        x = next(iter([*args, *kwargs.values()]))
        if not isinstance(ready, str) and x is ready[0] and x._version == ready[1]:
            report("add_rms_norm", (ready[2], lambda: forward(*args, **kwargs)))
            return ready[2]
        report("add_rms_norm", ready if isinstance(ready, str) else "the sum is changed before its norm")
        return forward(*args, **kwargs)


class _Term(Tensor):
    plain: Tensor
    pair: _Pair

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SUMS and len(args) == 2 and not kwargs:
            pair = next(argument.pair for argument in args if type(argument) is _Term)
            total = pair.added(
                *(argument.plain if type(argument) is _Term else argument for argument in args)
            )
            if total is not None:
                return total
        args, kwargs = tree_map_only(_Term, lambda tensor: tensor.plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _objection(a: Tensor, b: Tensor, weight: Tensor) -> str | None:
    if not (is_plain(a) and is_plain(b)) or a.shape != b.shape or a.shape[-1:] != weight.shape:
        return "the terms of its sum differ in shape"
    if a.device.type != "npu" or a.device != b.device or not is_a2_or_later(a.device):
        return "npu_add_rms_norm is used from the Atlas A2 on"
    if not a.dtype == b.dtype == weight.dtype or a.dtype not in FLOATS:
        return "npu_add_rms_norm takes both terms and the weight in one of fp32, fp16 and bf16"
    if not (a.numel() and a.dim() <= 8 and a.is_contiguous() and b.is_contiguous()):
        return "the terms of its sum are empty, not contiguous, or have over eight axes"
    return "npu_add_rms_norm has no backward pass" if learns(a, b, weight) else None
