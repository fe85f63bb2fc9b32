"""Allow or forbid the NPU's own layouts. It holds for the whole process."""

import torch

from ..runtime.handle import Handle


def apply(module: object, allowed: bool) -> Handle:
    torch.get_device_module("npu").config.allow_internal_format = allowed
    return Handle()


def are_allowed() -> bool:
    import torch_npu

    # torch.npu.config can be written, but not read.
    return bool(torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable")
