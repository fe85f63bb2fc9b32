"""Runs a model's calls in an engine that holds an exported copy of them, with the weights built in.

An artefact serves one form of call. It is loaded only for the very code and weights that it was built from,
and is built again for others. A call with other shapes runs without it, and says so once.
"""

import hashlib
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from . import kernel_times
from .assumptions import equal
from .buckets import Buckets, padded
from .exporting import export
from .fingerprint import fingerprint
from .handle import OUTSIDE, Call, Handle
from .selecting import named_layers, select
from .shapes import Form, form_for, warn_outside
from .structure import Structure, split_call
from .unsupported import Unsupported

Runner = Callable[[list[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Engine:
    name: str
    build: Callable[[Any, Path], None]
    """Writes an ExportedProgram into a folder."""
    load: Callable[[Path, Form], Runner]
    profile: Callable[[Path, Form], kernel_times.Profiler] | None = None
    """Loads it so that the engine times its own kernels."""
    tied_to: str = ""
    """What else an artefact is valid for, such as the processor."""
    building_again: str = "builds it again"
    remedy: str = ""
    """What building needs."""
    drops_nan: bool = False
    """It rounds a NaN to a number, so a call with one in its inputs runs without it."""

    def key(self, digest: str) -> str:
        """Name the artefact of a call with this fingerprint."""
        return hashlib.sha256(f"{digest} {self.tied_to}".encode()).hexdigest()[:32]


def run_in(
    engine: Engine,
    module: nn.Module,
    forms: Sequence[Form],
    files: Mapping[str, Path],
    buckets: Sequence[Buckets] = (),
) -> Handle:
    """`forms` are the calls that it serves. `files` holds the artefact for each key that has one."""
    handle = Handle()
    for name in dict.fromkeys(form["layer"] for form in forms):
        (layer,) = select(module, [name])
        own = [form for form in forms if form["layer"] == name]
        handle.wrap(layer, partial(_InEngine, engine, handle, layer, own, files))
        handle.wrap(layer, partial(padded, [plan for plan in buckets if plan["form"]["layer"] == name]))
        inner = [found for _, found in named_layers(layer)]
        handle.assume(inner, "layers", "settings", "eval")
        handle.assume(inner[1:], "no hooks")
        handle.copies(inner)
    return handle


@dataclass(frozen=True)
class _Loaded:
    run: Runner
    folder: Path
    scratch: object = None
    """Keeps a folder that this process has built."""


class _Preparing(threading.local):
    active = False
    """This thread traces a call, which must see the model's own code in every layer."""


_preparing = _Preparing()


class _InEngine:
    def __init__(
        self,
        engine: Engine,
        handle: Handle,
        layer: nn.Module,
        forms: list[Form],
        files: Mapping[str, Path],
        call: Call,
    ) -> None:
        self._engine, self._counts, self._forms, self._files = engine, handle.counts, forms, files
        self._call, self._layer = call, layer
        self._config: dict[str, Any] = {}
        self._ready: dict[int, tuple[_Loaded, Structure]] = {}
        self._loaded: dict[str, _Loaded] = {}
        self._loading = threading.Lock()
        # A changed attribute of the model may be one that is built in.
        handle.resets.append(self._ready.clear)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _preparing.active:
            return self._call(*args, **kwargs)
        try:
            inputs, tensors = split_call(args, kwargs)
            form = form_for(self._forms, inputs)
        except Unsupported:
            form = None
        if form is None:
            self._counts[OUTSIDE] += 1
            warn_outside(self._engine.name)
            return self._call(*args, **kwargs)
        if self._engine.drops_nan and any(x.is_floating_point() and x.isnan().any() for x in tensors):
            return self._call(*args, **kwargs)
        # The guards see a layer's own attributes, and transformers keeps its switches one level down.
        if not equal(config := getattr(vars(self._layer).get("config"), "__dict__", {}), self._config):
            self._config = dict(config)
            self._ready.clear()
        loaded, output = self._ready.get(id(form)) or self._prepare(form, inputs)
        run, engine = loaded.run, self._engine
        if kernel_times.recording and engine.profile:
            start = partial(engine.profile, loaded.folder, form)
            run = partial(kernel_times.recording.run, engine.name, loaded, start)
        self._counts["compiled"] += 1
        return output.filled(run([tensor.contiguous() for tensor in tensors]))

    def _prepare(self, form: Form, inputs: Structure) -> tuple[_Loaded, Structure]:
        with self._loading:
            if ready := self._ready.get(id(form)):
                return ready
            _preparing.active = True
            try:
                digest, output = fingerprint(self._call, inputs, form)
                if (key := self._engine.key(digest)) not in self._loaded:
                    self._loaded[key] = self._load_or_build(key, inputs, form)
            finally:
                _preparing.active = False
            self._ready[id(form)] = ready = self._loaded[key], output
            return ready

    def _load_or_build(self, key: str, inputs: Structure, form: Form) -> _Loaded:
        engine = self._engine
        if key in self._files:
            return _Loaded(engine.load(Path(self._files[key]), form), Path(self._files[key]))
        reason = "The model's weights or code, its libraries or the processor differ from those of the tuning"
        warnings.warn(f"{reason}, so {engine.name} {engine.building_again}.", stacklevel=1)
        scratch = tempfile.TemporaryDirectory()
        try:
            engine.build(export(self._call, inputs, form), folder := Path(scratch.name))
        except Exception as error:
            remedy = f"{engine.remedy} Or call the recipe's remove(), and tune this model."
            raise RuntimeError(f"{reason}, and {engine.name} could not build it again. {remedy}") from error
        return _Loaded(engine.load(folder, form), folder, scratch)
