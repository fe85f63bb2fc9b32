"""Precisions by name, and seeded weights for models that run without a checkpoint."""

from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
RANDOM_WEIGHTS = "The weights are random, drawn from a seed: timings are real, but the output is not a video."


@torch.no_grad()
def draw_parameters(model: Any, seed: int) -> None:
    """Draw every parameter. Default initialisation hides faults: norm weights are 1, and some layers 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(noise * parameter[0].numel() ** -0.5)
        else:
            parameter.copy_(1 + 0.5 * noise if name.endswith("weight") else 0.1 * noise)
