"""The devices that a search runs on, each with a baseline of its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from fusebench.benchmark.bench import Bench, device_held, open_bench, working_files
from fusebench.benchmark.inspection import Inspection, inspect
from fusebench.benchmark.sides import prepare
from fusebench.config.tune import TuneConfig
from fusebench.config.variant import Variant
from fusebench.devices import lock
from fusebench.errors import InputError
from fusebench.measure.side import Side

_CHECKED_CALLS = 2


@dataclass(frozen=True)
class DeviceSlot:
    bench: Bench
    """With the search's settings: a short check, and no profile."""
    reference: Inspection
    load_s: float
    """What it took to load and inspect the baseline."""


def open_benches(config: TuneConfig, run_dir: Path) -> list[Bench]:
    """Open a bench for each device. The config's own comes first, and the confirmation runs on it."""
    common = {"variants": [], "resume": False}
    # The run is described by the one that is opened last.
    names = [*dict.fromkeys(config.tune.devices), config.device]
    *others, first = [
        open_bench(config.model_copy(update=common | {"device": name}), run_dir) for name in names
    ]
    benches = {first.device.lock_id: first}
    for other in others:
        ours, theirs = (bench.device.fingerprint.get("device_name") for bench in (first, other))
        if (other.device.kind, theirs) != (first.device.kind, ours):
            raise InputError(
                f"tune.devices: {other.device.name} ({theirs}) is not like {first.device.name} ({ours}), "
                "so what is fastest on one need not be on the other."
            )
        benches.setdefault(other.device.lock_id, other)
    return list(benches.values())


@contextmanager
def all_held(benches: Sequence[Bench]) -> Iterator[None]:
    with ExitStack() as stack:
        # In one order for everybody, so that two runs cannot wait for each other.
        for bench in sorted(benches, key=lambda bench: bench.device.lock_id):
            held = lock.hold(bench.device, bench.config.device_options.wait_s, bench.run_dir.name)
            stack.enter_context(device_held(bench) if bench is benches[0] else held)
            stack.enter_context(working_files(bench))
        yield


def open_slot(config: TuneConfig, bench: Bench, baseline: Side) -> DeviceSlot:
    accuracy = {"calls": config.accuracy.calls or _CHECKED_CALLS, "find_module": False}
    accuracy["final_output"] = config.accuracy.final_output and config.tune.allow == "lossy"
    profile = config.profile.model_copy(update={"enabled": False})
    bench = bench.changed(accuracy=config.accuracy.model_copy(update=accuracy), profile=profile)
    start = monotonic()
    side = prepare(bench, Variant(name=f"baseline on {bench.device.name}"), baseline)
    reference = inspect(bench, replace(side, holds_out=True))
    return DeviceSlot(bench, reference, monotonic() - start)


@contextmanager
def screening_on(slots: Sequence[DeviceSlot]) -> Iterator[None]:
    """Keep one loaded worker on each device, on which the candidates are put and taken off again."""
    with ExitStack() as stack:
        for slot in slots:
            bench, reference = slot.bench, slot.reference
            stack.enter_context(
                bench.pool.screening(reference.side, reference.footprint, bench.config.measure)
            )
        yield
