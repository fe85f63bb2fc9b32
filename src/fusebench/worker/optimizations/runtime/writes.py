"""Making every write to a weight show in its version counter.

torch counts writes in `Tensor._version`, but for three kinds: those through `.data`, those to a tensor
made under inference mode, and those of a fused optimiser. Comparing values would cost as much as a step.
A subclass of Parameter could report them, but torch.compile refuses one, and the optimisers slow down.
"""

import inspect
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim.optimizer import register_optimizer_step_post_hook

_counted: Counter[int] = Counter()


def count_writes(owner: object, tensors: Sequence[Tensor]) -> None:
    """Count all writes to these tensors for as long as `owner`, which must hold them, lives."""
    _install()
    for tensor in tensors:
        if tensor.is_inference():
            _give_counter(tensor)
    ids = Counter(map(id, tensors))
    _counted.update(ids)
    weakref.finalize(owner, _counted.__isub__, ids)


def _give_counter(tensor: Tensor) -> None:
    """Turn a tensor of inference mode into an ordinary one, with the same identity and the same memory."""
    with torch.inference_mode(False), torch.no_grad():
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            ordinary = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
        else:
            ordinary = tensor.clone()
        if isinstance(tensor, nn.Parameter):
            ordinary = nn.Parameter(ordinary, tensor.requires_grad)
    vars(ordinary).update(vars(tensor))
    try:
        torch.utils.swap_tensors(tensor, ordinary)
    except RuntimeError as error:
        raise RuntimeError(
            "Changes to this model's weights cannot be followed. Load it outside torch.inference_mode()."
        ) from error


class _Data(property):
    # Tensor subclasses tell by this which attribute is being read.
    __name__ = "data"


@cache
def _install() -> None:
    """Let `.data` of a counted tensor share its counter, as `detach()` does. Other tensors are as before."""
    plain = inspect.getattr_static(Tensor, "data")

    def read(tensor: Tensor) -> Any:
        return tensor.detach() if id(tensor) in _counted else plain.__get__(tensor)

    def write(tensor: Tensor, value: Tensor) -> None:
        # `Module.to` assigns each weight to itself where it has nothing to change.
        if id(tensor) in _counted and value is not tensor:
            increment_version(tensor)
        plain.__set__(tensor, value)

    def after_update(optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups if _counted else ():
            increment_version([weight for weight in group["params"] if id(weight) in _counted])

    Tensor.data = _Data(read, write)  # type: ignore[assignment]
    register_optimizer_step_post_hook(after_update)
