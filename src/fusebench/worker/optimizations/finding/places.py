"""Writing the names of layers as the few patterns that a plan holds."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from torch import nn

from ..runtime.selecting import matches


def shortened(root: nn.Module, names: Iterable[str]) -> list[str]:
    """Return patterns for which `select` gives just these layers. An index is `*` where all are named."""
    wanted = dict.fromkeys(names)
    patterns: list[str] = []
    covered: set[str] = set()
    for name in wanted:
        if name in covered:
            continue
        best, most = name, {name}
        for pattern in _starred(name):
            found = matches(root, pattern).keys()
            if len(found) > len(most) and found <= wanted.keys() - covered:
                best, most = pattern, set(found)
        patterns.append(best)
        covered |= most
    return patterns


def _starred(name: str) -> Iterator[str]:
    parts = name.split(".")
    indices = [at for at, part in enumerate(parts) if part.isdecimal()]
    for count in range(1, len(indices) + 1):
        for chosen in combinations(indices, count):
            yield ".".join("*" if at in chosen else part for at, part in enumerate(parts))
