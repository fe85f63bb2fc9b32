"""Chooses the steps in which a denoiser is called, and the weights that give its output in the others.

The weights are a least-squares fit to recorded generations. So they suit a model that predicts noise, a clean
sample or a velocity alike, and need to know nothing of the scheduler. A recording is only the mean products
of all latents and outputs with each other, from which any fit and its error follow without the model.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from .apply import CALLS_KEPT, Step

Vector = NDArray[np.floating[Any]]

# Relative to each term's mean square. With less, the weights magnify the errors of earlier extrapolations.
_RIDGE = 1e-4
# Guesses of how much an error in the first step's latents has grown by the last step.
_GROWTHS = (2, 12)
# Another seed or prompt may move the latents this much further than the recorded ones.
_MOVE_FACTOR, _MOVE_MARGIN = 2, 0.02


class Recording(TypedDict):
    timesteps: list[float]
    moves: list[float]
    products: list[list[float]]
    """Rows 2n and 2n + 1 are those of the latents and of the output in step n."""
    mean_squares: list[float]
    ends: list[float]
    """Elements of the latents in the last step."""


def schedules_of(recording: Recording, calls: int) -> list[list[Step]]:
    """Return the schedules that are worth running: evenly spaced calls, and those of the least error."""
    products, ridge = np.array(recording["products"]), _RIDGE * np.array(recording["mean_squares"]) + 1e-30
    even = tuple(at * len(recording["timesteps"]) // calls for at in range(calls))
    fits = [_Fits(products, ridge, growth) for growth in _GROWTHS]
    placed = dict.fromkeys([even, *(fit.improved(even) for fit in fits)])
    return [_schedule(recording, fits[0], computed) for computed in placed]


def _schedule(recording: Recording, fits: "_Fits", computed: tuple[int, ...]) -> list[Step]:
    schedule: list[Step] = []
    for step, (timestep, move) in enumerate(zip(recording["timesteps"], recording["moves"], strict=True)):
        earlier = [at for at in computed if at < step][-CALLS_KEPT:]
        weights = [] if step in computed else fits.output(step, earlier)[0].tolist()
        furthest_move = _MOVE_FACTOR * move + _MOVE_MARGIN
        schedule.append({"timestep": timestep, "furthest_move": furthest_move, "weights": weights})
    return schedule


class _Fits:
    def __init__(self, products: Vector, ridge: Vector, growth: float) -> None:
        self._products, self._ridge, self._steps = products, ridge, len(products) // 2
        # How much of a step's output goes into the next latents. The last step is taken as the one before.
        effects = [abs(self._fit([2 * at, 2 * at + 1], 2 * at + 2)[0][1]) for at in range(self._steps - 1)]
        effects = [*effects, effects[-1]] if any(effects) else [1.0] * self._steps
        self._effects = np.geomspace(growth, 1, self._steps) * effects
        self._error_after = cache(self._error_between)

    def _fit(self, terms: list[int], target: int) -> tuple[Vector, Vector]:
        """Return the weights of the terms, and what is left of the target, as weights of all rows."""
        among = self._products[np.ix_(terms, terms)]
        ridge = np.diag(self._ridge[terms])
        weights, left = (
            np.linalg.solve(among + ridge, self._products[terms, target]),
            np.zeros(2 * self._steps),
        )
        left[target], left[terms] = 1, -weights
        return weights, left

    def output(self, step: int, computed: Sequence[int]) -> tuple[Vector, Vector]:
        return self._fit([*(row for at in computed for row in (2 * at, 2 * at + 1)), 2 * step], 2 * step + 1)

    def _error_between(self, computed: tuple[int, ...], end: int) -> float:
        """Return the mean square of what the steps from the last call to `end` wrongly add to the latents."""
        added = np.zeros(2 * self._steps)
        for step in range(computed[-1] + 1, end):
            added += self._effects[step] * self.output(step, computed)[1]
        return float(added @ self._products @ added)

    def _error(self, computed: tuple[int, ...]) -> float:
        ends = enumerate((*computed[1:], self._steps), 1)
        return sum(self._error_after(computed[:count][-CALLS_KEPT:], end) for count, end in ends)

    def improved(self, best: tuple[int, ...]) -> tuple[int, ...]:
        """Move the calls for as long as that lowers the error."""
        while (better := min([best, *self._moved(best)], key=self._error)) != best:
            best = better
        return best

    def _moved(self, computed: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Move one call by a step, alone or with all later ones. The first step is always computed."""
        for first in range(1, len(computed)):
            for end in dict.fromkeys((first + 1, len(computed))):
                for by in (-1, 1):
                    moved = (*computed[:first], *(at + by for at in computed[first:end]), *computed[end:])
                    if len(set(moved)) == len(moved) and moved[-1] < self._steps:
                        yield moved
