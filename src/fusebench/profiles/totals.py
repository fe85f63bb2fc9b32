"""Sums by group over tasks, host calls, collectives and ranges."""

from typing import Any

import numpy as np
import pandas as pd

from fusebench.profiles.results import HostTotal, RangeTotal, Total
from fusebench.profiles.tables import UNKNOWN, Table, categorical, end_ns, known


def totals(tasks: Table, keys: Any, details: Any = None) -> list[Total]:
    """Sum tasks by key, largest first. `keys` and `details` have a value for each row."""
    if tasks.empty:
        return []
    calls = pd.DataFrame({"count": tasks["count"], "us": tasks.duration_us})
    # A row of statistics does not tell its longest call.
    calls["single_us"] = calls.us.where(calls["count"] == 1)
    calls["key"] = categorical(keys)
    if details is not None:
        calls["detail"] = categorical(details)
    groups = calls.groupby("key" if details is None else ["key", "detail"], observed=True, sort=False)
    counts, sums, longest = groups["count"].sum(), groups.us.sum(), groups.single_us.max()
    whole = float(sums.sum())
    rows = []
    for (group, total), count, most in zip(sums.items(), counts, longest, strict=True):
        name, detail = (group, "") if details is None else group
        mean, share = total / count if count else None, total / whole if whole else None
        rows.append(Total(name, detail, count, round(total, 4), mean, known(most), share))
    return sorted(rows, key=lambda row: (-row.total_us, row.name, row.detail))


def host_totals(spans: Table) -> list[HostTotal]:
    """Sum host calls by name, largest first by self time where that is known."""
    if spans.empty:
        return []
    figures = {
        "count": spans["count"],
        "total": spans.duration_us * ~spans.reentrant,
        "own": spans.self_us,
        "device": spans.device_total_us * ~spans.reentrant,
        "device_own": spans.device_self_us,
    }
    sums = pd.DataFrame(figures, copy=False).groupby(spans.name, observed=True).sum(min_count=1).round(4)
    rows = [
        HostTotal(name, int(count), total, known(own), known(device), known(device_own))
        for name, count, total, own, device, device_own in sums.itertuples()
    ]
    return sorted(rows, key=lambda row: (-(row.total_us if row.self_us is None else row.self_us), row.name))


def range_totals(ranges: Table, kernels: Table) -> list[RangeTotal]:
    """Sum each name's outermost ranges, and the kernels launched while one of them was open."""
    if ranges.empty:
        return []
    launched = kernels.loc[kernels.launch_ns != UNKNOWN, ["launch_ns", "duration_us"]].sort_values(
        "launch_ns"
    )
    launches = launched.launch_ns.to_numpy()
    before = np.concatenate([[0], launched.duration_us.cumsum()])
    ranges = ranges.sort_values(["start_ns", "duration_us"], ascending=[True, False])
    rows = []
    for name, mine in ranges.groupby("name", observed=True, sort=False):
        starts, reach = mine.start_ns.to_numpy(), np.maximum.accumulate(end_ns(mine))
        opens = np.concatenate([[True], starts[1:] >= reach[:-1]])
        starts, ends = starts[opens], reach[np.roll(opens, -1)]
        inside = before[np.searchsorted(launches, ends)] - before[np.searchsorted(launches, starts)]
        kernel_us = float(inside.sum()) if len(launches) else None
        rows.append(RangeTotal(name, len(starts), float((ends - starts).sum()) / 1000, kernel_us))
    return rows
