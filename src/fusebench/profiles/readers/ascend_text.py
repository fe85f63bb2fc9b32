"""The CSV and JSON tables of torch_npu's and msprof's text exports."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from fusebench.profiles import names
from fusebench.profiles.readers.csv_rows import Aliases, CsvFile, NoHeaderError, Rows, bare
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    KERNEL,
    PIPES,
    UNKNOWN,
    Allocations,
    Array,
    MemoryRecords,
    Profile,
    Spans,
    StepTrace,
    Table,
    Tasks,
    contains,
    mapped,
    starts_with,
)
from fusebench.render.units import plural

_DEVICE = {"device": ["Device_id"]}
_RATIOS = {
    f"{unit}{pipe}": [f"{unit}{pipe}_ratio", f"{unit}{pipe}_exe_ratio"]
    for pipe in PIPES
    for unit in ("aic_", "aiv_", "")
}
_KERNELS = {
    "name": ["Name", "Op Name"],
    "duration": ["Duration(us)", "Task Duration(us)"],
    "type": ["Type", "OP Type"],
    "core": ["Accelerator Core", "Task Type"],
    "start": ["Start Time(us)", "Task Start Time(us)", "Task Start Time"],
    "step": ["Step Id", "Infer ID"],
    "stream": ["Stream ID"],
    "state": ["OP State"],
    "blocks": ["Block Dim", "Block Num"],
    "shapes": ["Input Shapes"],
    "dtypes": ["Input Data Types"],
    "formats": ["Input Formats"],
    "aic_us": ["aicore_time(us)"],
    "aiv_us": ["aiv_time(us)"],
    **_DEVICE,
    **_RATIOS,
}
_TASK_TIMES = {
    "name": ["kernel_name"],
    "duration": ["task_time(us)"],
    "core": ["kernel_type"],
    "start": ["task_start(us)"],
    "stream": ["stream_id"],
    **_DEVICE,
}
_STATISTICS = {
    "type": ["OP Type"],
    "count": ["Count"],
    "duration": ["Total Time(us)"],
    "core": ["Core Type"],
    "ratio": ["Ratio(%)"],
    **_DEVICE,
}
_STEP_TRACE = {
    "computing": ["Computing"],
    "exposed": ["Communication(Not Overlapped)"],
    "free": ["Free"],
    "overlapped": ["Overlapped"],
    "preparing": ["Preparing"],
    "step": ["Step"],
    **_DEVICE,
}
_OPERATORS = {
    "name": ["Name"],
    "self": ["Host Self Duration(us)"],
    "duration": ["Host Total Duration(us)"],
    "shapes": ["Input Shapes"],
    "device_self": ["Device Self Duration(us)"],
    "device_total": ["Device Total Duration(us)"],
}
_API = {"name": ["API Name"], "duration": ["Time(us)"], "count": ["Count"], "mean": ["Avg(us)"]}
_MEMORY = {
    "component": ["Component"],
    "allocated": ["Total Allocated(MB)"],
    "reserved": ["Total Reserved(MB)"],
    "start": ["Timestamp(us)"],
    "where": ["Device Type", "Device"],
}
_ALLOCATIONS = {
    "name": ["Name"],
    "size": ["Size(KB)"],
    "start": ["Allocation Time(us)"],
    "pool": ["Allocation Total Allocated(MB)"],
    "where": ["Device Type", "Device"],
}
_TEXTUAL = {"name", "type", "core", "start", "state", "shapes", "dtypes", "formats", "component", "where"}
# Kernels start about a duration apart. Counted in nanoseconds, they seem a thousand durations apart.
_NANOSECOND_SPACING = 300
_WHOLE_PCT = 99
_COLLECTIVE_CORES = ("HCCL", "COMMUNICATION")


def task_kind(name: str, core: str) -> int | None:
    """Return the kind of a task, or None for a marker or a wait, which is no work."""
    core = core.upper()
    if core in _COLLECTIVE_CORES or name.startswith("hcom_"):
        return COLLECTIVE
    if re.search("DMA|MEMCPY", core) or name == "MEMCPY_ASYNC":
        return COPY
    if re.match(r"AI_?(CORE|CPU|V)|MIX_AI|KERNEL_|DSA|DVPP", core):
        return KERNEL
    return KERNEL if core == "OTHER" and not re.fullmatch(r"[A-Z_\d/]*|(Notify|Write) \w+", name) else None


def are_collectives(task_names: Array, cores: Array) -> Array:
    return mapped(cores, _COLLECTIVE_CORES.__contains__, bool) | starts_with(task_names, "hcom_")


def unquoted(shapes: str) -> str:
    return "" if shapes == "N/A" else shapes.strip('"').replace("\r", "").replace("\n", "")


def _starts(rows: Rows) -> Array:
    """Read the kernels' starts in nanoseconds.

    `Task Start Time`, with no unit, is nanoseconds in the oldest exports and microseconds later.
    """
    if bare(rows.file.titles.get("start", "")) == "taskstarttime":
        whole = [
            int(cell.partition(".")[0])
            for cell in rows.raw("start")
            if re.fullmatch(r"\d{1,19}(\.0*)?", cell)
        ]
        if 0 < len(whole) == len(rows) and max(whole) < 1 << 62:
            spacing = np.median(np.diff(sorted(whole))) if len(whole) > 1 else np.inf
            if not spacing < _NANOSECOND_SPACING * np.median(rows.numbers("duration")):
                return np.array(whole, np.int64)
    return rows.times("start")


def _kernels(rows: Rows) -> Table:
    name, core, op_type = rows.text("name"), mapped(rows.text("core"), str.upper), rows.text("type")
    copy = contains(core, "DMA")
    ratios = {key: rows.numbers(key) for key in _RATIOS if key in rows.file.positions}
    return Tasks(
        name=name,
        op_type=op_type,
        core=core,
        kind=np.where(are_collectives(name, core), COLLECTIVE, np.where(copy, COPY, KERNEL)),
        start_ns=_starts(rows),
        duration_us=rows.numbers("duration"),
        shapes=mapped(rows.text("shapes"), unquoted),
        core_us=np.fmax(rows.numbers("aic_us"), rows.numbers("aiv_us")),
        **{key: rows.integers(key) for key in ("device", "stream", "step", "blocks")},
        **{key: rows.text(key) for key in ("dtypes", "formats", "state")},
        **busiest_unit(ratios),
    )


def busiest_unit(ratios: dict[str, Array]) -> dict[str, Array]:
    """Return each pipe's ratio on the busier of the cube and vector units, which count apart."""
    by_pipe = {pipe: [ratios[key] for key in ratios if key.rpartition("_")[2] == pipe] for pipe in PIPES}
    return {pipe: np.fmax.reduce(columns) for pipe, columns in by_pipe.items() if columns}


