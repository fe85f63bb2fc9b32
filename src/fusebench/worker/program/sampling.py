"""A fair sample of a model's calls, kept on disk within a limit."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, get_rng_state
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import sending
from .intercepting import Call
from .records import CALLS_LIMIT_BYTES

_RESERVOIR = 32
# A step is one pass over the timed calls, and a search needs many steps.
_STEP_S = 0.5
_LEAST_TIMED, _MOST_TIMED = 2, 16
_MOST_FURTHER = 4


@dataclass(frozen=True)
class _Sample:
    file: Path
    entry: str
    size_bytes: int


class CallSample:
    """Every call has the same chance to be kept (reservoir sampling). So have the first and the last."""

    def __init__(self, folder: Path, device: str, limit_bytes: int = CALLS_LIMIT_BYTES) -> None:
        self.fault: str | None = None
        """Why some call could not be kept."""
        self._folder, self._device, self._limit_bytes = folder, device, limit_bytes
        self._kept: list[_Sample] = []
        self._largest: _Sample | None = None
        self._whole_job: _Sample | None = None
        self._seen = 0
        self._room = _RESERVOIR
        # Its own generator, so that the program draws the numbers that it would without us.
        self._random = random.Random(0)
        folder.mkdir(parents=True)

    def offer(self, call: Call, entry: str) -> None:
        self._seen += 1
        place, size_bytes = self._random.randrange(self._seen), _size(call)
        is_largest = not self._largest or size_bytes > self._largest.size_bytes
        is_drawn = len(self._kept) < self._room or place < self._room
        if not (is_drawn or is_largest) or not (sample := self._save(call, entry, str(self._seen))):
            return
        if is_largest:
            self._largest = sample
        if is_drawn and len(self._kept) < self._room:
            self._kept.append(sample)
        elif is_drawn:
            self._kept[place] = sample
        # Two places are for the largest call and the whole job.
        self._room = min(self._room, self._limit_bytes // sample.file.stat().st_size - 2)
        self._kept = self._random.sample(self._kept, min(len(self._kept), self._room))
        wanted = {kept.file for kept in (*self._kept, self._largest, self._whole_job) if kept}
        for file in set(self._folder.iterdir()) - wanted:
            file.unlink()

    def offer_whole_job(self, call: Call) -> None:
        self._whole_job = self._save(call, "__call__", "whole")

    def save_apart(self, call: Call, entry: str, file: Path) -> str | None:
        """Save a call with the state of torch's generator, so that it can be repeated exactly."""
        sample = self._save(call, entry, "apart", random_state=get_rng_state())
        return str(sample.file.rename(file)) if sample else None

    def _save(self, call: Call, entry: str, name: str, **more: object) -> _Sample | None:
        file, size_bytes = self._folder / f"{name}.pt", _size(call)
        # A streamer only shows the text, and a copy of it has nobody to read it.
        kwargs = {key: value for key, value in call.kwargs.items() if key != "streamer"}
        if size_bytes <= self._limit_bytes // 3:
            autocast = call.autocast.get(self._device.partition(":")[0])
            try:
                # A slice would be saved with all of the data set that it is a view of.
                args, kwargs = tree_map_only(Tensor, _own_copy, (call.args, kwargs))
                modes = {"grad": call.grad, "autocast": autocast, **more}
                sending.save({"entry": entry, "args": args, "kwargs": kwargs, **modes}, file, name="call")
            except Exception as error:
                self.fault = str(error)
                file.unlink(missing_ok=True)
                return None
            if file.stat().st_size <= self._limit_bytes // 3:
                return _Sample(file, entry, size_bytes)
            file.unlink()
        self.fault = f"one call's inputs may take {self._limit_bytes // 3 >> 20} MB at most"
        return None

    def finish(self, file: Path, mean_call_s: float) -> int:
        """Write the calls for a workload, delete the others, and return how many of them are timed."""
        ordered = sorted(
            self._kept, key=lambda sample: (sample.entry, sample.size_bytes, int(sample.file.stem))
        )
        count = min(max(int(_STEP_S / (mean_call_s or _STEP_S)), _LEAST_TIMED), _MOST_TIMED)
        timed = _spread(ordered, count)
        rest = _spread([sample for sample in ordered if sample not in timed], _MOST_FURTHER)
        further = [s for s in dict.fromkeys([self._largest, *ordered[:1], *rest]) if s and s not in timed]
        uses = {"timed": timed, "further": further, "final": [self._whole_job] if self._whole_job else []}
        calls = [self._load(sample) | {"use": use} for use, samples in uses.items() for sample in samples]
        for kept in self._folder.iterdir():
            kept.unlink()
        self._folder.rmdir()
        if timed:
            sending.save(calls, file, name="calls")
        return len(timed)

    def _load(self, sample: _Sample) -> dict[str, Any]:
        loaded: dict[str, Any] = sending.load(sample.file, self._device, self._device)
        return loaded


def _spread(ordered: list[_Sample], count: int) -> list[_Sample]:
    """Take the middle one of each of `count` equal parts, so that the sizes keep their proportions."""
    count = min(count, len(ordered))
    return [ordered[(2 * part + 1) * len(ordered) // (2 * count)] for part in range(count)]


def _size(call: Call) -> int:
    tensors = (leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
