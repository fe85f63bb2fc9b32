"""Set how many threads torch computes with. It holds for the whole process."""

import torch

from ..runtime.handle import Handle


def apply(module: object, count: int) -> Handle:
    torch.set_num_threads(count)
    return Handle()
