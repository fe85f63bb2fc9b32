"""The time that advice may promise. Each microsecond of the critical path is handed out once."""

from typing import NamedTuple

import numpy as np

from fusebench.profiles.intervals import Cover, split
from fusebench.profiles.tables import Array, Table, end_ns


class Segments(NamedTuple):
    """Parts of the critical path in nanoseconds, each with the kind of the piece that it lies in."""

    starts: Array
    ends: Array
    kinds: Array

    @classmethod
    def of(cls, path: Table) -> "Segments":
        return cls(path.start_ns.to_numpy(), end_ns(path), path.kind.to_numpy())

    @property
    def length_us(self) -> float:
        return float((self.ends - self.starts).sum()) / 1000

    @property
    def cover(self) -> Cover:
        return Cover(self.starts, self.ends)

    def select(self, rows: Array) -> "Segments":
        return Segments(*(column[rows] for column in self))

    def partition(self, by: Cover) -> tuple["Segments", "Segments"]:
        """Return the parts that lie within `by`, and the others."""
        rows, starts, ends = split(self.starts, self.ends, np.concatenate([by.starts, by.ends]))
        pieces, within = Segments(starts, ends, self.kinds[rows]), by.within(starts, ends) > 0
        return pieces.select(within), pieces.select(~within)


def at_least(cover: Cover, length_us: float) -> Cover:
    long = cover.ends - cover.starts >= 1000 * length_us
    return Cover(cover.starts[long], cover.ends[long])


class Budget:
    """Rules draw on it in turn, the most specific first."""

    def __init__(self, kernel_us: Array, spans: Table | None, free_us: float, idle: Segments | None) -> None:
        """Start with all of the path unclaimed.

        `spans` are the kernels' times, if any of them run side by side.
        """
        self.kernel_us = kernel_us.copy()
        """Each kernel's time on the path that nobody was promised yet."""
        self.explained = np.zeros(len(kernel_us), bool)
        """A kernel gets one diagnosis."""
        self.free_us = free_us
        self.idle = idle
        """When the free time that is left lies, if the capture tells."""
        self._spans = spans

    def alone_us(self, rows: Array) -> float:
        """Return the time that only these kernels cover.

        Without them, those beside them would bound the step.
        """
        if self._spans is None:
            return np.inf
        return Cover.of(self._spans).length_us - Cover.of(self._spans.drop(rows)).length_us

    def take_kernels(self, rows: Array, fraction: Array | float = 1) -> float:
        """Claim and return the gain if each of these kernels lost `fraction` of its time."""
        gains = self.kernel_us[rows] * np.clip(fraction, 0, 1)
        self.kernel_us[rows] -= gains
        self.explained[rows] = True
        return min(float(gains.sum()), self.alone_us(rows)) if gains.any() else 0.0

    def idle_during(self, spans: Cover) -> float:
        if self.idle is None:
            return 0.0
        return min(float(spans.within(self.idle.starts, self.idle.ends).sum()) / 1000, self.free_us)

    def take_idle(self, spans: Cover, most_us: float = np.inf) -> float:
        gain = min(self.idle_during(spans), most_us)
        if self.idle is not None and gain:
            self.idle = self.idle.partition(spans)[1]
        return self.take_free(gain)

    def take_free(self, most_us: float) -> float:
        gain = max(min(most_us, self.free_us), 0.0)
        self.free_us -= gain
        return gain
