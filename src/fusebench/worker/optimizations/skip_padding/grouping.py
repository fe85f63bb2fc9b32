"""Chooses which rows of a padded batch run together."""

from collections.abc import Sequence
from itertools import groupby

# Libraries prepare a kernel for each new shape, so there should be few.
_WIDTH_STEP = 4

Group = tuple[list[int], int]
"""The numbers of some rows, and the length that they are cut to."""


def grouped(lengths: Sequence[int], padded_length: int, call_tokens: float) -> list[Group]:
    """Return the groups that cost least, where a call costs its tokens and `call_tokens` more.

    The best groups are runs of the sorted rows, so dynamic programming finds them.
    """
    widths = [min(padded_length, -(-length // _WIDTH_STEP) * _WIDTH_STEP) for length in lengths]
    order = sorted(range(len(lengths)), key=widths.__getitem__)
    best: dict[int, tuple[float, int]] = {0: (0.0, 0)}
    end = 0
    for width, rows in groupby(order, widths.__getitem__):
        end += len(list(rows))
        best[end] = min(
            (cost + call_tokens + (end - start) * width, start) for start, (cost, _) in best.items()
        )
    groups = []
    while end:
        start = best[end][1]
        groups.append((order[start:end], widths[order[end - 1]]))
        end = start
    return groups
