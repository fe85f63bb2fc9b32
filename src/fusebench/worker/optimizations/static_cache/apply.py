"""Decode over buffers of a fixed length, so that a step can be compiled on a CPU and replayed on a device.

The model's own code reads the prompt, so the first token comes no later. It also decodes wherever a step
cannot be made ready, and a warning says why.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..decoding.decoders import Decoder, Growing, Prefilled
from ..decoding.loop import attach
from ..graph_replay.apply import require_capture
from ..runtime.assumptions import interceptors
from ..runtime.handle import Handle
from ..runtime.selecting import named_layers, select
from ..runtime.unsupported import Unsupported
from .buckets import Bucket, Step, bucket_of, encoded_length, tensors_of
from .compiling import Compiler
from .replaying import captured

Prepare = Callable[[nn.Module, Bucket, Tensor, Tensor], Step]

# Each holds a whole cache. The one that was used longest ago makes room.
_MOST_BUCKETS = 8


def apply(module: nn.Module, models: Sequence[str], batches: Sequence[int] | None, **files: Path) -> Handle:
    """On a CPU only `batches` are compiled. `files` holds their code."""
    return apply_with(Compiler(files), module, models, batches)


def apply_with(
    compiler: Compiler, module: nn.Module, models: Sequence[str], batches: Sequence[int] | None
) -> Handle:
    handle = Handle()
    for model in select(module, models):
        require_capture(model.device.type)
        prepare = compiler.step if model.device.type == "cpu" else captured
        store = _Store(model, prepare, batches, handle.counts)
        attach(handle, model, decoders=store.lend)
        handle.resets.append(store.reset)
        inner = [layer for _, layer in named_layers(model)]
        handle.copies(inner)
        handle.assume(inner, "layers", "eval")
        handle.assume(inner[1:], "no hooks")
    return handle


class _Store:
    """One model's buckets, with their steps."""

    def __init__(
        self, model: Any, prepare: Prepare, batches: Collection[int] | None, counts: Counter[str]
    ) -> None:
        self._model, self._prepare, self._batches, self.counts = model, prepare, batches, counts
        self._in_use = threading.Lock()
        self._buckets: dict[object, Bucket | str] = {}

    def reset(self) -> None:
        self._buckets = {}

    @contextmanager
    def lend(self, prefilled: Prefilled, widths: tuple[int, ...]) -> Iterator[Decoder]:
        # Whatever watches the operators or the model's calls would see nothing of a step.
        is_watched = is_in_torch_dispatch_mode() or interceptors(self._model)
        # A bucket holds one text. Another thread's runs beside it, without one.
        if is_watched or not self._in_use.acquire(blocking=False):
            yield Growing(prefilled)
            return
        try:
            yield _Static(self, prefilled, widths)
        finally:
            self._in_use.release()

    def bucket(self, prefilled: Prefilled, length: int, widths: tuple[int, ...]) -> Bucket | None:
        keys, device = prefilled.own_cache.layers[0].keys, self._model.device.type
        lowered = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        sizes = len(keys), length, widths, encoded_length(prefilled), prefilled.offsets is None
        key = sizes, keys.dtype, lowered, torch.get_num_threads() > 1, repr(vars(self._model.config))
        buckets = self._buckets
        found = buckets.pop(key) if key in buckets else self._made(prefilled, length, widths)
        buckets[key] = found
        if len(buckets) > _MOST_BUCKETS:
            del buckets[next(iter(buckets))]
        self.counts[f"batch {len(keys)}"] += 1
        if isinstance(found, str):
            self.counts[f"original loop: {found}"] += 1
            warnings.warn(f"This text is decoded without static_cache: {found}.", stacklevel=1)
            return None
        return found

    def _made(self, prefilled: Prefilled, length: int, widths: tuple[int, ...]) -> Bucket | str:
        model, rows = self._model, len(prefilled.own_cache.layers[0].keys)
        if self._batches is not None and rows not in self._batches:
            return f"it was compiled for batches of {' and '.join(map(str, self._batches))}"
        if model.config._attn_implementation not in ("sdpa", "eager") or not model._can_compile_fullgraph:
            return f"{type(model).__name__} with {model.config._attn_implementation} attention takes none"
        # They serve later calls, whatever their mode.
        with torch.inference_mode(False), torch.no_grad():
            bucket = Bucket(prefilled, length)
            for width in widths:
                ids = torch.zeros(rows, width, dtype=torch.long, device=model.device)
                try:
                    bucket.steps[width] = self._prepare(model, bucket, ids, ids.new_zeros(()))
                except Unsupported as error:
                    return str(error)
        return bucket


class _Static:
    """Decodes one text."""

    def __init__(self, store: _Store, prefilled: Prefilled, widths: tuple[int, ...]) -> None:
        self._store, self._prefilled, self._widths = store, prefilled, widths
        self._bucket: Bucket | None = None
        self._growing: Growing | None = None

    def run(self, ids: Tensor, start: int) -> Tensor:
        end = start + ids.shape[1]
        if not self._growing and (not self._bucket or end > self._bucket.length):
            self._move(start, bucket_of(end))
        if self._growing:
            return self._growing.run(ids, start)
        assert self._bucket
        self._store.counts["steps"] += 1
        return self._bucket.steps[ids.shape[1]](ids, torch.full((), start, device=ids.device))

    def _move(self, start: int, length: int) -> None:
        if bucket := self._store.bucket(self._prefilled, length, self._widths):
            bucket.load(
                self._prefilled, self._bucket.own if self._bucket else tensors_of(self._prefilled.own_cache)
            )
        else:
            self.cache_of(start)
            self._growing = Growing(self._prefilled)
        self._bucket = bucket

    def cache_of(self, length: int) -> Any:
        if self._growing:
            return self._growing.cache_of(length)
        held = [buffer[:, :, :length].clone() for buffer in (self._bucket.own if self._bucket else ())]
        for layer, keys, values in zip(self._prefilled.own_cache.layers, held[::2], held[1::2], strict=False):
            layer.keys, layer.values = keys, values
        return self._prefilled.cache
