"""One side alone in a fresh process: its output, the proof of its changes, and its memory."""

import platform
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from fusebench import runs
from fusebench.accuracy.outputs import SavedCall, first_nonfinite, read_outputs
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.calls import AS_IT_IS, Calls, make_calls, outputs_folder
from fusebench.benchmark.faults import faults_of
from fusebench.benchmark.origins import own_files_only, refuse_shared_copies
from fusebench.errors import InputError, suggest
from fusebench.measure.conditions import cores_for, describe_conditions, threads_of
from fusebench.measure.launcher import UNKNOWN_MEMORY
from fusebench.measure.pool import Footprint
from fusebench.measure.ranks import straggler
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault, Worker
from fusebench.result import BenchmarkResult, Proof
from fusebench.worker.protocol import Products, RecipeCall, SideInfo
from fusebench.worker.readings import LATENCY, PEAK_MEMORY, RATE
from fusebench.worker.session import Session


@dataclass(frozen=True)
class Inspection:
    """It is stored for `--resume`, all but `side`, so every field must go through JSON and back."""

    side: Side
    notes: list[str]
    steps_per_sample: int
    has_module: bool
    can_profile: bool
    has_output: bool
    calls: Calls
    products: Annotated[Products | None, AS_IT_IS]
    """None where they cannot be watched."""
    proofs: list[Proof]
    peak_bytes: int | None
    held_bytes: int | None
    free_bytes: int | None
    precisions: set[str]
    fingerprint: dict[str, str | None]
    software: dict[str, str | None]
    """A stamp for each file or folder that its code came from, outside its workspace."""
    repeats: bool = False
    """Its step keeps no state, so a process that has already made steps is as good as a new one."""
    startup_s: float = 0.0
    """Applying its optimisations and making its first call, compiling included."""
    recipe_calls: Annotated[list[RecipeCall], AS_IT_IS] = field(default_factory=list)
    items: dict[str, float] = field(default_factory=dict)
    """What one step gets done."""
    layers: int = 0
    """Those of its module that hold weights."""
    straggler: tuple[int, float] | None = None
    """The rank that the others wait for, and for how many seconds a step."""

    @property
    def footprint(self) -> Footprint:
        held = self.held_bytes or 0
        device_bytes = 0 if self.free_bytes is None else held + self.free_bytes
        return Footprint(self.repeats, max(self.peak_bytes or 0, held), device_bytes)


_STEPS_FOR_A_STRAGGLER = 6


def not_finite(calls: Sequence[SavedCall], ignore: Sequence[str]) -> str | None:
    found = ((call, first_nonfinite(read_outputs(call.folder, ignore))) for call in calls)
    return next((f"{name} has NaN or Inf in {call.label}" for call, name in found if name), None)


@faults_of("inspect")
def inspect(bench: Bench, side: Side, reference: Inspection | None = None) -> Inspection:
    """Load a side and make its checked calls. Without `reference`, it is to be a reference itself."""
    if side.compiles or not bench.pool.screens(side):
        bench.tell(side.name, 0, "loading it, and taking its output")
    try:
        with own_files_only(bench, side, reference):
            inspection = _inspect(bench, side, reference) or _inspect(bench, side, reference)
        assert inspection
        if reference is None:
            _describe_run(bench, inspection)
            if flaw := not_finite(inspection.calls.saved, bench.config.accuracy.ignore or ()):
                raise SideFault(side.name, f"its {flaw}")
        else:
            refuse_shared_copies(reference, inspection)
            _require_same_traffic(reference, inspection)
    except SideFault as fault:
        shutil.rmtree(outputs_folder(bench, side), ignore_errors=True)
        bench.pool.release(side.name)
        if bench.pool.free_memory_after(fault):
            return inspect(bench, side, reference)
        if fault.bad_input and reference is None:
            raise InputError(fault.reason) from None
        raise
    return inspection


def _require_same_traffic(reference: Inspection, actual: Inspection) -> None:
    ours, theirs = (len(side.calls.traffic) for side in (reference, actual))
    if ours != theirs:
        reason = f"it has {theirs} timed inputs and its reference has {ours}, so their times do not compare"
        raise SideFault(actual.side.name, reason)


def _inspect(bench: Bench, side: Side, reference: Inspection | None) -> Inspection | None:
    """Return None if finding the optimisations' places moved the step on. The next process is told them."""
    shutil.rmtree(outputs_folder(bench, side), ignore_errors=True)
    with bench.pool.for_inspection(side) as worker:
        if worker.loaded[side.name]["has_stepped"] and not (reference and reference.repeats):
            return None
        inspection = _observe(bench, side, worker)
        bench.pool.offer(side, inspection.footprint, (reference or inspection).footprint)
    return inspection


