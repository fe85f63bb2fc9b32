"""The stages of a search, each as one task."""

from collections.abc import Sequence
from typing import Any

from prefect.utilities.annotations import opaque

from fusebench.config.tune import TuneConfig
from fusebench.service.faults import stage
from fusebench.service.remote_trials import screen_on_worker
from fusebench.tasks.benchmark import STAGES, as_task
from fusebench.tune import confirmation, floor, pruning, screening, slots
from fusebench.tune import survey as surveying
from fusebench.tune.state import TrialResult

open_benches = as_task(slots.open_benches, "find the devices")
open_slot = as_task(slots.open_slot, "inspect the baseline on {bench.device.name}")
survey = as_task(surveying.survey, "survey the model")
measure_floor = as_task(floor.measure_floor, "measure the floor")
_screen = stage(task_run_name="{request.side.name}: {request.title}")(screening.screen)
_send = stage(task_run_name="{request.side.name} on a worker: {request.title}")(screen_on_worker)

PROOF = confirmation.ProofStages(
    vet=as_task(confirmation.vet, "check the best on all inputs"),
    prune=as_task(pruning.prune, "leave each part out"),
    trial=STAGES,
)


def screen_side_by_side(
    config: TuneConfig, on: Sequence[slots.DeviceSlot], requests: Sequence[screening.TrialRequest]
) -> list[TrialResult | None]:
    """Requests beyond the devices go to the pool. The first stays in this thread, where a signal stops it."""
    first, *others = [list[Any](map(opaque, pair)) for pair in zip(on, requests, strict=False)]
    sent = [list[Any](map(opaque, (config, request))) for request in requests[len(on) :]]
    futures: list[Any] = [
        *(_screen.submit(*values) for values in others),
        *(_send.submit(*values) for values in sent),
    ]
    return [_screen(*first), *(future.result() for future in futures)]
