"""Where the text's last tokens stand in the prompt, guess that it goes on as the prompt does."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from ..decoding.loop import attach
from ..decoding.speculation import Drafting
from ..runtime.handle import Handle
from ..runtime.selecting import select

# A wrong draft costs more than a plain step. So a short match counts only once the text has been quoting.
_MATCH, _SHORT_MATCH = 3, 2


def apply(module: nn.Module, models: Sequence[str], tokens: int) -> Handle:
    handle = Handle()
    for model in select(module, models):
        attach(handle, model, drafting=Drafting(tokens, partial(Lookup, tokens), handle.counts))
    return handle


class Lookup:
    def __init__(self, tokens: int, prompt: Tensor) -> None:
        self._tokens = tokens
        # The input of a model for speech or pictures holds no tokens.
        self._prompt: list[int] = [] if prompt.is_floating_point() else prompt[0].tolist()
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for size in (_MATCH, _SHORT_MATCH):
            for end in range(size, len(self._prompt)):
                self._ends[tuple(self._prompt[end - size : end])].append(end)
        self._place, self._length, self._is_quoting = 0, 0, False

    def __call__(self, text: list[int]) -> list[int]:
        if self._length:
            self._is_quoting = len(text) - self._length > _SHORT_MATCH
        self._length = 0
        for size in (_MATCH, _SHORT_MATCH)[: 1 + self._is_quoting]:
            if len(text) >= size and (ends := self._ends.get(tuple(text[-size:]))):
                # A quotation moves forwards.
                self._place = next((end for end in ends if end > self._place), ends[0])
                self._length = len(text)
                return self._prompt[self._place : self._place + self._tokens]
        return []
