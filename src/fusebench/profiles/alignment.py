"""Two steps' calls side by side, and from that: which calls became which."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fusebench.profiles import names
from fusebench.profiles.results import Replacement, TypicalStep

# A fused kernel's neighbour may match a call amid those it replaced, which splits one change in two.
_MAX_CHANCE_MATCHES = 2
_SHAPES_AGREE = 0.9


class Hunk(NamedTuple):
    before: range
    after: range


def matches(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """A longest common subsequence, with each row of its table as the bits of one integer.

    Hyyrö, "Bit-parallel LCS-length computation revisited" (2004). difflib takes minutes on a long step.
    """
    if a == b:
        return [(at, at) for at in range(len(a))]
    places: dict[Hashable, int] = defaultdict(int)
    for at, item in enumerate(b):
        places[item] |= 1 << at
    rows = [ones := (1 << len(b)) - 1]
    for item in a:
        common = rows[-1] & places.get(item, 0)
        rows.append(((rows[-1] + common) | (rows[-1] - common)) & ones)
    pairs, i, j = [], len(a), len(b)
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            pairs.append((i, j))
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return pairs[::-1]


def align(baseline: TypicalStep, variant: TypicalStep) -> list[tuple[int, int]]:
    """Shapes tell like-named calls apart, unless the shapes themselves changed."""
    by_name = matches(baseline.names, variant.names)
    if baseline.names == variant.names:
        return by_name
    a, b = (list(zip(side.names, side.shapes, strict=True)) for side in (baseline, variant))
    by_shape = matches(a, b)
    return by_shape if len(by_shape) >= _SHAPES_AGREE * len(by_name) else by_name


def gaps(pairs: Sequence[tuple[int, int]], lengths: tuple[int, int]) -> Iterator[Hunk]:
    i = j = 0
    for next_i, next_j in [*pairs, lengths]:
        if next_i > i or next_j > j:
            yield Hunk(range(i, next_i), range(j, next_j))
        i, j = next_i + 1, next_j + 1


def _hunks(pairs: Sequence[tuple[int, int]], a: list[str], b: list[str]) -> Iterator[Hunk]:
    merged: list[Hunk] = []
    for hunk in gaps(pairs, (len(a), len(b))):
        last = merged[-1] if merged else None
        between = a[last.before.stop : hunk.before.start] if last else []
        anchored = any(names.class_of(name) in names.HEAVY for name in between[: _MAX_CHANCE_MATCHES + 1])
        if last and len(between) <= _MAX_CHANCE_MATCHES and not anchored and not (all(last) and all(hunk)):
            merged[-1] = Hunk(
                range(last.before.start, hunk.before.stop), range(last.after.start, hunk.after.stop)
            )
        else:
            merged.append(hunk)
    for before, after in merged:
        while before and after and a[before[0]] == b[after[0]]:
            before, after = before[1:], after[1:]
        while before and after and a[before[-1]] == b[after[-1]]:
            before, after = before[:-1], after[:-1]
        if before or after:
            yield Hunk(before, after)


def _period(before: tuple[str, ...], after: tuple[str, ...]) -> int:
    """How many times one change repeats back to back, as when query and key are both normalised."""
    for times in range(min(len(before) or len(after), len(after) or len(before), 64), 1, -1):
        if all(side == side[: len(side) // times] * times for side in (before, after)):
            return times
    return 1


def replacements(
    baseline: TypicalStep, variant: TypicalStep, pairs: Sequence[tuple[int, int]], steps: int = 1
) -> list[Replacement]:
    """Largest saving first. `steps` is how many steps each sequence holds."""
    found: dict[tuple[tuple[str, ...], tuple[str, ...]], list[float]] = defaultdict(lambda: [0.0] * 4)
    for hunk in _hunks(pairs, baseline.names, variant.names):
        sides = [
            [(side.names[at], side.durations_us[at]) for at in rows]
            for side, rows in zip((baseline, variant), hunk, strict=True)
        ]
        before, after = (tuple(name for name, _ in side) for side in sides)
        if Counter(before) == Counter(after):
            continue
        old_casts, new_casts = (
            sum(us for name, us in side if names.class_of(name) == names.CONVERSIONS) for side in sides
        )
        times = _period(before, after)
        sums = found[before[: len(before) // times], after[: len(after) // times]]
        for at, value in enumerate(
            (times, *(sum(us for _, us in side) for side in sides), new_casts - old_casts)
        ):
            sums[at] += value / steps
    rows = [
        Replacement(list(before), list(after), round(times, 6), old, new, max(casts, 0), old - new)
        for (before, after), (times, old, new, casts) in found.items()
    ]
    return sorted(rows, key=lambda row: -row.saving_us)
