"""Runs torch.profiler inside a program that knows nothing of it. It is put on the path as sitecustomize.py.

The profiler starts when the program itself has imported torch, so that variables which it sets before
still count, and it stops at exit. This file runs under the program's own Python, and imports nothing of ours.
"""

# Each import here would slow every Python that the program starts, so pathlib and contextlib are left out.
# ruff: noqa: PTH118, PTH120, PTH123, SIM105

from __future__ import annotations

import atexit
import importlib
import json
import os
import sys
from typing import Any

SETTINGS = "FUSEBENCH_TRACE"


class Tracer:
    """One process's recording. It leaves `<pid>.state`, and `<pid>.pt.trace.json` once it is complete."""

    def __init__(self, torch: Any, settings: dict[str, Any]) -> None:
        self.pid = os.getpid()
        self.stem = os.path.join(settings["folder"], str(self.pid))
        self.running = False
        options = {"use_device": "cuda"} if settings["cuda"] else {}
        # Recording every thread loses the allocations, and older releases cannot do it.
        if not settings["memory"]:
            try:
                options["experimental_config"] = torch.profiler._ExperimentalConfig(profile_all_threads=True)
            except (AttributeError, TypeError):
                pass
        # torch.profiler.profile is a layer over this one that imports the compiler, which takes seconds.
        self.profile = torch.autograd.profiler.profile(
            use_kineto=True,
            record_shapes=settings["shapes"],
            profile_memory=settings["memory"],
            with_stack=settings["stacks"],
            **options,
        )
        self.profile.__enter__()
        self.running = True
        self.rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None
        if self.rank is not None:
            torch.autograd._add_metadata_json("distributedInfo", json.dumps({"rank": self.rank}))
        self.note("running")
        self.stop_before(torch.autograd.profiler.profile, "__enter__")
        self.stop_before(torch.profiler.profile, "prepare_trace")
        atexit.register(self.finish, "complete")

    def note(self, state: str) -> None:
        with open(self.stem + ".state", "w") as file:
            json.dump({"state": state, "rank": self.rank}, file)

    def stop_before(self, profile_class: Any, method: str) -> None:
        """End our trace where the program starts its own profiler, since two at once crash torch."""
        start = getattr(profile_class, method)

        def start_alone(profile: Any) -> Any:
            if getattr(profile, "enabled", True):
                self.finish("superseded")
            return start(profile)

        setattr(profile_class, method, start_alone)

    def finish(self, state: str) -> None:
        if not self.running or os.getpid() != self.pid:
            return
        self.running = False
        self.profile.__exit__(None, None, None)
        self.profile.export_chrome_trace(self.stem + ".pt.trace.json")
        self.note(state)


class AfterTorch:
    """An import hook that finds torch as usual, and starts the trace once it has loaded."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_trace(module: Any) -> None:
            load(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                try:
                    Tracer(module, self.settings)
                except Exception as error:
                    sys.stderr.write(f"fusebench: torch.profiler did not start: {error!r}\n")

        loader.exec_module = load_and_trace
        return spec


def install() -> None:
    if SETTINGS in os.environ:
        sys.meta_path.insert(0, AfterTorch(json.loads(os.environ[SETTINGS])))
    # This file hides the installation's own sitecustomize, if there is one.
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    install()
