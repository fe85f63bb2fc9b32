"""Sweeps over intervals of time, in whole nanoseconds."""

import numpy as np

from fusebench.profiles.tables import Array, Table, end_ns


def disjoint_parts(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return each interval less what those that began earlier cover. The pieces share no instant."""
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(ends[order])
    own_starts, own_ends = np.empty_like(starts), np.empty_like(ends)
    own_starts[order] = np.maximum(starts[order], np.concatenate([starts[order][:1], reach[:-1]]))
    own_ends[order] = reach
    return own_starts, own_ends


def split(starts: Array, ends: Array, cuts: Array) -> tuple[Array, Array, Array]:
    """Cut intervals that share no instant. Returns each piece's interval, start and end, in order of time."""
    filled = np.flatnonzero(ends > starts)
    filled = filled[np.argsort(starts[filled], kind="stable")]
    if not len(filled):
        return filled, starts[filled], ends[filled]
    edges = np.unique(np.concatenate([starts[filled], ends[filled], cuts]))
    at = np.searchsorted(starts[filled], edges[:-1], "right") - 1
    inside = (at >= 0) & (edges[:-1] < ends[filled][at])
    return filled[at[inside]], edges[:-1][inside], edges[1:][inside]


class Cover:
    """The union of some intervals."""

    def __init__(self, starts: Array, ends: Array) -> None:
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        opens = np.ones(len(starts), bool)
        opens[1:] = starts[1:] > reach[:-1]
        self.starts, self.ends = starts[opens], reach[np.roll(opens, -1)]
        self._before = np.concatenate([[0], np.cumsum(self.ends - self.starts)])

    @classmethod
    def of(cls, table: Table) -> "Cover":
        return cls(table.start_ns.to_numpy(), end_ns(table))

    @property
    def length_us(self) -> float:
        return float(self._before[-1]) / 1000

    def within(self, starts: Array, ends: Array) -> Array:
        """Return the nanoseconds of each interval that are covered."""
        covered: Array = self._until(ends) - self._until(starts)
        return covered

    def overlap(self, table: Table) -> Array:
        """Return the nanoseconds of each row that are covered."""
        return self.within(table.start_ns.to_numpy(), end_ns(table))

    def covers(self, times: Array) -> Array:
        return self.within(times, times + 1) > 0

    def _until(self, times: Array) -> Array:
        if not len(self.starts):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self.starts, times, "right")
        ahead = np.where(begun > 0, np.maximum(self.ends[begun - 1] - times, 0), 0)
        covered: Array = self._before[begun] - ahead
        return covered