def _observe(bench: Bench, side: Side, worker: Worker) -> Inspection:
    name, info = side.name, worker.loaded[side.name]
    # A candidate on another side's model holds only entries of the catalogue, which declare their precision.
    is_screened = len(worker.loaded) > 1
    # A search has proved each entry alone before it combines them.
    is_proved = is_screened and side.holds_out and len(side.optimizations) > 1 and not side.compiles
    calls = make_calls(bench, side, worker, info)
    _require_deciding_metric(bench, side, worker, info)
    returned = read_outputs(calls.saved[0].folder).values()
    inspection = Inspection(
        side=side,
        notes=info["notes"],
        steps_per_sample=info["steps_per_sample"],
        has_module=info["has_module"],
        can_profile=info["can_profile"],
        has_output=info["has_output"],
        calls=calls,
        products=None,
        proofs=[] if is_proved else [Proof(**proof) for proof in worker.ask(Session.prove, name)],
        **(UNKNOWN_MEMORY if is_screened else side.launcher.memory(worker, side)),
        precisions={
            *(output.dtype for output in returned if output.dtype),
            *worker.ask(Session.precisions, name),
        },
        fingerprint=worker.ask(Session.fingerprint, name),
        software=worker.ask(Session.software, name),
        repeats=calls.reusable or side.launcher.is_reusable,
        startup_s=worker.startup_s(name),
        recipe_calls=info["recipe_calls"],
        items=info["items"],
        layers=info["layers"],
    )
    if side.worker_ranks > 1:
        inspection = replace(
            inspection, straggler=_straggler(bench, side, worker, calls.step_s, not side.compiles)
        )
    # Last, since watching every operator can upset a compiler. A user's code may autocast inside.
    if info["can_profile"] and not (side.compiles or is_screened):
        try:
            products = worker.ask(Session.products, name)
        except SideFault:
            return replace(inspection, repeats=False)
        return replace(
            inspection, products=products, precisions={*inspection.precisions, *products["dtypes"]}
        )
    return inspection


def _straggler(
    bench: Bench, side: Side, worker: Worker, step_s: float, watch: bool
) -> tuple[int, float] | None:
    settings = bench.config.measure
    # As in the timing. Of two ranks that happen to share a core, one would be late.
    threads = max(
        threads_of(side, settings), worker.ask(Session.threads, side.name, threads_of(side, settings))
    )
    worker.ask(Session.settle, side.name, cores_for(side, settings, threads))
    steps = [worker.ask(Session.arrivals, side.name, watch) for _ in range(1 + _STEPS_FOR_A_STRAGGLER)]
    # The first pays for starting to watch, and watching makes all of them longer.
    watched_s = (steps[-1][0][-1] - steps[0][0][-1]) / _STEPS_FOR_A_STRAGGLER
    return straggler(steps[1:], max(step_s, watched_s))


def _require_deciding_metric(bench: Bench, side: Side, worker: Worker, info: SideInfo) -> None:
    if wanted := bench.config.measure.metric:
        own = side.launcher.metric_names(worker, side)
        known = dict.fromkeys([LATENCY, *own, *(item + RATE for item in info["items"]), PEAK_MEMORY])
        if wanted not in known:
            reason = f"measure.metric: the workload has no '{wanted}'. {suggest(wanted, known)}"
            raise SideFault(side.name, reason, bad_input=True)


def _describe_run(bench: Bench, inspection: Inspection) -> None:
    device, notes = bench.device, inspection.notes
    # torch_npu names an NPU in full, and npu-smi does not always.
    own = (
        {"device_name"} & inspection.fingerprint.keys()
        if device.kind == "npu" and inspection.side.launcher.in_process
        else ()
    )
    known = {key: value for key, value in device.fingerprint.items() if value is not None and key not in own}
    host = {"os": platform.platform(), **describe_conditions(inspection.side, bench.config.measure)}
    if bench.config.profile.enabled and not inspection.side.launcher.can_profile(inspection.can_profile):
        notes = [*notes, "The workload runs no torch operator, so there is no operator profile."]
    with runs.edit_result(bench.run_dir, BenchmarkResult) as result:
        assert result.workload
        result.workload = result.workload.model_copy(update={"notes": notes, "media": inspection.calls.media})
        result.fingerprint = device.fingerprint | inspection.fingerprint | known | host
