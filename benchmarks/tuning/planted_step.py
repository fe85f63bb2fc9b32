"""A NumPy step of about 20 ms, whose work depends on which variables are set."""

import math
import os

import numpy as np

# What each leaves of the work. B and C do the same job, and D costs more than it saves.
LEFT = {"A": 0.85, "B": 0.93, "C": 0.9, "D": 1.06, "WRONG": 0.5}
# With these the space is too large to try whole.
MORE = {"E": 0.95, "F": 1.1, "G": 1.04}


def work_left(names):
    return math.prod((LEFT | MORE).get(name, 1) for name in names if name != "B" or "C" not in names)


def build(device):
    x = np.random.default_rng(0).random((96, 96))
    repeats = round(400 * work_left([name for name in LEFT | MORE if name in os.environ]))

    def step():
        for _ in range(repeats):
            y = x @ x
        return y * (1.01 if "WRONG" in os.environ else 1)

    return step
