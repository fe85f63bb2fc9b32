"""Calling a model with made-up inputs of the shapes and types that it was tuned on."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .outline import Outline

# A graph is captured in the second call with given shapes, and a compiler's own graphs in the third.
_CALLS = 3


def warm_up(module: nn.Module, outline: Outline, compiles: bool) -> None:
    """Make each call of the outline. The model's buffers and the random generators end as they began."""
    places = [(module.get_submodule(layer), name) for layer, name in outline["state"]]
    kept = [(layer, name, getattr(layer, name, None)) for layer, name in places]
    values = [None if tensor is None else tensor.clone() for *_, tensor in kept]
    devices = {weight.device for weight in module.parameters()} | {torch.device("cpu")}
    # Without graphs only torch.compile may do more in a later call, and one generation makes many.
    repeated = [
        one for one in outline["examples"] if len(devices) > 1 or (compiles and one["method"] != "generate")
    ]
    with ExitStack() as stack:
        for device in devices:
            own = [] if device.type == "cpu" else [device]
            stack.enter_context(torch.random.fork_rng(own, device_type=device.type))
        for example in outline["examples"] + repeated * (_CALLS - 1):
            layer = module.get_submodule(example["layer"])
            call = layer if example["method"] == "forward" else getattr(layer, example["method"])
            with torch.inference_mode(example["inference_mode"]), torch.no_grad(), ExitStack() as casts:
                for kind, dtype in example["autocast"].items():
                    casts.enter_context(torch.autocast(kind, getattr(torch, dtype)))
                call(*map(made_up, example["args"]), **made_up({"dict": example["kwargs"]}))
    with torch.no_grad():
        for (layer, name, tensor), value in zip(kept, values, strict=True):
            setattr(layer, name, None if tensor is None else tensor.copy_(value))


def made_up(described: dict[str, Any]) -> Any:
    """Return a value as the outline describes it. Ones serve as token ids, as masks and as numbers."""
    if "shape" in described:
        dtype = getattr(torch, described["dtype"])
        ones = torch.ones(described["shape"], dtype=dtype, device=described["device"])
        if order := described.get("order"):
            return torch.empty_permuted(ones.shape, order, dtype=dtype, device=ones.device).copy_(ones)
        return ones
    ((kind, value),) = described.items()
    if kind == "dict":
        return {key: made_up(item) for key, item in value.items()}
    return value if kind == "constant" else {"tuple": tuple, "list": list}[kind](map(made_up, value))
