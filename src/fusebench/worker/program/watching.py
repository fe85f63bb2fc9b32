"""Watching one process of a program from its start, and writing what was seen when it ends."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..import_hooks import when_imported
from .frames import StackSampler
from .hooks import Function
from .records import ProcessRecord, WatchSettings, write_record

if TYPE_CHECKING:
    from .intercepting import Call
    from .models import WatchedModel

_MOST_MODELS = 32
_MOST_LINES = 10
_VISIBLE = ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class Watcher:
    def __init__(self, settings: WatchSettings) -> None:
        self._settings, self._pid = settings, os.getpid()
        self._folder = Path(settings["folder"], str(self._pid))
        self._start_s = self._last_call_s = time.perf_counter()
        self._arguments, self._cwd = _arguments(), str(Path.cwd())
        self._models: list[WatchedModel] = []
        self._saved: dict[tuple[int, str], str | None] = {}
        self._running: set[int] = set()
        self._lock = threading.RLock()
        self._overhead_s, self._ranks, self._backward_ran = 0.0, 1, False
        self._stacks = StackSampler(lambda: bool(self._running))
        when_imported("torch", self._intercept)
        atexit.register(self._finish)

    def _intercept(self, torch: Any) -> None:
        from .intercepting import Interceptor

        def noting(plain: Function) -> Function:
            def differentiate(*args: Any, **kwargs: Any) -> Any:
                self._backward_ran |= not self._interceptor.thread.in_model
                return plain(*args, **kwargs)

            return differentiate

        self._interceptor = Interceptor(self._around, self._note_constructor)
        if self._settings["keep_calls"]:
            for name in ("backward", "grad"):
                self._interceptor.hooks.wrap(torch.autograd, name, noting)

    def _note_constructor(self, kind: type) -> None:
        if code := getattr(getattr(kind, "__init__", None), "__code__", None):
            self._stacks.constructors.add(code)

    @contextmanager
    def _around(self, call: "Call") -> Iterator[None]:
        if os.getpid() != self._pid:
            yield
            return
        thread = self._interceptor.thread
        self._running.add(threading.get_ident())
        try:
            with self._lock:
                start_s = time.perf_counter()
                model = self._model_of(call)
                if model:
                    model.see(call)
                self._overhead_s += time.perf_counter() - start_s
            if model is None:
                yield
                return
            thread.around_layer = model.timing_layer if self._settings["time_layers"] else None
            with model.stopwatch.timing(next(call.owner.parameters()).device):
                yield
            if model.record["first_call_file"] and model.stopwatch.calls == 1:
                from .copies import digest_of

                # Without a digest the copy is not used.
                with suppress(RuntimeError):
                    model.record["first_output"] = digest_of(call.output)
        finally:
            thread.around_layer, self._last_call_s = None, time.perf_counter()
            self._running.discard(threading.get_ident())

    def _model_of(self, call: "Call") -> "WatchedModel | None":
        from .models import WatchedModel

        known = next((model for model in self._models if model.model() is call.owner), None)
        if known or len(self._models) >= _MOST_MODELS:
            return known
        self._models.append(model := WatchedModel(call, self._models))
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            self._ranks = distributed.get_world_size()
        if self._settings["keep_calls"] and not model.record["obstacle"] and self._ranks == 1:
            self._keep(model, call)
        # Handlers run in reverse order, and this one needs the device that torch_npu's shuts down.
        atexit.unregister(self._finish)
        atexit.register(self._finish)
        return model

    def _keep(self, model: "WatchedModel", call: "Call") -> None:
        if not find_spec("cloudpickle"):
            sys.path.append(self._settings["cloudpickle"])
        from .sampling import CallSample

        number, pipeline = len(self._models), call.pipeline
        model.sample = CallSample(self._folder / f"sample-{number}", model.record["device"])
        if pipeline:
            model.sample.offer_whole_job(pipeline[0])
            # Its components share one file.
            key = id(pipeline[0].owner), model.record["device"]
            if key not in self._saved:
                self._saved[key] = self._save(pipeline[0].owner, number)
            model.record["model_file"] = self._saved[key]
        else:
            model.record["model_file"] = self._save(call.owner, number)
        if model.record["model_file"]:
            file = self._folder / f"first-{number}.pt"
            model.record["first_call_file"] = model.sample.save_apart(call, model.entry_of(call), file)

    def _save(self, holder: Any, number: int) -> str | None:
        """Return the file, or None if workers must get the model by running the program."""
        from torch import nn

        from .. import sending

        parts = [holder] if isinstance(holder, nn.Module) else vars(holder).values()
        weights = [weight for part in parts if isinstance(part, nn.Module) for weight in part.parameters()]
        file = self._folder / f"model-{number}.pt"
        try:
            if sum(weight.nbytes for weight in weights) > self._settings["model_limit_bytes"]:
                return None
            # A class of the script itself is saved with its methods, which must be its own.
            with self._interceptor.hooks.lifted():
                sending.save(holder, file)
        except Exception:
            file.unlink(missing_ok=True)
            return None
        return str(file)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        stacks, finishing_s = self._stacks, time.perf_counter()
        total_s = max(stacks.last_seen_s, self._last_call_s) - self._start_s - self._overhead_s
        models = [
            model.finish(self._folder / f"calls-{number}.pt", self._backward_ran)
            for number, model in enumerate(self._models, 1)
        ]
        record: ProcessRecord = {
            "python": sys.executable,
            "arguments": self._arguments,
            "cwd": self._cwd,
            "import_path": [str(Path(self._cwd, folder)) for folder in sys.path],
            "has_torch": "torch" in sys.modules,
            "ranks": self._ranks,
            "visible_devices": {name: os.environ[name] for name in _VISIBLE if name in os.environ},
            "total_s": total_s,
            "overhead_s": self._overhead_s + time.perf_counter() - finishing_s,
            "importing_s": stacks.importing_s,
            "loading_s": stacks.loading_s,
            "lines": dict(stacks.lines.most_common(_MOST_LINES)),
            "models": models,
        }
        write_record(self._settings["folder"], record)


def _arguments() -> list[str]:
    """While Python starts, `sys.argv` has -m or -c in the place of the module or the code."""
    given = sys.orig_argv[-len(sys.argv) :]
    if (option := sys.argv[0]) in ("-m", "-c"):
        return [option, given[0].removeprefix(option), *given[1:]]
    return given
