"""Two steps' calls side by side, and from that: which calls became which."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fusebench.profiles import names
from fusebench.profiles.results import Replacement, TypicalStep

# A fused kernel's neighbour may match a call amid those it replaced, which splits one change in two.
_MAX_CHANCE_MATCHES = 2
_SHAPES_AGREE = 0.9
# The fields of a `Replacement` that add up.
FIGURES = ("times", "before_us", "after_us", "new_conversions_us", "saving_us")


class Gap(NamedTuple):
    """The calls of each side between two that match."""

    before: range
    after: range


class Hunk(NamedTuple):
    """The calls of each side that make up one change."""

    before: list[int]
    after: list[int]


def matches(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Find a longest common subsequence, with each row of its table as the bits of one integer.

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
    """Match the calls of two steps.

    Shapes tell like-named calls apart, unless the shapes themselves changed.
    """
    by_name = matches(baseline.names, variant.names)
    if baseline.names == variant.names:
        return by_name
    a, b = (list(zip(side.names, side.shapes, strict=True)) for side in (baseline, variant))
    by_shape = matches(a, b)
    return by_shape if len(by_shape) >= _SHAPES_AGREE * len(by_name) else by_name


def gaps(pairs: Sequence[tuple[int, int]], lengths: tuple[int, int]) -> Iterator[Gap]:
    i = j = 0
    for next_i, next_j in [*pairs, lengths]:
        if next_i > i or next_j > j:
            yield Gap(range(i, next_i), range(j, next_j))
        i, j = next_i + 1, next_j + 1


def _hunks(pairs: Sequence[tuple[int, int]], a: list[str], b: list[str]) -> Iterator[Hunk]:
    """Yield the changes. Gaps with only a few light calls between them may be parts of one."""
    chains: list[list[Gap]] = []
    for gap in gaps(pairs, (len(a), len(b))):
        between = a[chains[-1][-1].before.stop : gap.before.start] if chains else []
        near = chains and len(between) <= _MAX_CHANCE_MATCHES
        if near and not any(names.class_of(name) in names.HEAVY for name in between):
            chains[-1].append(gap)
        else:
            chains.append([gap])
    partners = dict(pairs)
    for chain in chains:
        yield from _passes_of_loop(chain, a, b) or _joined(chain, partners, a, b)


def _passes_of_loop(chain: list[Gap], a: list[str], b: list[str]) -> list[Hunk]:
    """Regroup a loop whose change lies on both sides of a call that stays.

    Each gap but the first and the last then holds the end of one pass and the start of the next.
    """

    def called(*parts: Gap) -> list[list[str]]:
        return [[side[at] for part in parts for at in part[index]] for index, side in enumerate((a, b))]

    if len(chain) < 3 or any(called(gap) != called(chain[-1], chain[0]) for gap in chain[1:-1]):
        return []
    old, new = map(len, chain[-1])
    heads = [chain[0], *(Gap(gap.before[old:], gap.after[new:]) for gap in chain[1:-1])]
    return [
        Hunk([*head.before, *tail.before[:old]], [*head.after, *tail.after[:new]])
        for head, tail in zip(heads, chain[1:], strict=True)
    ]


def _joined(chain: list[Gap], partners: dict[int, int], a: list[str], b: list[str]) -> Iterator[Hunk]:
    """Join neighbouring gaps, unless each is a replacement by itself."""
    merged = chain[:1]
    for gap in chain[1:]:
        if all(last := merged[-1]) and all(gap):
            merged.append(gap)
        else:
            merged[-1] = Gap(
                range(last.before.start, gap.before.stop), range(last.after.start, gap.after.stop)
            )
    for before, after in merged:
        while before and after and a[before[0]] == b[after[0]]:
            before, after = before[1:], after[1:]
        while before and after and a[before[-1]] == b[after[-1]]:
            before, after = before[:-1], after[:-1]
        stayed = {at for at in before if partners.get(at, -1) in after}
        hunk = Hunk(sorted(set(before) - stayed), sorted(set(after) - {partners[at] for at in stayed}))
        if any(hunk):
            yield hunk


def _period(before: tuple[str, ...], after: tuple[str, ...]) -> int:
    """Count how many times one change repeats back to back, as when query and key are both normalised."""
    for times in range(min(len(before) or len(after), len(after) or len(before), 64), 1, -1):
        if all(side == side[: len(side) // times] * times for side in (before, after)):
            return times
    return 1


def replacements(
    baseline: TypicalStep, variant: TypicalStep, pairs: Sequence[tuple[int, int]], steps: int = 1
) -> list[Replacement]:
    """Find which calls became which, largest saving first. `steps` is how many steps each sequence holds."""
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
