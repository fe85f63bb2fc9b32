"""Finding patterns in the order of a stream's kernels."""

import math
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fusebench.profiles import names
from fusebench.profiles.advice.labels import bare, dimensions
from fusebench.profiles.tables import Array, Table, end_ns, mapped

# Each operator's part in a pattern, as one letter. Ascend's types and aten's names, in lower case.
_ROLES = {
    "P": "pows|pow|square",
    "R": "reducemeand?|mean",
    "A": "adds?",
    "Q": "rsqrt",
    "q": "sqrt",
    "D": "realdiv|divs?|reciprocal",
    "M": "muls?",
    "S": "swish|silu",
    "s": "sigmoid",
    "G": "(fast)?gelu(v2)?",
    "N": "neg",
    "C": "concat(v2)?d?|cat|pack|stack",
    "l": "(strided)?sliced?|split(v)?d?|asstrided",
    "B": r"batchmatmul(v\d)?|matmul|bmm|baddbmm",
    "b": r"matmulv\d|mm|addmm|linear",
    "X": r"_?(safe_)?softmax(v\d)?|scaledmaskedsoftmax",
    "w": r"maskedfill|masked_fill|where|select(v2)|dropout(domask)?|native_dropout",
    "L": r"(native_)?layer_?norm(v\d)?",
    "r": "rms_?norm",
    "n": r"(native_)?group_?norm(v\d)?",
    # These may stand anywhere in a pattern: conversions, copies, and a host's views.
    " ": "cast|transdata|tensormove|memset|transpose|to|_to_copy|type_as|contiguous|view|reshape|t|permute|"
    "unsqueeze|squeeze|expand|flatten|unflatten|chunk|unbind|select|broadcastto|copy|clone|dsa.*genbitmask",
}
_LONGEST, _MOST_UNNAMED = 10, 5
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


def role_of(label: str) -> str:
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, bare(label))), ".")


def last_of_runs(calls: Table, collectives: Table) -> Array:
    """Find where no kernel can be fused with the next.

    At a stream's or a step's end, or before a collective.
    """
    last = (np.diff(calls.stream) != 0) | (np.diff(calls.step) != 0)
    middles = np.sort(collectives.start_ns + (end_ns(collectives) - collectives.start_ns) // 2)
    last |= np.searchsorted(middles, end_ns(calls)[:-1]) < np.searchsorted(middles, calls.start_ns.iloc[1:])
    return np.append(last, True)


def unrelated_to_next(calls: Table) -> Array:
    """Tell whether shapes show that a kernel and the next work on no tensor of the same size."""
    codes, shapes = pd.factorize(calls.shapes)
    sizes = [{math.prod(shape) for shape in dimensions(text) if shape} for text in shapes]

    def unrelated(pair: int) -> bool:
        first, second = sizes[pair // len(sizes)], sizes[pair % len(sizes)]
        return bool(first and second) and max(first) not in second and max(second) not in first

    return np.append(mapped(codes[:-1] * len(sizes) + codes[1:], unrelated, bool), True)


def occurrences(pattern: str, roles: Array, labels: Array, last: Array) -> Iterator[Array]:
    """Return the rows of each match, with the conversions on both sides of it."""
    places = np.flatnonzero(roles != " ")
    breaks = np.concatenate([[0], np.cumsum(last)])
    taken = 0
    for match in re.finditer(pattern, "".join(roles[places])):
        first, end = int(places[match.start()]), int(places[match.end() - 1]) + 1
        if breaks[first] != breaks[end - 1]:
            continue
        while first > taken and not last[first - 1] and _converts(labels, roles, first - 1):
            first -= 1
        while not last[end - 1] and _converts(labels, roles, end):
            end += 1
        taken = end
        yield np.arange(first, end)


def _converts(labels: Array, roles: Array, row: int) -> bool:
    return bool(roles[row] == " ") and names.class_of(labels[row]) == names.CONVERSIONS


def repeats(labels: Array, durations: Array, free: Array, last: Array, min_count: int) -> Iterator[Array]:
    """Greedily find the repeated runs of free rows that would gain most, with a row per occurrence."""
    codes = pd.factorize(labels)[0].astype(np.uint64) + np.uint64(1)
    free = free & ~_in_loops(codes)
    for _ in range(_MOST_UNNAMED):
        starts = np.flatnonzero(free)
        hashes, sums, longest = codes[starts], durations[starts], durations[starts]
        mixed = np.zeros(len(starts), bool)
        best: tuple[float, Array | None] = (0.0, None)
        for length in range(2, _LONGEST + 1):
            goes_on = ~last[starts + length - 2]
            goes_on[goes_on] = free[starts[goes_on] + length - 1]
            starts = starts[goes_on]
            if len(starts) < min_count:
                break
            added = starts + length - 1
            hashes = hashes[goes_on] * _HASH_BASE + codes[added]
            sums, longest = sums[goes_on] + durations[added], np.maximum(longest[goes_on], durations[added])
            # One operator several times is its own kernels, or its calls on several tensors.
            mixed = mixed[goes_on] | (codes[added] != codes[starts])
            _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
            gains = np.where(counts >= min_count, np.bincount(groups, (sums - longest) * mixed), 0)
            rows = _apart(starts[groups == gains.argmax()], length)[:, None] + np.arange(length)
            gain = float(durations[rows].sum() - durations[rows].max(axis=1).sum())
            if len(rows) >= min_count and gains.max() > 0 and gain > best[0]:
                best = gain, rows
        if best[1] is None:
            return
        free[best[1]] = False
        yield best[1]


def _in_loops(codes: Array) -> Array:
    """Find calls of one operator in a long row, as in a benchmark's loop or a pass over all parameters."""
    runs = np.concatenate([[0], np.cumsum(np.diff(codes) != 0)])
    looping: Array = np.bincount(runs)[runs] > _LONGEST // 2
    return looping


def passes(rows: Array, labels: Array) -> Array:
    """Split a sequence into the passes of its loop.

    A sequence that only repeats a shorter one is passes of a loop, and each pass is fused by itself.
    """
    sequence, length = labels[rows[0]].tolist(), rows.shape[1]
    period = next(size for size in range(1, length + 1) if sequence[size:] == sequence[:-size])
    return rows[:, : length // period * period].reshape(-1, period) if 2 * period <= length else rows


def _apart(starts: Array, length: int) -> Array:
    kept: list[int] = []
    for start in starts.tolist():
        if not kept or start >= kept[-1] + length:
            kept.append(start)
    return np.array(kept, np.int64)
