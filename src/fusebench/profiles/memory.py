"""Peak memory, its trend, and who allocated it."""

import numpy as np

from fusebench.profiles.results import Allocated, Memory
from fusebench.profiles.tables import UNKNOWN, Table, known

_TREND_POINTS = 400
_LARGEST = 20
_NO_OPERATOR = "(no operator)"
# The components overlap, so one is chosen: the widest that a capture has. Kineto's has no name.
_POOLS = ("PTA+GE", "PTA", "GE", "")


def summarize_memory(records: Table, allocations: Table) -> Memory | None:
    if records.empty and allocations.empty:
        return None
    process = records[records.component == "APP"]
    present = set(records.component.unique())
    name = next((name for name in _POOLS if name in present), None)
    pool = records[records.component == name].sort_values("start_ns", kind="stable")
    largest = allocations.nlargest(_LARGEST, "size_mb")
    return Memory(
        peak_allocated_mb=known(pool.allocated_mb.max()),
        peak_reserved_mb=known(pool.reserved_mb.max()),
        peak_process_mb=known(process.reserved_mb.max()),
        growth_mb_per_step=_growth(pool),
        trend=_trend(pool if len(pool) else process.sort_values("start_ns")),
        by_operator=_by_operator(allocations),
        largest=[(name or _NO_OPERATOR, mb) for name, mb in zip(largest.name, largest.size_mb, strict=True)],
    )


def _growth(pool: Table) -> float | None:
    """Return the median rise in what is still held at the end of a step."""
    last = pool[pool.step != UNKNOWN].drop_duplicates("step", keep="last").sort_values("step")
    rises = np.sort(np.diff(last.allocated_mb))
    return known(rises[(len(rises) - 1) // 2]) if len(rises) >= 2 else None


def _trend(records: Table) -> list[tuple[float, float | None, float | None]]:
    """Thin the records to the highest point of each stretch, so that no peak is lost."""
    records = records[records.start_ns != UNKNOWN]
    if records.empty:
        return []
    stretches = records.groupby(np.arange(len(records)) // -(-len(records) // _TREND_POINTS))
    times = (stretches.start_ns.first() - records.start_ns.iloc[0]) / 1e6
    used, held = stretches.allocated_mb.max().round(3), stretches.reserved_mb.max().round(3)
    return list(zip(times, map(known, used), map(known, held), strict=True))


def _by_operator(allocations: Table) -> list[Allocated]:
    sizes = allocations.groupby("name", observed=True).size_mb.agg(["count", "sum", "max"])
    sizes = sizes.sort_values("sum", ascending=False, kind="stable")
    return [Allocated(name or _NO_OPERATOR, *figures) for name, *figures in sizes.itertuples()]
