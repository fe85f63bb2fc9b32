"""Classes that lie beside the scripts."""

import torch
from torch import nn

SCALE = 1


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)

    def forward(self, ids):
        return self.head(self.embed(ids))

    @torch.no_grad()
    def generate(self, ids, **options):
        for _ in range(options.pop("steps")):
            ids = torch.cat([ids, self(ids)[:, -1:].argmax(-1)], 1)
        return ids * SCALE
