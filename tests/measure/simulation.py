"""Simulated clocks, driven through the real turn-taking and stopping rule."""

import math
import random
from dataclasses import replace

from fusebench.measure.turns import SequentialTest, take_rounds, take_turns


class Machine:
    """Steps with a bias per process, noise, slow drift and preemptions."""

    def __init__(
        self, seed, *, step_s=0.25, process_sd=0.008, noise=0.02, drift=0.0, outliers=0.0, load_s=0.0
    ):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.step_s, self.process_sd, self.noise = step_s, process_sd, noise
        self.drift, self.outliers, self.load_s = drift, outliers, load_s
        self.phase = self.rng.uniform(0, 2 * math.pi)

    def process(self, cost):
        """A fresh process; `cost` maps a step's number to its relative time."""
        bias = self.rng.gauss(0, self.process_sd)
        steps = iter(range(10**9))

        def step():
            wander = self.drift * (math.sin(self.phase + self.now / 5) + self.now / 30)
            seconds = (
                self.step_s * cost(next(steps)) * math.exp(bias + wander + self.rng.gauss(0, self.noise))
            )
            if self.rng.random() < self.outliers:
                seconds *= self.rng.uniform(1.2, 3)
            self.now += seconds
            return seconds

        return step

    def measure(self, settings, gain_pct=0.0, cost=None, turns_per_job=1):
        tally = SequentialTest(settings)

        def one_round(name, allowance, swapped):
            self.now += self.load_s
            baseline = self.process(lambda step: 1)
            variant = self.process(cost or (lambda step: 1 - gain_pct / 100))
            return take_turns(
                baseline, variant, replace(allowance, turns_per_job=turns_per_job), self.rng, lambda: self.now
            )

        list(take_rounds({"variant": tally}, one_round, self.rng))
        return tally
