"""Enters a model in each way that a program can."""

import copy
import random
import threading

import layers
import torch
from layers import Writer
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x)

    def encode(self, rows):
        with torch.inference_mode():
            return [self.forward(rows[:size]) for size in range(1, len(rows) + 1)]


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def decode(self, x):
        return self.second(self.first(x))


class App:
    def __init__(self):
        self.parts = {"codec": Codec()}


layers.SCALE = 2
random.seed(1)
torch.manual_seed(1)
encoder, writer, app = Encoder(), Writer(), App()
twin, locked, student = copy.deepcopy(encoder), Encoder(), nn.Linear(8, 1)
scripted = torch.jit.script(Encoder())
locked.lock = threading.Lock()
twin.to(torch.float64)
data = torch.randn(100_000, 8)

encoder.encode(data[:400])
writer.generate(torch.tensor([[1, 2]]), steps=3)
with torch.no_grad():
    with torch.autocast("cpu", torch.bfloat16):
        app.parts["codec"].decode(data[:2])
    twin(data[:3].double())
    locked(data[:4])
    scripted(data[:4])
nn.MSELoss()(student(data[:5]), torch.zeros(5, 1)).backward()
print(random.random(), torch.rand(1).item())
