"""Sums by group over tasks, host calls, collectives and ranges."""

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.results import HostTotal, RangeTotal, Total, Traffic
from fusebench.profiles.tables import (
    UNKNOWN,
    Array,
    Spans,
    Tasks,
    Transfers,
    end_ns,
    factorize,
    known,
    mapped,
    rows_by,
)


def totals(tasks: Tasks, keys: Array, details: Array | None = None) -> list[Total]:
    """Largest first."""
    groups, codes = factorize(keys) if details is None else factorize(keys, details)
    sums, counts = np.bincount(codes, tasks.duration_us), np.bincount(codes, tasks.count)
    longest = np.zeros(len(groups))
    with np.errstate(invalid="ignore"):
        np.maximum.at(longest, codes, np.where(tasks.count == 1, tasks.duration_us, np.nan))
    whole = float(sums.sum())
    rows = []
    for group, total, count, most in zip(
        groups, sums.tolist(), counts.tolist(), longest.tolist(), strict=True
    ):
        name, detail = (group, "") if details is None else group
        mean, share = total / count if count else None, total / whole if whole else None
        rows.append(Total(name, detail, int(count), round(total, 4), mean, known(most), share))
    return sorted(rows, key=lambda row: (-row.total_us, row.name, row.detail))


def host_totals(spans: Spans) -> list[HostTotal]:
    """By self time where that is known, largest first."""
    groups, codes = factorize(spans.name)
    total_us, device_total_us = (
        column * ~spans.reentrant for column in (spans.duration_us, spans.device_total_us)
    )
    columns = spans.count, total_us, spans.self_us, device_total_us, spans.device_self_us
    sums = (np.bincount(codes, column).round(4).tolist() for column in columns)
    rows = [
        HostTotal(name, int(count), total, known(own), known(device), known(device_own))
        for name, count, total, own, device, device_own in zip(groups, *sums, strict=True)
    ]
    return sorted(rows, key=lambda row: (-(row.total_us if row.self_us is None else row.self_us), row.name))


def traffic(transfers: Transfers) -> list[Traffic]:
    transfers = transfers.take((transfers.link == "") | (transfers.size_mb > 0))
    groups, codes = factorize(mapped(transfers.name, names.collective_type), transfers.link)
    columns = transfers.wait_us, transfers.transit_us, transfers.size_mb
    sums = (np.bincount(codes, column).tolist() for column in columns)
    return [
        # The profiler's megabytes are decimal here.
        Traffic(
            name,
            link,
            known(wait),
            known(transit),
            known(size),
            known(size / transit * 1e3) if transit else None,
        )
        for (name, link), wait, transit, size in zip(groups, *sums, strict=True)
    ]


def range_totals(ranges: Spans, kernels: Tasks) -> list[RangeTotal]:
    """For each name, its outermost ranges and the kernels launched while one of them was open."""
    launched = kernels.launch_ns != UNKNOWN
    order = np.argsort(kernels.launch_ns[launched])
    launches = kernels.launch_ns[launched][order]
    before = np.concatenate([[0], np.cumsum(kernels.duration_us[launched][order])])
    ranges = ranges.take(np.lexsort((-ranges.duration_us, ranges.start_ns)))
    groups, codes = factorize(ranges.name)
    all_ends, rows = end_ns(ranges), []
    for code, mine in rows_by(codes):
        starts, reach = ranges.start_ns[mine], np.maximum.accumulate(all_ends[mine])
        opens = np.concatenate([[True], starts[1:] >= reach[:-1]])
        starts, ends = starts[opens], reach[np.roll(opens, -1)]
        inside = before[np.searchsorted(launches, ends)] - before[np.searchsorted(launches, starts)]
        kernel_us = float(inside.sum()) if len(launches) else None
        rows.append(RangeTotal(groups[code], len(starts), float((ends - starts).sum()) / 1000, kernel_us))
    return rows
