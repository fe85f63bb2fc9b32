"""Holds a text's keys and values in buffers of a fixed length, and moves them to longer ones as it grows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..decoding.decoders import Prefilled

Step = Callable[[Tensor, Tensor], Tensor]
"""Takes tokens, and the place of the first as a tensor. Returns the logits."""

# Each length is twice the last. No usual model has these sizes, so a recording shows which axes are lengths.
SHORTEST, SHORTEST_ENCODED = 104, 76


def bucket_of(length: int, shortest: int = SHORTEST) -> int:
    return shortest << (max(length - 1, 0) // shortest).bit_length()


class Bucket:
    """All that a decoding step reads and writes beside the weights. Its addresses never change."""

    def __init__(self, like: Prefilled, length: int) -> None:
        self.length, self.lengths = length, [length]
        self.steps: dict[int, Step] = {}
        """By the number of tokens that they take."""
        self.own = [_zeros(tensor, 2, length) for tensor in tensors_of(like.own_cache)]
        rows, device = len(self.own[0]), self.own[0].device
        self._padding = torch.zeros(rows, length, dtype=torch.bool, device=device)
        self._crossed: list[Tensor] = []
        offsets = None if like.offsets is None else like.offsets.new_zeros(rows, 1)
        self._inputs = Prefilled(like.model, None, self._padding, offsets)
        if like.encoded is not None:
            size = encoded_length(like)
            self._crossed = [_zeros(each, 2, size) for each in tensors_of(like.cache.cross_attention_cache)]
            mask = torch.ones(rows, size, dtype=torch.bool, device=device) if _reads_text(like) else None
            self._inputs = replace(self._inputs, encoded=_zeros(like.encoded, 1, size), encoder_mask=mask)
            self.lengths += [size] * _reads_text(like)

    def load(self, prefilled: Prefilled, own: Iterable[Tensor]) -> None:
        """Take a text's keys and values. Nothing of an earlier text stays."""
        inputs = self._inputs
        pairs: list[tuple[Tensor | None, Tensor | None]] = [*zip(self.own, own, strict=True)]
        pairs.append((self._padding, prefilled.padding))
        if inputs.offsets is not None and prefilled.offsets is not None:
            inputs.offsets.copy_(prefilled.offsets)
        if prefilled.encoded is not None:
            mask = prefilled.encoder_mask
            mask = prefilled.encoded.new_ones(prefilled.encoded.shape[:2]) if mask is None else mask
            pairs += zip(self._crossed, tensors_of(prefilled.cache.cross_attention_cache), strict=True)
            pairs += [(inputs.encoded, prefilled.encoded), (inputs.encoder_mask, mask)]
        for buffer, values in pairs:
            if buffer is not None:
                if values is None or values.shape != buffer.shape:
                    buffer.zero_()
                if values is not None:
                    buffer[tuple(map(slice, values.shape))].copy_(values)

    def forward(self, ids: Tensor, start: Tensor) -> Tensor:
        """Run the model's own code over these buffers."""
        from transformers import Cache, EncoderDecoderCache

        places = start + torch.arange(ids.shape[1], device=ids.device)
        columns = torch.arange(self.length, device=ids.device)
        mask = ~self._padding & (columns < start + ids.shape[1])
        held = Cache(_layers(self.own, start, places))
        if self._crossed:
            held = EncoderDecoderCache(held, Cache(_layers(self._crossed, self._crossed[0].shape[2], None)))
        inputs, dtype = replace(self._inputs, cache=held), self.own[0].dtype
        if ids.shape[1] > 1:
            mask = _bias(mask[:, None] & (columns <= places[:, None]), dtype)
        if inputs.encoder_mask is not None:
            inputs = replace(inputs, encoder_mask=_bias(inputs.encoder_mask[:, None], dtype))
        return inputs.logits(ids, places, mask)


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """transformers takes a mask of four axes as it is. It would read values to see whether it needs one."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)[:, None]


def tensors_of(held: Any) -> list[Tensor]:
    """Return the keys and the values of each layer in turn. A config may name more layers than run."""
    return [tensor for layer in held.layers if layer.is_initialized for tensor in (layer.keys, layer.values)]


def encoded_length(prefilled: Prefilled) -> int:
    if prefilled.encoded is None:
        return 0
    length = prefilled.encoded.shape[1]
    return bucket_of(length, SHORTEST_ENCODED) if _reads_text(prefilled) else length


def _reads_text(prefilled: Prefilled) -> bool:
    """Only then does the decoder heed a mask over the encoder's output, so that it can be padded."""
    return bool(prefilled.model.main_input_name == "input_ids")


def _zeros(like: Tensor, axis: int, size: int) -> Tensor:
    return like.new_zeros(*like.shape[:axis], size, *like.shape[axis + 1 :])


def _layers(buffers: list[Tensor], start: Tensor | int, places: Tensor | None) -> list[Any]:
    pairs = zip(buffers[::2], buffers[1::2], strict=True)
    return [_layer_class()(keys, values, start, places) for keys, values in pairs]


@cache
def _layer_class() -> Any:
    from transformers.cache_utils import StaticLayer

    class Layer(StaticLayer):  # type: ignore[misc]
        """It is told where to write, and so has no counter of its own to set back after a wrong draft."""

        def __init__(self, keys: Tensor, values: Tensor, start: Any, places: Tensor) -> None:
            self.keys, self.values, self.cumulative_length, self._places = keys, values, start, places
            self.batch_size, self.max_cache_len, self.device = len(keys), keys.shape[2], keys.device
            self.is_initialized = True

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            self.keys.index_copy_(2, self._places, keys.to(self.keys.dtype))
            self.values.index_copy_(2, self._places, values.to(self.values.dtype))
            self.cumulative_length = self.cumulative_length + keys.shape[2]
            return self.keys, self.values

    return Layer
