"""Every call as Parquet, and a trace that Perfetto opens."""

from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from fusebench.files import atomic
from fusebench.profiles.readers.discovery import OWN_TRACE
from fusebench.profiles.results import FORMAT_VERSION
from fusebench.profiles.tables import (
    COPY,
    KIND_NAMES,
    UNKNOWN,
    Profile,
    Table,
    categorical,
    is_timed,
    origin_ns,
    task_lanes,
)

DEVICE_CALLS = "device_calls.parquet"
HOST_CALLS = "host_calls.parquet"
MAX_TRACE_EVENTS = 500_000
_ROWS_AT_ONCE = 1 << 14
# Arrow's own allocator would keep tens of megabytes that nothing else can use.
_POOL = pa.system_memory_pool()


def export(profile: Profile, folder: Path) -> None:
    _write_trace(profile, folder / OWN_TRACE)
    if len(profile.tasks):
        _write_parquet([(profile.tasks, None)], folder / DEVICE_CALLS)
    host = {
        "operator": profile.operators,
        "module": profile.modules,
        "api": profile.api,
        "range": profile.ranges,
    }
    if any(map(len, host.values())):
        _write_parquet([(spans, kind) for kind, spans in host.items() if len(spans)], folder / HOST_CALLS)


def _write_parquet(parts: list[tuple[Table, str | None]], path: Path) -> None:
    def batch(table: Table, kind: str | None, rows: slice) -> Any:
        columns = dict(table.iloc[rows].items())
        codes = columns["kind"] if kind is None else np.zeros(len(columns["name"]), np.int8)
        columns["kind"] = pd.Series(pd.Categorical.from_codes(codes, [kind] if kind else KIND_NAMES))
        arrays = [_arrow_array(column) for column in columns.values()]
        return pa.Table.from_arrays(arrays, list(columns), metadata={"format_version": str(FORMAT_VERSION)})

    batches = (
        batch(table, kind, slice(first, first + _ROWS_AT_ONCE))
        for table, kind in parts
        for first in range(0, len(table), _ROWS_AT_ONCE)
    )
    head = next(batches)
    with (
        atomic(path) as partial,
        partial.open("wb") as file,
        ParquetWriter(file, head.schema, memory_pool=_POOL) as writer,
    ):
        for rows in chain([head], batches):
            writer.write_table(rows)


def _arrow_array(column: pd.Series) -> Any:
    """Convert a column to Arrow, with nulls for missing values."""
    if column.dtype != "category":
        values = column.to_numpy()
        missing = np.isnan(values) if values.dtype.kind == "f" else values == UNKNOWN
        return pa.array(values, mask=missing, memory_pool=_POOL)
    codes, used = pd.factorize(column)
    encoded = [value.encode(errors="backslashreplace") for value in used]
    names = pa.array(encoded, pa.string(), memory_pool=_POOL)
    indices = pa.array(codes, pa.int32(), mask=(column == "").to_numpy(), memory_pool=_POOL)
    return pa.DictionaryArray.from_arrays(indices, names, memory_pool=_POOL)


class _Slice(msgspec.Struct, gc=False):
    name: str
    ts: float
    dur: float
    tid: int
    pid: int
    ph: str = "X"


def _path_names(path: Table) -> pd.Categorical:
    return categorical(np.where(path.kind <= COPY, path.name, np.array(KIND_NAMES, object)[path.kind]))


def _write_trace(profile: Profile, path: Path) -> None:
    every: dict[str, Table] = {
        **task_lanes(profile.tasks),
        "Host operators": profile.operators,
        "Modules": profile.modules,
        "Ranges": profile.ranges,
        "Critical path": profile.path.assign(name=_path_names(profile.path), thread=0),
    }
    lanes = {name: table for name, table in every.items() if is_timed(table)}
    if not lanes:
        return
    origin = origin_ns(profile)
    durations = np.sort(np.concatenate([table.duration_us for table in lanes.values()]))
    shortest = durations[-MAX_TRACE_EVENTS - 1] if len(durations) > MAX_TRACE_EVENTS else -1
    suffix = f" (cut to those over {shortest:g} us)" if shortest >= 0 else ""
    titles = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name + suffix}}
        for pid, name in enumerate(lanes, 1)
    ]
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(b'{"traceEvents":' + msgspec.json.encode(titles)[:-1])
        for pid, table in enumerate(lanes.values(), 1):
            kept = np.flatnonzero(table.duration_us > shortest)
            tracks, _ = pd.factorize(table.stream if "stream" in table else table.thread)
            for first in range(0, len(kept), _ROWS_AT_ONCE):
                rows = kept[first : first + _ROWS_AT_ONCE]
                starts = (table.start_ns.iloc[rows] - origin) / 1000
                columns = (
                    table.name.iloc[rows].to_numpy(),
                    starts,
                    table.duration_us.iloc[rows].round(3),
                    tracks[rows] + 1000 * pid,
                )
                slices = list(map(_Slice, *(column.tolist() for column in columns), [pid] * len(rows)))
                file.write(b"," + msgspec.json.encode(slices)[1:-1])
        file.write(b"]}")
