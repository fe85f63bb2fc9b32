"""A smaller model with the same vocabulary writes a few tokens ahead, greedily."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..decoding.loop import attach
from ..decoding.speculation import Drafting
from ..runtime.handle import Handle
from ..runtime.selecting import select
from ..runtime.unsupported import Unsupported


def apply(module: nn.Module, models: Sequence[str], tokens: int, draft: str | Path) -> Handle:
    handle = Handle()
    for model in select(module, models):
        small = loaded(draft, model)
        attach(handle, model, drafting=Drafting(tokens, partial(Writer, small, tokens), handle.counts))
    return handle


def loaded(draft: str | Path, model: Any) -> Any:
    from transformers import AutoModelForCausalLM

    if model.config.is_encoder_decoder:
        raise Unsupported("it is for a model without an encoder")
    try:
        small = AutoModelForCausalLM.from_pretrained(draft, dtype=model.dtype)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise Unsupported(f"transformers cannot load {draft}. {cause}") from None
    ours, theirs = (each.config.get_text_config().vocab_size for each in (small, model))
    if ours != theirs:
        raise Unsupported(
            f"the draft model has a vocabulary of {ours:,} tokens, and the model one of {theirs:,}"
        )
    return small.to(model.device).eval()


class Writer:
    def __init__(self, small: Any, tokens: int, prompt: Tensor) -> None:
        from transformers import DynamicCache

        self._small, self._tokens = small, tokens
        self._longest = getattr(small.config, "max_position_embeddings", None)
        # Without a config it has no sliding window, and so can always be cropped.
        self._cache = DynamicCache()
        self._cached: list[int] = []

    def __call__(self, text: list[int]) -> list[int]:
        if self._longest and len(text) + self._tokens > self._longest:
            return []
        common = min(len(self._cached), len(text) - 1)
        kept = next((place for place in range(common) if self._cached[place] != text[place]), common)
        if excess := len(self._cached) - kept:
            self._cache.crop(-excess)
        ids, guesses = torch.tensor([text[kept:]], device=self._small.device), []
        for _ in range(self._tokens):
            ids = self._small(ids, cache=self._cache, use_cache=True).logits[:, -1:].argmax(-1)
            guesses.append(ids)
        draft: list[int] = torch.cat(guesses, 1)[0].tolist()
        self._cached = text + draft[:-1]
        return draft
