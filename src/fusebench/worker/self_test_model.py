"""The tiny model of `fusebench doctor --self-test`. Run as a script, it does a few steps on a device."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

WIDTH = 256


class RmsNorm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Neither is a default, so that a kernel that ignores one gives another answer.
        self.weight = torch.nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.eps = 0.05

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        wide = hidden.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight).to(
            hidden.dtype
        )


def build(device: str, dtype: str = "float32") -> tuple[Callable[[], Any], torch.nn.Module]:
    torch.manual_seed(0)
    precision = getattr(torch, dtype)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), RmsNorm()).to(device, precision).eval()
    hidden = torch.randn(2, 64, WIDTH).to(device, precision)

    @torch.no_grad()
    def step() -> Any:
        # Transposed, since most of the inputs that real models give a norm are not contiguous.
        return model[1](model[0](hidden).transpose(0, 1))

    return step, model


def main(device: str) -> None:
    importlib.import_module("torch_npu").npu.set_device(device)
    step, _ = build(device)
    for _ in range(3):
        step().cpu()


if __name__ == "__main__":
    main(sys.argv[1])
