"""Run the model as code that AOTInductor has compiled, with the weights built in.

A package serves one set of shapes. It is loaded only for the very code, weights and processor that it was
built from, and is built again for others. A call with other shapes runs without it, and says so once.
"""

import tempfile
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from ..runtime.handle import Call, Handle
from ..runtime.selecting import named_layers, select_entries
from ..runtime.unsupported import Unsupported
from . import packages
from .tracing import Structure, fingerprint, name_of, split

Runner = tuple[Call, Structure]


def apply(module: nn.Module, entries: Sequence[Sequence[str]], tuned: Sequence[str], **files: Path) -> Handle:
    """`tuned` names the calls to compile. `files` holds the package for each fingerprint that has one."""
    handle = Handle()
    for layer, method in select_entries(module, entries):
        handle.wrap(layer, partial(_Compiled, handle, tuned, files), method)
        inner = [found for _, found in named_layers(layer)]
        handle.assume(inner, "layers", "settings", "eval")
        handle.assume(inner[1:], "no hooks")
        handle.copies(inner)
    return handle


class _Compiled:
    def __init__(self, handle: Handle, tuned: Collection[str], files: Mapping[str, Path], call: Call) -> None:
        self._counts, self._tuned, self._files, self._call = handle.counts, tuned, files, call
        self._runners: dict[str, Runner] = {}
        self._load = cache(self._load_or_build)
        self._loading = threading.Lock()
        # A changed attribute of the model may be one that is built in.
        handle.resets.append(self._runners.clear)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            inputs, tensors = split((args, dict(sorted(kwargs.items()))))
            runner = self._runner_for(inputs)
        except Unsupported:
            runner = None
        if runner is None:
            warnings.warn(
                "aot_inductor was built for other inputs, so this call runs without it.", stacklevel=1
            )
            return self._call(*args, **kwargs)
        self._counts["compiled"] += 1
        run, output = runner
        return output.filled(run([tensor.contiguous() for tensor in tensors]))

    def _runner_for(self, inputs: Structure) -> Runner | None:
        if (name := name_of(inputs)) not in self._tuned:
            return None
        with self._loading:
            if name not in self._runners:
                digest, output = fingerprint(self._call, inputs)
                self._runners[name] = self._load(digest, inputs), output
            return self._runners[name]

    def _load_or_build(self, digest: str, inputs: Structure) -> Call:
        if digest in self._files:
            return packages.load(self._files[digest])
        reason = "The model's weights or code, torch or the processor differ from those of the tuning"
        warnings.warn(f"{reason}, so aot_inductor compiles again.", stacklevel=1)
        with tempfile.TemporaryDirectory() as folder:
            try:
                packages.build(self._call, inputs, path := Path(folder, "model.pt2"))
            except Exception as error:
                remedy = "It needs a C++ compiler. Or call the recipe's remove(), and tune this model."
                raise RuntimeError(f"{reason}, and compiling again failed. {remedy}") from error
            return packages.load(path)
