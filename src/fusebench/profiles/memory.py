"""Peak memory, its trend, and who allocated it."""

import numpy as np

from fusebench.profiles.results import Allocated, Memory
from fusebench.profiles.tables import UNKNOWN, Allocations, Array, MemoryRecords, factorize, known, rows_by

_TREND_POINTS = 400
_LARGEST = 20
# The components overlap, so one is chosen: the widest that a capture has. Kineto's has no name.
_POOLS = ("PTA+GE", "PTA", "GE", "")


def summarize_memory(records: MemoryRecords, allocations: Allocations) -> Memory | None:
    if not records and not allocations:
        return None
    process = records.take(records.component == "APP")
    present = set(records.component.tolist())
    name = next((name for name in _POOLS if name in present), None)
    pool = records.take(records.component == name)
    pool = pool.take(np.argsort(pool.start_ns, kind="stable"))
    largest = np.argsort(-allocations.size_mb, kind="stable")[:_LARGEST]
    names = np.where(allocations.name == "", "(no operator)", allocations.name)
    return Memory(
        peak_allocated_mb=_peak(pool.allocated_mb),
        peak_reserved_mb=_peak(pool.reserved_mb),
        peak_process_mb=_peak(process.reserved_mb),
        growth_mb_per_step=_growth(pool),
        trend=_trend(pool or process.take(np.argsort(process.start_ns))),
        by_operator=_by_operator(names, allocations.size_mb),
        largest=list(zip(names[largest].tolist(), allocations.size_mb[largest].tolist(), strict=True)),
    )


def _peak(sizes: Array) -> float | None:
    return known(np.fmax.reduce(sizes, initial=-np.inf))


def _growth(pool: MemoryRecords) -> float | None:
    """The median rise in what is still held at the end of a step."""
    held = [pool.allocated_mb[rows[-1]] for step, rows in rows_by(pool.step) if step != UNKNOWN]
    rises = np.sort(np.diff(held))
    return known(rises[(len(rises) - 1) // 2]) if len(rises) >= 2 else None


def _trend(records: MemoryRecords) -> list[tuple[float, float | None, float | None]]:
    """Thinned to the highest point of each stretch, so that no peak is lost."""
    records = records.take(records.start_ns != UNKNOWN)
    if not records:
        return []
    firsts = np.arange(0, len(records), -(-len(records) // _TREND_POINTS))
    times = ((records.start_ns[firsts] - records.start_ns[0]) / 1e6).tolist()
    sizes = (
        np.fmax.reduceat(column, firsts).round(3) for column in (records.allocated_mb, records.reserved_mb)
    )
    return [(time, known(used), known(held)) for time, used, held in zip(times, *sizes, strict=True)]


def _by_operator(names: Array, sizes: Array) -> list[Allocated]:
    groups, codes = factorize(names)
    counts, totals, largest = np.bincount(codes), np.bincount(codes, sizes), np.zeros(len(groups))
    np.maximum.at(largest, codes, sizes)
    return [
        Allocated(groups[at], int(counts[at]), float(totals[at]), float(largest[at]))
        for at in np.argsort(-totals, kind="stable")
    ]
