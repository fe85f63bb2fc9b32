"""Records how little time the device needs for the step, so that a user knows when to stop tuning."""

from contextlib import suppress

from fusebench import runs
from fusebench.accuracy.limits import lowest_precision
from fusebench.measure.worker import SideFault, time_limit
from fusebench.result import Floor, TuneResult
from fusebench.tune.slots import DeviceSlot
from fusebench.worker.session import Session

_LEAST_LIMIT_S = 20


def measure_floor(slot: DeviceSlot) -> None:
    """A run whose floor cannot be measured has none. Nor has a step that torch does not run in the worker."""
    reference, side = slot.reference, slot.reference.side
    if not reference.layers:
        return
    with (
        suppress(SideFault),
        time_limit(_LEAST_LIMIT_S + 3 * slot.load_s),
        slot.bench.pool.loaded(side) as worker,
    ):
        if floor := worker.ask(Session.floor, side.name):
            baseline = {
                "baseline_s": reference.calls.step_s,
                "baseline_precision": lowest_precision(reference.precisions),
            }
            with runs.edit_result(slot.bench.run_dir, TuneResult) as result:
                result.floor = Floor.model_validate({**floor, **baseline})
