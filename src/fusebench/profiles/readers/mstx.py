"""The kernels of each MSTX range in an export database."""

from pathlib import Path

import numpy as np
from msgspec import Struct

from fusebench.profiles.readers.database import open_database, read_counters, read_kernels, read_ranges
from fusebench.profiles.readers.nesting import Tree
from fusebench.profiles.tables import KERNEL, UNKNOWN, end_ns, known, pick, starts_with

PMU_TIMES = (
    "aic_scalar_time",
    "aic_mte2_time",
    "aiv_scalar_time",
    "aiv_vec_time",
    "aiv_mte2_time",
    "aiv_mte3_time",
)


class RangeKernel(Struct, frozen=True):
    name: str
    op_type: str
    core: str
    start_ns: int
    duration_us: float
    pmu_us: dict[str, float | None]


class Range(Struct, frozen=True):
    message: str
    start_ns: int
    end_ns: int
    kernels: list[RangeKernel]


def kernels_by_range(path: Path, prefix: str = "") -> list[Range]:
    """List the ranges whose message starts with `prefix`, in order of time, empty ones too.

    A kernel belongs to the innermost such range in which it was launched, or else in which it ran.
    """
    with open_database(path) as db:
        spans = read_ranges(db)
        tasks, ids = read_kernels(db)
        counters = read_counters(db, ids, PMU_TIMES)
    spans = spans[starts_with(spans.name, prefix)]
    # The runtime launches from threads of its own, so only the time counts.
    tree, thread = Tree(spans.assign(thread=0)), np.zeros(len(tasks), np.int64)
    ends = end_ns(tree.spans)
    launched, ran = tree.owners(thread, tasks.launch_ns), tree.owners(thread, tasks.start_ns)
    owners = np.where(launched != UNKNOWN, launched, np.where(end_ns(tasks) <= pick(ends, ran), ran, UNKNOWN))
    bounds = zip(tree.spans.name, tree.spans.start_ns.tolist(), ends.tolist(), strict=True)
    ranges = [Range(name, start, end, []) for name, start, end in bounds]
    for task in (
        tasks[(owners != UNKNOWN) & (tasks.kind == KERNEL)]
        .sort_values("start_ns", kind="stable")
        .itertuples()
    ):
        pmu_us = {name: known(column[task.Index] / 1000) for name, column in counters.items()}
        kernel = RangeKernel(task.name, task.op_type, task.core, task.start_ns, task.duration_us, pmu_us)
        ranges[owners[task.Index]].kernels.append(kernel)
    return ranges
