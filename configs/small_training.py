"""A model with its loss, its optimiser and its data, as kind train takes them."""

from typing import Any

import torch
from torch import distributed, nn


def build(device: str, width: int = 512, batch: int = 64) -> dict[str, Any]:
    blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(6)]
    model = nn.Sequential(*blocks, nn.Linear(width, 10)).to(device)
    # Every rank starts from the same weights, and has data of its own.
    data = torch.Generator().manual_seed(distributed.get_rank() if distributed.is_initialized() else 0)
    inputs = torch.randn(8, batch, width, generator=data).to(device)
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4),
        "loss": lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        "batches": [(rows, rows[:, :10].argmax(1)) for rows in inputs],
    }
