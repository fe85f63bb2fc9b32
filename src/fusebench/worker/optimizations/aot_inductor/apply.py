"""Run the model as code that AOTInductor has compiled, with the weights built in.

A package serves one form of call. It is loaded only for the very code, weights and processor that it was
built from, and is built again for others. A call with other shapes runs without it, and says so once.
"""

import tempfile
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..runtime.buckets import Buckets, padded
from ..runtime.exporting import export
from ..runtime.handle import Call, Handle
from ..runtime.selecting import named_layers, select
from ..runtime.shapes import Form, form_for, warn_outside
from ..runtime.structure import Structure, split_call
from ..runtime.unsupported import Unsupported
from . import packages
from .tracing import fingerprint

Runner = tuple[Call, Structure]


def apply(module: nn.Module, forms: Sequence[Form], buckets: Sequence[Buckets] = (), **files: Path) -> Handle:
    """`forms` are the calls to compile. `files` holds the package for each fingerprint that has one."""
    handle = Handle()
    for name in dict.fromkeys(form["layer"] for form in forms):
        (layer,) = select(module, [name])
        handle.wrap(
            layer, partial(_Compiled, handle, [form for form in forms if form["layer"] == name], files)
        )
        handle.wrap(layer, partial(padded, [plan for plan in buckets if plan["form"]["layer"] == name]))
        inner = [found for _, found in named_layers(layer)]
        handle.assume(inner, "layers", "settings", "eval")
        handle.assume(inner[1:], "no hooks")
        handle.copies(inner)
    return handle


class _Compiled:
    def __init__(self, handle: Handle, forms: list[Form], files: Mapping[str, Path], call: Call) -> None:
        self._counts, self._forms, self._files, self._call = handle.counts, forms, files, call
        self._runners: dict[int, Runner] = {}
        self._loaded: dict[str, Call] = {}
        self._loading = threading.Lock()
        # A changed attribute of the model may be one that is built in.
        handle.resets.append(self._runners.clear)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            inputs, tensors = split_call(args, kwargs)
            runner = self._runner_for(inputs)
        except Unsupported:
            runner = None
        if runner is None:
            warn_outside("aot_inductor")
            return self._call(*args, **kwargs)
        self._counts["compiled"] += 1
        run, output = runner
        return output.filled(run([tensor.contiguous() for tensor in tensors]))

    def _runner_for(self, inputs: Structure) -> Runner | None:
        if (form := form_for(self._forms, inputs)) is None:
            return None
        with self._loading:
            if id(form) not in self._runners:
                digest, output = fingerprint(self._call, inputs, form)
                if digest not in self._loaded:
                    self._loaded[digest] = self._load_or_build(digest, inputs, form)
                self._runners[id(form)] = self._loaded[digest], output
            return self._runners[id(form)]

    def _load_or_build(self, digest: str, inputs: Structure, form: Form) -> Call:
        if digest in self._files:
            return packages.load(self._files[digest])
        reason = "The model's weights or code, torch or the processor differ from those of the tuning"
        warnings.warn(f"{reason}, so aot_inductor compiles again.", stacklevel=1)
        with tempfile.TemporaryDirectory() as folder:
            try:
                packages.build(export(self._call, inputs, form), path := Path(folder, "model.pt2"))
            except Exception as error:
                remedy = "It needs a C++ compiler. Or call the recipe's remove(), and tune this model."
                raise RuntimeError(f"{reason}, and compiling again failed. {remedy}") from error
            return packages.load(path)
