"""The stages of a benchmark, each as one task."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect.utilities.annotations import opaque

from fusebench.benchmark import bench, inspection, sides
from fusebench.benchmark.trial import PLAIN, Stages
from fusebench.service.faults import stage

P = ParamSpec("P")
R = TypeVar("R")


def as_task(function: Callable[P, R], run_name: str, retries: int = 0) -> Callable[P, R]:
    task: Any = stage(task_run_name=run_name, retries=retries)(function)

    def call(*values: P.args, **options: P.kwargs) -> R:
        # Prefect would otherwise draw an edge between any two values that share a string.
        result: R = task(*map(opaque, values), **options)
        return result

    return call


open_bench = as_task(bench.open_bench, "find the device")
prepare = as_task(sides.prepare, "prepare {variant.name}")
inspect = as_task(inspection.inspect, "inspect {side.name}")

STAGES = Stages(
    recall=as_task(PLAIN.recall, "resume {side.name}"),
    inspect=inspect,
    check_accuracy=as_task(PLAIN.check_accuracy, "check accuracy of {actual.side.name}"),
    measure=as_task(PLAIN.measure, "measure {actual.side.name}"),
    parse_recordings=as_task(PLAIN.parse_recordings, "parse the profiles of {side.name}", retries=2),
    explain=as_task(PLAIN.explain, "explain {actual.side.name}"),
    conclude=as_task(PLAIN.conclude, "conclude {actual.side.name}"),
)
