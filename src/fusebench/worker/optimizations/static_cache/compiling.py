"""Compiles a decoding step for a CPU, piece by piece, with AOTInductor.

The weights are inputs of the compiled code. So it is small, serves any weights and any length of the cache,
and is loaded only for the very operators that this process has recorded.
"""

import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..aot_inductor.apply import load
from ..runtime.fingerprint import processor
from ..runtime.handle import Call
from ..runtime.tracing import as_traced
from ..runtime.unsupported import Unsupported
from .buckets import Bucket, Step
from .products import AsLoops, Weights
from .recording import Piece, Recorder, pieces_of

_INDUCTOR = {
    "cpp.enable_floating_point_contract_flag": "fast",
    # Otherwise a product's input, such as a norm's output, is computed again for each row of the weight.
    "realize_reads_threshold": 1,
}
# Relative L2. It is far above any rounding, and far below the error of a step that ignores an input.
_MOST_ERROR = 0.1
_MOST_PIECES = 10
# torch restores a flag of the whole process when a dispatch mode ends, so two must not overlap.
_RECORDING = threading.Lock()
_LOADED: dict[str, Call] = {}


class Compiler:
    def __init__(self, files: Mapping[str, Path], folder: Path | None = None) -> None:
        """`files` holds the package for each name that has one. With `folder`, new ones are kept there."""
        self.files, self._folder = dict(files), folder
        self._weights: Weights = {}

    def step(self, model: nn.Module, bucket: Bucket, ids: Tensor, start: Tensor) -> Step:
        recorder = Recorder(bucket.own[::2])
        parameters = {id(getattr(layer, name)) for layer in model.modules() for name in layer._parameters}
        inputs = [recorder.number_of(tensor) for tensor in (ids, start)]
        with _RECORDING, as_traced(), recorder, AsLoops(self._weights, parameters, recorder.without_values):
            logits = bucket.forward(ids, start)
        pieces = pieces_of(recorder, logits, bucket.lengths)
        if (kinds := len({piece.digest for piece in pieces})) > _MOST_PIECES:
            raise Unsupported(
                f"the model's layers are of {kinds} kinds, and at most {_MOST_PIECES} are compiled"
            )
        held = [None if number in recorder.made else tensor for number, tensor in enumerate(recorder.tensors)]
        runs = [(self._runner(piece), piece.reads, piece.writes) for piece in pieces]
        step = _Chain(runs, held, inputs, recorder.number_of(logits))
        # Other tokens at another place show whether the recording has kept either as a constant. They follow
        # a real first token and differ, since a model magnifies its rounding on a text like none it has seen.
        vocabulary = logits.shape[-1]
        step(ids, start)
        ids, start = (ids + torch.arange(ids.shape[1]) + vocabulary // 3) % vocabulary, start + 1
        actual, expected = step(ids, start).float(), bucket.forward(ids, start).float()
        if not (actual - expected).norm() <= _MOST_ERROR * expected.norm():
            raise Unsupported("the compiled decoding step gives other logits than the model's own code")
        return step

    def _runner(self, piece: Piece) -> Call:
        parallel = torch.get_num_threads() > 1
        about = piece.digest, torch.__version__, processor(), parallel, _INDUCTOR
        name = hashlib.sha256(repr(about).encode()).hexdigest()[:32]
        if self._folder:
            self.files[name] = self._folder / f"{name}.pt2"
            if not self.files[name].is_file():
                _build(piece, parallel, draft := self._folder / f"{name}.{os.getpid()}.pt2")
                draft.replace(self.files[name])
        if name in self.files and name not in _LOADED:
            _LOADED[name] = load(self.files[name])
        if name not in _LOADED:
            if self.files:
                reason = (
                    "The model's code, torch, the processor or its threads differ from those of the tuning"
                )
                warnings.warn(f"{reason}, so static_cache compiles again.", stacklevel=1)
            with tempfile.TemporaryDirectory() as folder:
                _build(piece, parallel, path := Path(folder, "piece.pt2"))
                _LOADED[name] = load(path)
        return _LOADED[name]


def _build(piece: Piece, parallel: bool, path: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    example = piece.example()
    shapes = tuple(
        {axis.axis: torch.export.Dim.AUTO for axis in piece.varying if axis.input == number}
        for number in range(len(example))
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # The recorded operators hold all that autocast has done.
        with torch.autocast("cpu", enabled=False):
            program = torch.export.export(piece, example, dynamic_shapes=(shapes,), strict=False)
            settings = _INDUCTOR | {"cpp.dynamic_threads": parallel}
            aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise Unsupported(
            f"torch cannot compile the decoding step: {type(error).__name__}: {cause}"
        ) from error


class _Chain:
    """Runs the pieces in turn. Each gets its inputs from one list, and puts its outputs there."""

    def __init__(
        self, runs: list[tuple[Call, list[int], list[int]]], held: list[Any], inputs: list[int], output: int
    ) -> None:
        places = {*inputs, *(number for _, reads, writes in runs for number in (*reads, *writes))}
        at = {number: place for place, number in enumerate(places)}
        self._held = [held[number] for number in at]
        self._runs = [
            (run, [at[number] for number in reads], [at[number] for number in writes])
            for run, reads, writes in runs
        ]
        self._ids, self._start, self._output = at[inputs[0]], at[inputs[1]], at[output]

    def __call__(self, ids: Tensor, start: Tensor) -> Tensor:
        values = self._held.copy()
        values[self._ids], values[self._start] = ids.long().contiguous(), start
        for run, reads, writes in self._runs:
            for place, value in zip(writes, run([values[place] for place in reads]), strict=True):
                values[place] = value
        logits: Tensor = values[self._output]
        return logits