def _task_times(rows: Rows) -> Table:
    name, core = rows.text("name"), rows.text("core")
    kinds = np.array(
        [UNKNOWN if (kind := task_kind(*row)) is None else kind for row in zip(name, core, strict=True)]
    )
    tasks = Tasks(
        name=np.where(name == "", core, name),
        core=core,
        kind=kinds,
        start_ns=rows.times("start"),
        duration_us=rows.numbers("duration"),
        device=rows.integers("device"),
        stream=rows.integers("stream"),
    )
    return tasks[kinds != UNKNOWN]


def _statistics(rows: Rows) -> Table:
    op_type, core, count = rows.text("type"), mapped(rows.text("core"), str.upper), rows.integers("count")
    return Tasks(
        name=op_type,
        op_type=op_type,
        core=core,
        kind=np.where(are_collectives(op_type, core), COLLECTIVE, KERNEL),
        count=count,
        duration_us=np.where(count == UNKNOWN, np.nan, rows.numbers("duration")),
        device=rows.integers("device"),
    )


def _listed_pct(rows: Rows) -> float:
    """Return how much of the time a table of statistics accounts for, if its ratios do follow its totals."""
    ratios, totals = rows.numbers("ratio"), rows.numbers("duration")
    pct = ratios * np.where(["%" in cell for cell in rows.raw("ratio")], 100, 1)
    follow = totals.sum() > 0 and np.allclose(pct, totals / totals.sum() * pct.sum(), rtol=0, atol=0.06)
    # Ratios that add up to 1 were saved as fractions.
    return float(pct.sum()) if follow and pct.sum() > 1.01 else 100.0


