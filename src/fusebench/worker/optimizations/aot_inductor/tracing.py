"""Describes a call of a model, and takes a fingerprint of all that it computes with."""

import hashlib
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.handle import Call
from ..runtime.unsupported import Unsupported

_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device, type(None))


@dataclass(frozen=True)
class Structure:
    """Some values with their tensors taken out."""

    spec: TreeSpec
    leaves: tuple[Any, ...]
    """A constant with its type, or a tensor's shape, type and device."""

    def filled(self, tensors: Any) -> Any:
        given = iter(tensors)
        return tree_unflatten([next(given) if len(leaf) == 3 else leaf[0] for leaf in self.leaves], self.spec)

    def example(self) -> list[Tensor]:
        """Make up its tensors. Ones serve as token ids, as masks and as numbers."""
        described = (leaf for leaf in self.leaves if len(leaf) == 3)
        return [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in described]


def split(values: Any) -> tuple[Structure, list[Tensor]]:
    """Raises Unsupported for a value that is neither a tensor nor a constant, such as a cache."""
    leaves, spec = tree_flatten(values)
    described: list[tuple[Any, ...]] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            described.append((tuple(leaf.shape), leaf.dtype, leaf.device))
        elif isinstance(leaf, _CONSTANTS):
            described.append((leaf, type(leaf)))
        else:
            raise Unsupported(f"its call takes or returns a {type(leaf).__name__}, which cannot be exported")
    return Structure(spec, tuple(described)), [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def name_of(inputs: Structure) -> str:
    """Name the inputs' shapes and constants, and the autocast that is in force, alike in every process."""
    casts = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    leaves = [(*leaf[:2], leaf[2].type) if len(leaf) == 3 else leaf for leaf in inputs.leaves]
    return hashlib.sha256(repr((inputs.spec, leaves, casts)).encode()).hexdigest()[:16]


def fingerprint(call: Call, inputs: Structure) -> tuple[str, Structure]:
    """Make the call on made-up inputs. Return a digest of its operations and weights, and its output's form.

    Compiled code has the model's code, settings and weights built in. A change to any of them shows here.
    """
    tensors = inputs.example()
    (args, kwargs), recorder = inputs.filled(tensors), _Recorder(tensors)
    devices = list({tensor.device for tensor in tensors if not tensor.is_cpu})
    with torch.random.fork_rng(devices), torch.no_grad(), recorder:
        output = call(*args, **kwargs)
    if not all(torch.equal(tensor, torch.ones_like(tensor)) for tensor in tensors):
        raise Unsupported("it writes to its inputs")
    cards = [torch.cuda.get_device_capability(device) for device in devices]
    recorder.digest.update(repr((torch.__version__, _processor(), cards, name_of(inputs))).encode())
    return recorder.digest.hexdigest()[:32], split(output)[0]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._count = len(inputs)
        self._numbers = WeakIdKeyDictionary({tensor: number for number, tensor in enumerate(inputs)})

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        described = [self._describe(leaf) for leaf in tree_leaves((args, kwargs))]
        output = function(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        # Asking for a shape or a type computes nothing, and libraries cache such answers.
        if made or output is None:
            self.digest.update(repr((getattr(function, "__name__", ""), list(kwargs), described)).encode())
        for tensor in made:
            self._numbers[tensor], self._count = self._count, self._count + 1
        return output

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if isinstance(value, (*_CONSTANTS, slice)) else type(value).__name__
        if value not in self._numbers:
            # It was there before the call, as a weight is.
            dense = value.detach().to_dense() if value.is_mkldnn else value.detach()
            content = dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            self._numbers[value] = value.shape, value.dtype, hashlib.sha256(content.data).hexdigest()
        return self._numbers[value]


@cache
def _processor() -> tuple[str, list[str]]:
    """The code is built for all the instructions that this processor has."""
    listed = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    used = ("avx", "amx", "fma", "f16c", "bmi", "sse", "asimd", "sve", "bf16", "i8mm")
    return platform.machine(), sorted(
        flag for flag in (listed[1] if listed else "").split() if flag.startswith(used)
    )
