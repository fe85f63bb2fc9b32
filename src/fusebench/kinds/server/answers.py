"""Compares two servers' answers to the same prompts.

Greedy text parts at a near-tie, and under batching even one server parts from itself. So two answers are
compared only up to their first difference, and what counts is how often they part.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix

from scipy.special import bdtrc

from .stream import Record

Pairs = Sequence[tuple[Record, Record]]

# The answers are tested after every round and in several ways, so each test is strict.
_CHANCE = 0.001
# Of its compressed size. Ordinary text of this length is near 1.5.
_LOOPING_RATIO = 4
_LEAST_LOOP_BYTES = 64


def paired(ours: Sequence[Record], theirs: Sequence[Record]) -> Pairs:
    by_prompt = {record.prompt: record for record in theirs}
    return [(record, by_prompt[record.prompt]) for record in ours if record.prompt in by_prompt]


def answered(pairs: Pairs) -> Pairs:
    return [pair for pair in pairs if not (pair[0].error or pair[1].error)]


def fork_of(ours: Record, theirs: Record) -> int | None:
    """Return about how many tokens two answers have in common, or None if they are the same."""
    if ours.text == theirs.text:
        return None
    shared = len(commonprefix([ours.text, theirs.text]))  # noqa: RUF071 (no paths)
    return min(ours.tokens - 1, ours.tokens * shared // max(1, len(ours.text)))


def forks(pairs: Pairs) -> tuple[int, int]:
    """Count the tokens at which the answers part, and all tokens that both chose from the same text."""
    places = [(fork_of(*pair), pair[0].tokens) for pair in answered(pairs)]
    compared = sum(tokens if place is None else place + 1 for place, tokens in places)
    return sum(place is not None for place, _ in places), compared


def most_by_chance(count: int, rate: float) -> int:
    """Return how many of `count` trials may hit at this rate, short of very bad luck."""
    return next(hits for hits in range(count + 1) if bdtrc(hits, count, rate) < _CHANCE)


def is_garbage(record: Record) -> bool:
    """Recognise an answer that is blank, full of broken characters, or goes round in a short loop."""
    data = record.text.encode(errors="replace")
    loops = len(data) >= _LEAST_LOOP_BYTES and len(data) > _LOOPING_RATIO * len(zlib.compress(data))
    is_one_token = record.tokens >= 8 and len(set(record.text)) <= 2
    return loops or is_one_token or not record.text.strip() or 4 * record.text.count("\ufffd") > record.tokens


def excess(pairs: Pairs, has_flaw: Callable[[Record], object], strict: bool = False) -> str | None:
    """Give both counts if the variant has a flaw more often than chance explains (the sign test).

    With `strict`, once is too often if the baseline never has it.
    """
    flaws = [(bool(has_flaw(ours)), bool(has_flaw(theirs))) for ours, theirs in pairs]
    worse, better = flaws.count((False, True)), flaws.count((True, False))
    before, after = (sum(flaw[side] for flaw in flaws) for side in (0, 1))
    if (strict and after and not before) or worse > most_by_chance(worse + better, 0.5):
        return f"{after} of {len(pairs)}, against the baseline's {before}"
    return None


def token_figures(pairs: Pairs) -> Iterator[tuple[float, float]]:
    """Yield for each token up to a fork its KL divergence, and by how much the sides dispute the choice."""
    for ours, theirs in answered(pairs):
        for (token, top), (other, other_top) in zip(ours.logprobs, theirs.logprobs, strict=False):
            if top and other_top:
                lead = max(_lead(top, token, other), _lead(other_top, other, token))
                yield _divergence(top, other_top), lead
            if token != other:
                break


def _lead(top: dict[str, float], chosen: str, other: str) -> float:
    # A token that is not listed is at most as likely as the last that is.
    least = min(top.values())
    return abs(top.get(chosen, least) - top.get(other, least))


def _divergence(ours: dict[str, float], theirs: dict[str, float]) -> float:
    """Estimate it from the likeliest tokens, with all the others taken as one."""
    # A token that they do not list is at most as likely as the last that they do.
    least = min(theirs.values())
    logs = [(log, theirs.get(key, least)) for key, log in ours.items() if key in theirs or log > least]
    shares = [(math.exp(min(0, before)), math.exp(min(0, after))) for before, after in logs]
    rest = (1 - sum(share[0] for share in shares), 1 - sum(share[1] for share in shares))
    # Servers round their figures, so a tiny share is not known.
    floored = [(max(1e-4, before), max(1e-4, after)) for before, after in (*shares, rest)]
    return max(0.0, sum(before * math.log(before / after) for before, after in floored))