def _step_trace(rows: Rows) -> Table:
    times = ("computing", "exposed", "overlapped", "free", "preparing")
    return StepTrace(
        device=rows.integers("device"),
        step=rows.integers("step"),
        **{f"{key}_us": rows.numbers(key) for key in times},
    )


def _operators(rows: Rows) -> Table:
    spans = Spans(
        name=rows.text("name"),
        shapes=mapped(rows.text("shapes"), unquoted),
        duration_us=rows.numbers("duration"),
        self_us=rows.numbers("self"),
        device_self_us=rows.numbers("device_self"),
        device_total_us=rows.numbers("device_total"),
    )
    marks = (names.STEP_MARK, *names.KNOWN_RANGES)
    return spans[~starts_with(spans.name, marks)]


def _api(rows: Rows) -> Table:
    return Spans(name=rows.text("name"), count=rows.integers("count"), duration_us=rows.numbers("duration"))


def _device_numbers(rows: Rows) -> Array:
    return mapped(rows.text("where"), lambda text: number_after(":", text), np.int64)


def number_after(mark: str, text: str) -> int:
    found = re.search(rf"{mark}(\d{{1,15}})$", text)
    return int(found[1]) if found else UNKNOWN


def _memory(rows: Rows) -> Table:
    return MemoryRecords(
        component=rows.text("component"),
        device=_device_numbers(rows),
        start_ns=rows.times("start"),
        allocated_mb=rows.numbers("allocated"),
        reserved_mb=rows.numbers("reserved"),
    )


def _allocations(rows: Rows) -> Table:
    table = Allocations(
        name=rows.text("name"),
        device=_device_numbers(rows),
        start_ns=rows.times("start"),
        size_mb=rows.numbers("size") / 1024,
    )
    # The other rows release what was allocated before the capture began.
    return table[(table.size_mb > 0) & np.array([bool(cell) for cell in rows.raw("start")], bool)]


# For each role: its columns, how many of the first are required, and the reader of its rows.
_FORMATS: dict[str, tuple[Aliases, int, Callable[[Rows], Table]]] = {
    "operators": (_OPERATORS, 3, _operators),
    "allocations": (_ALLOCATIONS, 3, _allocations),
    "kernels": (_KERNELS, 2, _kernels),
    "task_times": (_TASK_TIMES, 3, _task_times),
    "statistics": (_STATISTICS, 3, _statistics),
    "step_trace": (_STEP_TRACE, 3, _step_trace),
    "api": (_API, 3, _api),
    "memory": (_MEMORY, 3, _memory),
}


def _open(path: Path, role: str) -> CsvFile:
    columns, required, _ = _FORMATS[role]
    return CsvFile(path, columns, list(columns)[:required])


def role_by_header(path: Path) -> str | None:
    for role in _FORMATS:
        try:
            _open(path, role)
        except NoHeaderError:
            continue
        return role
    return None


def read_csv(path: Path, role: str, profile: Profile) -> Table:
    """Read one file of a role. What is damaged is recorded in `profile`."""
    columns, _, to_table = _FORMATS[role]
    rows = _open(path, role).read([key for key in columns if key not in _TEXTUAL])
    table, unusable = to_table(rows), 0
    if "duration_us" in table or role == "step_trace":
        spent = (
            table.computing_us + table.exposed_us + table.free_us
            if role == "step_trace"
            else table.duration_us
        )
        usable = (spent >= 0) & (spent < 1e15)
        if unusable := int((~usable).sum()):
            table = table[usable]
    if role == "statistics" and "_slice_" not in path.name and (pct := _listed_pct(rows)) < _WHOLE_PCT:
        profile.gaps.append(f"{path.name}: rows are missing, as its ratios add up to only {pct:.1f}%.")
    if rows.damaged_lines:
        damaged = plural(len(rows.damaged_lines), "cut-off or damaged row")
        profile.gaps.append(f"{path.name}: {damaged}, the first at line {rows.damaged_lines[0]}.")
    if unusable:
        profile.gaps.append(f"{path.name}: left out {plural(unusable, 'row')} without a valid duration.")
    if rows.rounded_times:
        profile.notes.append(
            f"{path.name}: a spreadsheet rounded the timestamps, so whatever needs them is left out."
        )
    del rows
    # Arrow would keep its buffers, which nothing else can use.
    pa.default_memory_pool().release_unused()
    return table
