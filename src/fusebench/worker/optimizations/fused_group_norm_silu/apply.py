"""GroupNorm and the SiLU after it: one kernel on an NPU, and elsewhere one buffer for the two."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..runtime.handle import Handle
from ..runtime.selecting import select
from ..runtime.tracing import is_traced

_NPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def apply(module: nn.Module, layers: Sequence[str]) -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        handle.replace(layer, partial(forward, layer, partial(type(layer).forward, layer)))
        # A hook could keep the norm's output, which is computed only when it is read.
        handle.assume([layer], "no hooks")
    return handle


def forward(layer: Any, original: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = args or kwargs.values()
    # A compiler fuses the two by itself.
    if is_traced() or obstacle(layer, x):
        return original(x)
    if x.device.type == "npu":
        import torch_npu

        # The weight may be wider than the input, but not narrower.
        weight, bias = (
            held if held is None or held.dtype == x.dtype else held.float()
            for held in (layer.weight, layer.bias)
        )
        y = torch_npu.npu_group_norm_silu(x, weight, bias, layer.num_groups, eps=layer.eps)[0]
    else:
        y = nn.functional.silu(original(x), inplace=True)
    early = y.as_subclass(Early)
    early.activated, early.normed, early.recompute = y, None, partial(original, x)
    output: Tensor = early
    return output


def obstacle(layer: Any, x: Tensor) -> str | None:
    learning = x.requires_grad or any(held.requires_grad for held in layer.parameters())
    if learning and torch.is_grad_enabled():
        return "the fused form has no backward pass, and the step does not turn gradients off"
    if x.device.type == "npu" and not (
        x.dtype in _NPU_DTYPES and x.dim() <= 8 and x.numel() and layer.eps > 0
    ):
        return "npu_group_norm_silu takes up to 8 axes of fp32, fp16 or bf16, and an epsilon above 0"
    return None


class Early(Tensor):
    """What the norm returns. SiLU, as a layer or as a function, finds its work done.

    Any other use gets the norm's own values, so a path that was never tested is slower, but right.
    """

    activated: Tensor
    normed: Tensor | None
    recompute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.silu and args[0].normed is None:
            early = args[0]
            if kwargs.get("inplace"):
                early.normed = early.activated
            if early.activated is not None:
                # Handed out once, since its new owner may overwrite it.
                activated, early.activated = early.activated, None
                return activated
        args, kwargs = tree_map_only(Early, Early._plain, (args, kwargs))
        return func(*args, **kwargs)

    def _plain(self) -> Tensor:
        if self.normed is None:
            self.normed = self.recompute()
        return self.normed
