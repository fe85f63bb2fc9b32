"""Giving the models of an unchanged program their recipes, each just before its first call."""

import atexit
import os
import runpy
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..import_hooks import when_imported
from .hooks import Function, Hooks
from .identity import shapes_of
from .records import VARIABLE, ApplySettings, Target, TargetTimes, write_record
from .stopwatch import Stopwatch


class Applier:
    """Only the targets' classes are wrapped, and only until all targets are found."""

    def __init__(self, settings: ApplySettings) -> None:
        self._settings, self._pid = settings, os.getpid()
        self._waiting = list(settings["targets"])
        self._hooks, self._lock = Hooks(), threading.RLock()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._changed: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
        """For each module that has been looked at, the methods that its instance now stands in for."""
        self._times: dict[str, tuple[Stopwatch, float]] = {}
        when_imported("torch", self._begin)

    def _begin(self, torch: Any) -> None:
        self._hooks.on_new_classes(torch.nn.Module, self._watch_class)
        self._hooks.spare_torchscript(torch)
        atexit.register(self._finish)

    def _watch_class(self, kind: type) -> None:
        for target in self._waiting:
            for entry in target["entries"] if target["identity"]["class_name"] == kind.__name__ else ():
                if hasattr(kind, entry):
                    self._hooks.wrap(kind, entry, partial(self._wrap_entry, kind, entry))

    def _wrap_entry(self, kind: type, entry: str, plain: Function) -> Function:
        torch = sys.modules["torch"]

        def enter(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and type(model) is kind and entry in self._look_at(model):
                return getattr(model, entry)(*args, **kwargs)
            return plain(model, *args, **kwargs)

        return enter

    def _look_at(self, model: Any) -> set[str]:
        with self._lock:
            if model not in self._changed:
                self._changed[model] = set()
                key = type(model).__name__, shapes_of(model)
                self._counts[key] += 1
                identity = {"class_name": key[0], "shapes": key[1], "number": self._counts[key]}
                if target := next((own for own in self._waiting if own["identity"] == identity), None):
                    self._take(model, target)
            return self._changed[model]

    def _take(self, model: Any, target: Target) -> None:
        self._waiting.remove(target)
        # The Pythons that this one starts, such as a compiler's, are not the program.
        os.environ.pop(VARIABLE, None)
        # A method that the program has wrapped on the instance is running now, and must not start again.
        free = {entry for entry in target["entries"] if entry not in vars(model)}
        stopwatch, start_s = Stopwatch(), time.perf_counter()
        with self._hooks.lifted():
            if target["recipe"]:
                recipe = runpy.run_path(str(Path(target["recipe"], "fusebench_recipe.py")))
                _outside_the_call(recipe["apply"], recipe["warm_up"], model=model)
            if self._settings["folder"]:
                from .timers import put_timers

                put_timers(model, target["entries"], stopwatch)
        if not self._waiting:
            self._hooks.remove()
        self._changed[model] = free & vars(model).keys()
        self._times[target["name"]] = stopwatch, time.perf_counter() - start_s
        # Handlers run in reverse order, and this one needs the device that torch_npu's shuts down.
        atexit.unregister(self._finish)
        atexit.register(self._finish)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if folder := self._settings["folder"]:
            times: dict[str, TargetTimes] = {
                name: {"calls": stopwatch.calls, "total_s": stopwatch.total_s(), "startup_s": startup_s}
                for name, (stopwatch, startup_s) in self._times.items()
            }
            write_record(folder, times)
        elif "multiprocessing" not in sys.modules or not sys.modules["multiprocessing"].parent_process():
            for target in self._waiting:
                sys.stderr.write(
                    f"fusebench: the recipe for {target['name']} was not used. This process called no "
                    f"{target['identity']['class_name']} with the layers that were tuned.\n"
                )


def _outside_the_call(*steps: Function, model: Any) -> None:
    """Do as lines after the model's loading would, where the call's inference mode is not yet in force."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.no_grad():
        for step in steps:
            step(model)
