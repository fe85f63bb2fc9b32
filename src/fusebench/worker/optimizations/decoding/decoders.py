"""Runs a model on the next tokens of a text whose prompt it has read."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


class Decoder(Protocol):
    def run(self, ids: Tensor, start: int) -> Tensor:
        """Return the logits after each of `ids`, which stand at `start`. All from there on is forgotten."""

    def cache_of(self, length: int) -> Any:
        """Return the cache of the first tokens, as transformers' own loop would."""


@dataclass(frozen=True)
class Prefilled:
    """What a decoder starts from."""

    model: Any
    cache: Any
    padding: Tensor | None = None
    """True where the prompt is padded."""
    offsets: Tensor | None = None
    """Each row's positions less the places in the cache, if the model is given positions."""
    encoded: Tensor | None = None
    encoder_mask: Tensor | None = None

    @property
    def own_cache(self) -> Any:
        """The cache without an encoder's keys and values."""
        return getattr(self.cache, "self_attention_cache", self.cache)

    def logits(self, ids: Tensor, places: Tensor, mask: Tensor | None) -> Tensor:
        from transformers.modeling_outputs import BaseModelOutput

        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
        if self.offsets is not None:
            inputs["position_ids"] = self.offsets + places
        if self.encoded is not None:
            encoded = BaseModelOutput(self.encoded)
            inputs = {
                "decoder_input_ids": ids,
                "decoder_attention_mask": mask if mask is not None and mask.dim() == 4 else None,
                "encoder_outputs": encoded,
                "attention_mask": self.encoder_mask,
            }
        given = {name: value for name, value in inputs.items() if value is not None}
        logits: Tensor = self.model(**given, cache=self.cache, use_cache=True, return_dict=True).logits
        return logits


class Growing:
    """The model's own code, with the cache that grows by each token."""

    def __init__(self, prefilled: Prefilled) -> None:
        self._prefilled = prefilled

    def run(self, ids: Tensor, start: int) -> Tensor:
        self.cache_of(start)
        end, padding = start + ids.shape[1], self._prefilled.padding
        mask = (
            None
            if padding is None
            else torch.nn.functional.pad(~padding, (0, end - padding.shape[1]), value=1)
        )
        return self._prefilled.logits(ids, torch.arange(start, end, device=ids.device), mask)

    def cache_of(self, length: int) -> Any:
        cache = self._prefilled.cache
        if excess := cache.get_seq_length() - length:
            cache.crop(-excess)
        return cache
