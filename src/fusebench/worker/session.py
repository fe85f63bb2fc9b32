"""What the host can ask of a worker. Each public method is one request, about the side that it names."""

import gc
import os
import platform
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import fingerprint, outputs, precision, ranks, seeds
from .backends import create_backend
from .backends.kineto import TRACE
from .children import watched_children
from .errors import WorkloadError
from .examining import Examiner
from .labels import labelled
from .loaded_side import LoadedSide
from .optimizations.plans import PlanStore
from .product_costs import product_costs
from .protocol import (
    CallSpec,
    Examined,
    Floor,
    MemoryUse,
    OutputSummary,
    Products,
    Proved,
    Recompilation,
    SideInfo,
    SideSpec,
)
from .provenance import Provenance
from .quality import evaluate, score
from .runtime_kernels import recorded_into
from .stepping import StepTimer
from .workloads import build_workload
from .workloads.base import Request

_PARALLEL_LOAD = 1.15
_SAMPLE_EVERY_S = 0.005


class Session:
    def __init__(self) -> None:
        self._sides: dict[str, LoadedSide] = {}
        self._provenance = Provenance()
        self._timers: dict[str, StepTimer] = {}
        self._examiners: dict[str, Examiner] = {}
        # By the step itself, which two sides of one process may share.
        self._calls: Counter[int] = Counter()
        self._rank = ranks.Rank.of_this_process()

    def load(self, name: str, spec: SideSpec, reuse: str | None = None) -> SideInfo:
        """Make a side ready under its name: built anew, or on the model of the side named by `reuse`."""
        if reuse is None:
            seeds.seed_now_and_on_import()
            own = self._provenance.enter(spec)
            # A program that opens the device itself must find none of its memory taken by us.
            device = self._rank.device(spec["device"])
            backend = create_backend(device if spec["in_process"] else "cpu")
            self._rank.join(device)
            places = self._provenance.workspace, Path(spec["scratch"])
            request = Request(device, own["params"], own["settings"], *places, self._rank)
            workload = build_workload(spec["kind"], request)
            if spec["holds_out"]:
                workload.inputs.hold_out()
            elif not spec["settings"].get("in_tuning"):
                workload.inputs.planned = workload.inputs.timed
        else:
            workload, backend = self._sides[reuse].workload, self._sides[reuse].backend
        # A rank that took another's plan would skip the step that finds it, and its collectives.
        # A confirmation takes the search's plan, so that it is tried on inputs that it was not fitted to.
        unrelated = dict.fromkeys(("optimizations", "watched", "holds_out"))
        plans = PlanStore(self._rank.folder(spec["scratch"]) / "plans", {**spec, **unrelated})
        start = time.perf_counter()
        self._sides[name] = LoadedSide(workload, backend, spec["optimizations"], plans)
        prepare_s = time.perf_counter() - start
        self._timers[name], inputs = StepTimer(self._sides[name], spec["watched"]), workload.inputs
        # A side that drew more while it was built still draws the same in its steps.
        seeds.seed_now()
        return {
            "notes": workload.notes,
            "has_output": workload.has_output,
            "has_module": workload.module is not None,
            "has_final": workload.final is not None,
            "can_profile": workload.can_profile,
            "self_timed": workload.reported_s is not None,
            "has_metrics": workload.metrics is not None,
            "items": {item: count * max(1, len(inputs.timed)) for item, count in workload.items.items()},
            "layers": sum(bool(layer._parameters) for layer in workload.module.modules())
            if workload.module is not None
            else 0,
            "steps_per_sample": workload.steps_per_sample,
            "steps_by_probe": self._sides[name].stepper is workload.probe,
            "traffic": list(inputs.shapes),
            "timed_inputs": list(inputs.timed),
            "unseen_shapes": inputs.unseen_shapes,
            "further_inputs": len(inputs.choices) - inputs.first_further,
            "other_shapes": workload.inputs.other_shapes,
            "has_stepped": self._sides[name].has_stepped,
            "prepare_s": prepare_s,
            "recipe_calls": [call for entry in self._sides[name].optimizations for call in entry.steps],
        }

    def unload(self, name: str) -> None:
        """Forget a side that was loaded on another's model."""
        # Timing has put all that the side holds out of the collector's reach.
        gc.unfreeze()
        self._calls.pop(id(self._sides[name].stepper), None)
        self._sides[name].close()
        for known in (self._sides, self._examiners, self._timers):
            known.pop(name, None)

    def time(self, name: str, loops: int = 1) -> float:
        """Returns the mean seconds of `loops` steps. The device is idle before and after each."""
        side = self._sides[name]
        self._provenance.stop_noting()
        self._calls[id(side.stepper)] += loops
        with side.active():
            self._rank.wait_for_all()
            wall_s = self._timers[name].turn(loops, self._calls[id(side.stepper)])
        seconds = wall_s / loops
        if side.workload.reported_s:
            seconds = side.workload.reported_s()
        if not 0 < seconds < float("inf"):
            raise WorkloadError(f"a step's time must be a positive number, and was {seconds}")
        return seconds

    def readings(self, name: str, turns: int) -> list[dict[str, float]]:
        """Return the workload's own metrics, and its time by shape, in the last `turns` turns."""
        readings, self._timers[name].readings = self._timers[name].readings, []
        return readings[-turns:]

    def recompilations(self, name: str) -> list[Recompilation]:
        """Return the calls that have compiled since the side was settled."""
        return self._timers[name].recompilations

    def metric_names(self, name: str) -> list[str]:
        """Name the workload's own metrics. It must have made a call."""
        metrics = self._sides[name].workload.metrics
        return list(metrics()) if metrics else []

    def control(self, name: str, control: str, *arguments: Any) -> Any:
        """Call one of the workload's `controls`."""
        return self._sides[name].workload.controls[control](*arguments)

    def arrivals(self, name: str, watch: bool) -> list[list[float]]:
        """Return for each rank when it reached each collective of one step, and the step's end."""
        side = self._sides[name]
        with side.active():
            self._rank.wait_for_all()
            return [ranks.arrivals(side.step, side.backend.synchronize, watch)]

    def threads(self, name: str, given: int = 1) -> int:
        """Count the cores that the workload uses beyond `given` threads, so that pinning takes none away."""
        torch, pools = sys.modules.get("torch"), sys.modules.get("multiprocessing")
        chosen: int = torch.get_num_threads() if torch else 1
        # A pool seldom keeps all its cores busy, so any sign of one counts for all there are.
        busy_cores = max(timer.busy_cores for timer in self._timers.values())
        pooled = busy_cores > _PARALLEL_LOAD * max(chosen, given) or (pools and pools.active_children())
        return os.cpu_count() or 1 if pooled else chosen

    def settle(self, name: str, cores: list[int] | None) -> None:
        """Prepare for timing, once loading is over."""
        side = self._sides[name]
        self._timers[name].recompilations.clear()
        # Then a worker that has been used before is at the same step as a fresh one.
        if side.rewind():
            self._calls[id(side.stepper)] = 0
            self.summaries(name)
        # Otherwise a full collection walks all that was imported, inside some unlucky step.
        gc.freeze()
        if cores:
            for thread in Path("/proc/self/task").iterdir():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), self._rank.cores(cores))

    def prove(self, name: str) -> list[Proved]:
        return self._sides[name].prove()

    def can_generate(self, name: str) -> bool:
        """Return whether the side's module holds a transformers model that can generate text."""
        if (module := self._sides[name].workload.module) is None:
            return False
        from .optimizations.finding.generating import can_generate

        return any(map(can_generate, module.modules()))

    def product_costs(self, name: str, dtypes: list[str]) -> dict[str, float]:
        return product_costs(self._sides[name], dtypes)

    def floor(self, name: str) -> Floor | None:
        from .floor import floor_of

        return floor_of(self._sides[name])

    def save_output(self, name: str, folder: str) -> None:
        side = self._sides[name]
        seeds.seed_now()
        with side.active():
            outputs.save(side.wrap(side.workload.probe)(), Path(folder))

    def examine(self, name: str, call: CallSpec) -> Examined:
        """Make one call, and save its output for the accuracy check."""
        side = self._sides[name]
        if name not in self._examiners:
            self._examiners[name] = Examiner(side)
        self._calls[id(side.stepper)] += side.stepper is side.workload.probe and not call["input"]
        media = None if self._rank.number else call["media"]
        folder = str(self._rank.folder(call["folder"]))
        return self._examiners[name].examine({**call, "folder": folder, "media": media})

    def summaries(self, name: str) -> list[OutputSummary]:
        """Return the summaries of the timed steps' outputs, since this was last asked."""
        monitor = self._timers[name].monitor
        return monitor.report() if monitor else []

    def quality(
        self, name: str, function: str, params: dict[str, Any], reference: str, actual: str
    ) -> float | None:
        """Call a quality function on two saved outputs. It needs no loaded side."""
        return score(function, params, Path(reference), Path(actual))

    def evaluate(self, name: str, function: str, params: dict[str, Any]) -> list[float | None]:
        """Score the side's module on the user's examples."""
        return evaluate(self._sides[name], function, params)

    def save_module_outputs(self, name: str, folder: str) -> None:
        from .module_outputs import record

        side = self._sides[name]
        seeds.seed_now()
        with side.active():
            record(side.workload.module, side.wrap(side.workload.probe), Path(folder))

    def memory(self, name: str) -> MemoryUse:
        side, backend = self._sides[name], self._sides[name].backend
        self._examiners.pop(name, None)
        backend.reset_peak_memory()
        with side.active(), watched_children(_SAMPLE_EVERY_S) as children:
            self._timers[name].completion.wait(side.step())
            backend.synchronize()
        peak = backend.peak_memory_bytes()
        if peak and backend.device == "cpu":
            peak += children.peak_bytes
        held, free = backend.memory_headroom() or (None, None)
        return {"peak_bytes": peak, "held_bytes": held, "free_bytes": free}

    def precisions(self, name: str) -> list[str]:
        """Return the floating-point types that this side holds, or that its optimisations declare."""
        side = self._sides[name]
        declared = {entry.precision for entry in side.optimizations if entry.precision}
        return sorted(precision.of_parameters(side.workload.module) | declared)

    def products(self, name: str) -> Products:
        side = self._sides[name]
        with side.active():
            return precision.products_of(side.step)

    def profile(
        self,
        name: str,
        folder: str,
        options: dict[str, Any],
        targets: list[dict[str, Any]],
        modules: bool = False,
    ) -> None:
        """Profile the side. The modules that the optimisations in `targets` would change get a range.

        With `modules` every module gets one, which costs time between the operators.
        """
        side = self._sides[name]
        own = self._rank.folder(folder)
        own.mkdir(parents=True, exist_ok=True)
        with side.active(), labelled(side, targets, modules), recorded_into(own / TRACE):
            side.backend.profile(side.step, own, options)

    def parse_profiles(self, name: str, folder: str) -> None:
        """Turns the NPU's raw profiler data below `folder` into tables. It needs no loaded side."""
        from .backends.npu import parse_profiles

        parse_profiles(Path(folder))

    def fingerprint(self, name: str) -> dict[str, str | None]:
        described = self._sides[name].backend.describe()
        return {"python": platform.python_version(), **fingerprint.loaded_packages(), **described}

    def software(self, name: str) -> dict[str, str | None]:
        return self._provenance.software(self._sides[name].workload.files)
