"""Two models, which each waste time unless a recipe sets `hurry` on them."""

import sys
import time
from pathlib import Path

import torch
from torch import nn


class Slow(nn.Module):
    def __init__(self, wait_s):
        super().__init__()
        self.linear, self.wait_s, self.hurry = nn.Linear(8, 8), wait_s, False

    def forward(self, x):
        time.sleep(self.wait_s / (4 if self.hurry else 1))
        return self.linear(x)


def main():
    torch.manual_seed(0)
    ranker, embedder = Slow(0.01).eval(), Slow(0.02).eval()
    with Path(sys.argv[1]).open("w") as out, torch.no_grad():
        for rows in (1, 2, 3, 2, 1, 3):
            x = embedder(torch.full((rows, 8), 0.7654321))
            print(ranker(x).sum().item(), embedder.hurry, ranker.hurry, file=out)


if __name__ == "__main__":
    main()
