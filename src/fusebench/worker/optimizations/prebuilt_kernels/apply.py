"""Have torch_npu use CANN's prebuilt kernels. It holds for the whole process."""

import torch

from ..runtime.handle import Handle


def apply(module: object) -> Handle:
    torch.get_device_module("npu").set_compile_mode(jit_compile=False)
    return Handle()
