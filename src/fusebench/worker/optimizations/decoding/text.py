"""Chooses each token as transformers' own loop does, and tells when the text has ended."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Text:
    """One generation. The caller's processors, stopping rules and streamer see each token once, in order."""

    def __init__(self, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.ids = ids
        self.max_length: int = criteria.max_length
        self._processors, self._criteria, self._streamer = processors, criteria, streamer
        self._samples = config.do_sample
        ends = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = config._pad_token_tensor.to(ids.device) if ends else None
        self._unfinished = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def add(self, logits: Tensor) -> None:
        """Choose the next token of each row."""
        logits = logits.to(copy=True, dtype=torch.float32)
        scores = self._processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if self._samples else scores.argmax(-1)
        if self._pad is not None:
            tokens = torch.where(self._unfinished, tokens, self._pad)
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=-1)
        self._unfinished = self._unfinished & ~self._criteria(self.ids, self.scores)

    def has_ended(self, meanwhile: Callable[[], object] | None = None) -> bool:
        """Stream the last token, and return whether all rows have ended.

        `meanwhile` gives the device its next work before the host waits, unless the text is full.
        """
        is_full = self.length >= self.max_length
        # The limit on the length is always one of the rules, and the host knows it.
        may_stop = len(self._criteria) > 1 and not is_full
        streams = self._streamer is not None
        wanted = self._unfinished if may_stop else None, self.ids[:, -1] if streams else None
        if meanwhile and not is_full:
            unfinished, tokens = _read_during(meanwhile, wanted)
        else:
            unfinished, tokens = (None if tensor is None else tensor.cpu() for tensor in wanted)
        if streams:
            self._streamer.put(tokens)
        return is_full or (unfinished is not None and not unfinished.any())


def _read_during(work: Callable[[], object], tensors: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """Copy tensors to the host, and wait only for those copies, not for the work that follows them."""
    copies = [
        None
        if tensor is None
        else torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        for tensor in tensors
    ]
    devices = {tensor.device for tensor in tensors if tensor is not None}
    events = [torch.get_device_module(device).current_stream(device).record_event() for device in devices]
    work()
    for event in events:
        event.synchronize()
    return copies
