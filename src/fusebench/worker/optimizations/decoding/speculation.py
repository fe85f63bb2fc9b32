"""Checks several guessed tokens in one call of the model.

Each token is still chosen from the model's own logits, and a guess only saves the call for the next one. So
greedy text stays the same, and so does sampled text under one seed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .decoders import Decoder
from .text import Text

Drafter = Callable[[list[int]], list[int]]
"""Takes the text so far, and guesses the next tokens. It serves one text."""

# A text whose last tokens have stood in it before is taken to be looping.
_LOOP_TOKENS = 5


@dataclass(frozen=True)
class Drafting:
    tokens: int
    """The longest draft."""
    new_drafter: Callable[[Tensor], Drafter]
    """Takes the prompt, which is the encoder's input if the model has one."""
    counts: Counter[str]


def speculate(text: Text, decoder: Decoder, drafting: Drafting, prompt: Tensor, ends: Tensor | None) -> None:
    """Write the rest of a text of one row.

    A text that loops, or is forced past its end, is easy to guess and of no use. It gets no drafts, so that
    it cannot make a measured gain look larger than that on real text.
    """
    drafter, counts = drafting.new_drafter(prompt), drafting.counts
    tokens: list[int] = text.ids[0].tolist()
    first, end_tokens = len(tokens) - 1, [] if ends is None else ends.tolist()
    seen: set[tuple[int, ...]] = set()
    loops = is_forced = False
    while True:
        has_room = len(tokens) + drafting.tokens < text.max_length
        draft = drafter(tokens)[: drafting.tokens] if has_room and not (loops or is_forced) else []
        # A short draft is filled up, so that the decoder meets only two shapes.
        fed = tokens[-1:] + draft + draft[-1:] * (drafting.tokens - len(draft))
        logits = decoder.run(torch.tensor([fed], device=text.ids.device), len(tokens) - 1)
        counts.update(calls=1, drafted=len(draft))
        for place, guess in enumerate([*draft, None]):
            text.add(logits[:, place])
            tokens.append(int(text.ids[0, -1]))
            counts.update(tokens=1, accepted=int(tokens[-1] == guess))
            if text.has_ended():
                return
            is_forced = is_forced or _would_end(logits[0, place], tokens[-1], end_tokens)
            recent = tuple(tokens[max(first, len(tokens) - _LOOP_TOKENS) :])
            loops = recent in seen
            seen.add(recent)
            if tokens[-1] != guess:
                break


def _would_end(logits: Tensor, chosen: int, end_tokens: list[int]) -> bool:
    """Return whether the model's first choice was to end the text."""
    if not end_tokens:
        return False
    best_end = logits[end_tokens].max()
    return bool(best_end > logits[chosen]) and bool(best_end == logits.max())
