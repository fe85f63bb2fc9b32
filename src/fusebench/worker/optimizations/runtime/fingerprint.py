"""Takes a fingerprint of all that a call of a model computes with."""

import hashlib
import json
import platform
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .handle import Call
from .shapes import Form, at_sizes
from .structure import CONSTANTS, Structure, split
from .unsupported import Unsupported


def fingerprint(call: Call, inputs: Structure, form: Form) -> tuple[str, Structure]:
    """Make the call on made-up inputs. Return a digest of its operations and weights, and its output's form.

    Compiled code has the model's code, settings and weights built in. A change to any of them shows here.
    """
    tensors = at_sizes(form, inputs).example()
    (args, kwargs), recorder = inputs.filled(tensors), _Recorder(tensors)
    devices = list({tensor.device for tensor in tensors if not tensor.is_cpu})
    with torch.random.fork_rng(devices), torch.no_grad(), recorder:
        output = call(*args, **kwargs)
    if not all(torch.equal(tensor, torch.ones_like(tensor)) for tensor in tensors):
        raise Unsupported("it writes to its inputs")
    recorder.digest.update(json.dumps(form, sort_keys=True).encode())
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
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        if not isinstance(value, Tensor):
            return value if isinstance(value, (*CONSTANTS, slice)) else type(value).__name__
        if value not in self._numbers:
            # It was there before the call, as a weight is.
            dense = value.detach().to_dense() if value.is_mkldnn else value.detach()
            content = dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            self._numbers[value] = value.shape, value.dtype, hashlib.sha256(content.data).hexdigest()
        return self._numbers[value]


@cache
def processor() -> tuple[str, list[str]]:
    """Return the instructions that this processor has, for which code may be built."""
    listed = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    used = ("avx", "amx", "fma", "f16c", "bmi", "sse", "asimd", "sve", "bf16", "i8mm")
    return platform.machine(), sorted(
        flag for flag in (listed[1] if listed else "").split() if flag.startswith(used)
    )
