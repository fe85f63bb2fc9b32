"""The one set of tables that every reader fills. Each is a DataFrame, made by its schema."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from msgspec import Struct, field

Array = np.ndarray[Any, Any]
Table: TypeAlias = pd.DataFrame
UNKNOWN = -1
"""Stands for a missing id or time in a column of integers."""
KERNEL, COLLECTIVE, COPY = 0, 1, 2
# On the critical path there are also the host's work, a launch on its way, and a gap between two tasks.
HOST, LAUNCH, GAP = 3, 4, 5
KIND_NAMES = ("kernel", "collective", "copy", "host", "launch", "gap")
PIPES = ("mac", "vec", "scalar", "mte1", "mte2", "mte3", "fixpipe")
MB = 1 << 20


def categorical(values: Any) -> pd.Categorical:
    """Hold text as categories: a long capture repeats a few hundred names a million times."""
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        return pd.Categorical(values)
    codes, distinct = pd.factorize(np.asarray(values, object))
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object), validate=False)


class _Column(NamedTuple):
    missing: object
    dtype: type

    def holding(self, values: Any, size: int) -> Any:
        if self.dtype is not str:
            return np.asarray(values, self.dtype) if _is_column(values) else np.full(size, values, self.dtype)
        return categorical(values) if _is_column(values) else _constant(values).repeat(size)


@lru_cache
def _constant(text: str) -> pd.Categorical:
    return categorical([text])


def _is_column(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str)


_TEXT, _ID = _Column("", str), _Column(UNKNOWN, np.int64)
_NUMBER, _RATIO = _Column(np.nan, np.float64), _Column(np.nan, np.float32)


class Schema:
    """Makes DataFrames with these columns. One that a reader leaves out holds its missing value."""

    def __init__(self, **columns: _Column) -> None:
        self.columns = columns

    def __call__(self, **given: Any) -> Table:
        """Make a table. Columns are taken by position, whatever their index."""
        return self._filled(given) if given else self._empty.copy()

    @cached_property
    def _empty(self) -> Table:
        return self._filled({})

    def _filled(self, given: dict[str, Any]) -> Table:
        assert given.keys() <= self.columns.keys(), given.keys()
        size = max((len(values) for values in given.values() if _is_column(values)), default=0)
        columns = {
            name: column.holding(given.get(name, column.missing), size)
            for name, column in self.columns.items()
        }
        return pd.DataFrame(columns, copy=False)

    def join(self, parts: Iterable[Table]) -> Table:
        """Join tables. `pd.concat` would turn unlike categories back into strings."""
        filled = [part for part in parts if len(part)]
        if len(filled) < 2:
            return filled[0].reset_index(drop=True) if filled else self()
        return self(
            **{name: np.concatenate([part[name].to_numpy() for part in filled]) for name in self.columns}
        )


# What ran on a device: a row per launch, or per operator type where only statistics exist.
# `count` and `dtypes` are also attributes of every DataFrame, so those two are read with brackets.
Tasks = Schema(
    name=_TEXT,
    op_type=_TEXT,
    core=_TEXT,
    kind=_Column(KERNEL, np.int8),
    count=_Column(1, np.int64),
    start_ns=_ID,
    duration_us=_NUMBER,
    device=_ID,
    stream=_ID,
    step=_ID,
    shapes=_TEXT,
    dtypes=_TEXT,
    formats=_TEXT,
    state=_TEXT,
    blocks=_ID,
    launch_ns=_ID,
    launch_thread=_ID,
    operator=_TEXT,
    module=_TEXT,
    # A collective's group of processes, where the trace names it.
    group=_TEXT,
    # Its time on the critical path; missing if there is no path.
    path_us=_NUMBER,
    core_us=_NUMBER,
    # The share of the core's time for which each pipe was busy.
    **dict.fromkeys(PIPES, _RATIO),
)
# What ran on the host: a row per call, or per name where only statistics exist.
Spans = Schema(
    name=_TEXT,
    shapes=_TEXT,
    dtypes=_TEXT,
    count=_Column(1, np.int32),
    thread=_ID,
    start_ns=_ID,
    duration_us=_NUMBER,
    self_us=_NUMBER,
    device_self_us=_NUMBER,
    device_total_us=_NUMBER,
    path_us=_NUMBER,
    step=_ID,
    annotation=_Column(False, np.bool_),
    outermost=_Column(True, np.bool_),
    # Within a call of the same name, whose total already has this one's time.
    reentrant=_Column(False, np.bool_),
)
# The host's marks. Only those of a model server have a phase, such as decode, and a batch size.
Steps = Schema(step=_ID, start_ns=_ID, duration_us=_NUMBER, wall_us=_NUMBER, phase=_TEXT, batch=_ID)
# The account of each step: the profiler's own, or one worked out from the tasks.
StepTrace = Schema(
    device=_ID,
    step=_ID,
    computing_us=_NUMBER,
    exposed_us=_NUMBER,
    overlapped_us=_NUMBER,
    free_us=_NUMBER,
    preparing_us=_NUMBER,
    wall_us=_NUMBER,
)
MemoryRecords = Schema(
    component=_TEXT, device=_ID, start_ns=_ID, allocated_mb=_NUMBER, reserved_mb=_NUMBER, step=_ID
)
Allocations = Schema(name=_TEXT, device=_ID, thread=_ID, start_ns=_ID, size_mb=_NUMBER, step=_ID)
# A row per collective (`link` is empty), and one for each kind of link that it used.
Transfers = Schema(
    name=_TEXT,
    link=_TEXT,
    step=_ID,
    duration_us=_NUMBER,
    wait_us=_NUMBER,
    transit_us=_NUMBER,
    size_mb=_NUMBER,
)
# What one kind of collective sent from one member of a group to another.
Links = Schema(
    name=_TEXT,
    group=_TEXT,
    transport=_TEXT,
    step=_ID,
    source=_ID,
    target=_ID,
    size_mb=_NUMBER,
    transit_us=_NUMBER,
)
# The critical path in order of time. `task` is the index that a piece's task had in the whole capture.
PathPieces = Schema(
    kind=_Column(HOST, np.int8), name=_TEXT, device=_ID, step=_ID, start_ns=_ID, duration_us=_NUMBER, task=_ID
)
Clock = Schema(device=_ID, start_ns=_ID, mhz=_NUMBER)


class Profile(Struct):
    """One capture of one process."""

    platform: Literal["npu", "cuda", "cpu"] = "npu"
    rank: int | None = None
    device_id: int | None = None
    chip: str | None = None
    setup: dict[str, str] = field(default_factory=dict)
    """Versions and profiler options, which move times by themselves."""
    environment: dict[str, str] | None = None
    tasks: Table = field(default_factory=Tasks)
    operators: Table = field(default_factory=Spans)
    modules: Table = field(default_factory=Spans)
    api: Table = field(default_factory=Spans)
    ranges: Table = field(default_factory=Spans)
    pauses: Table = field(default_factory=Spans)
    steps: Table = field(default_factory=Steps)
    step_trace: Table = field(default_factory=StepTrace)
    memory: Table = field(default_factory=MemoryRecords)
    allocations: Table = field(default_factory=Allocations)
    transfers: Table = field(default_factory=Transfers)
    clock: Table = field(default_factory=Clock)
    links: Table = field(default_factory=Links)
    groups: dict[str, list[int]] = field(default_factory=dict)
    """The ranks of each group of processes, by the number that `links` calls it."""
    path: Table = field(default_factory=PathPieces)
    empty_steps: list[int] = field(default_factory=list)
    left_out_steps: set[int] = field(default_factory=set)
    """Damaged, disturbed by how the capture began, or of another phase. They enter no figure for a step."""
    world_size: int | None = None
    accounted: bool = False
    has_kernel_table: bool = False
    kernels_whole: bool = True
    host_whole: bool = True
    device_unread: bool = False
    """The work ran on a device whose records are of a kind that is not read."""
    gaps: list[str] = field(default_factory=list)
    """Each makes the result incomplete."""
    notes: list[str] = field(default_factory=list)

    @property
    def host_tables(self) -> tuple[Table, ...]:
        return self.operators, self.modules, self.api, self.ranges, self.pauses


def end_ns(table: Table) -> Array:
    ends: Array = table.start_ns.to_numpy() + np.rint(table.duration_us.to_numpy() * 1000).astype(np.int64)
    return ends


def is_timed(table: Table) -> bool:
    return len(table) > 0 and bool((table.start_ns.to_numpy() != UNKNOWN).all())


def is_serving(profile: Profile) -> bool:
    return bool((profile.steps.phase != "").any())


def op_keys(kernels: Table) -> pd.Series:
    """Return the type of each call, or its name where it has none."""
    untyped = kernels.op_type == ""
    if untyped.all() or not untyped.any():
        return kernels.name if untyped.any() else kernels.op_type
    return pd.Series(categorical(np.where(untyped, kernels.name, kernels.op_type)), kernels.index)


def task_lanes(tasks: Table) -> dict[str, Table]:
    """Split tasks into the lanes of a timeline."""
    kinds = {"Kernels": KERNEL, "Collectives": COLLECTIVE, "Copies": COPY}
    return {title: tasks[tasks.kind == kind] for title, kind in kinds.items()}


def origin_ns(profile: Profile) -> int:
    """Return the time that every chart, table and exported trace counts from."""
    tables = (profile.tasks, profile.operators, profile.modules, profile.ranges, profile.path)
    return min((int(table.start_ns.min()) for table in tables if is_timed(table)), default=0)


def first_filled(*tables: Table | None) -> Table:
    """Return the first table that has rows, or else the last."""
    return next((table for table in tables if table is not None and len(table)), tables[-1])


def texts(values: Iterable[str]) -> list[str]:
    """Hold equal strings as one object, so that a column costs a pointer a row."""
    return list(map(sys.intern, values))


def mapped(column: Any, function: Callable[[Any], Any], dtype: type = object) -> Array:
    """Apply `function` to each row, calling it once for each distinct value."""
    codes, values = pd.factorize(column)
    results: Array = np.array([function(value) for value in values.tolist()], dtype)[codes]
    return results


def starts_with(column: Any, prefix: str | tuple[str, ...]) -> Array:
    return mapped(column, lambda text: text.startswith(prefix), bool)


def contains(column: Any, pattern: str | re.Pattern[str]) -> Array:
    return mapped(column, re.compile(pattern).search, bool)


def nanoseconds(stamps: Sequence[Any]) -> Array:
    """Convert microsecond timestamps exactly. A float would resolve only 0.25 us of the epoch's."""
    try:
        exact = [int(stamp.replace(".", "")) if stamp[-4] == "." else _ns(stamp) for stamp in stamps]
        return np.array(exact, np.int64)
    except (TypeError, ValueError, IndexError, OverflowError):
        return np.array([_ns(stamp) for stamp in stamps], np.int64)


def _ns(stamp: Any) -> int:
    try:
        if isinstance(stamp, str):
            number = Decimal(stamp.replace(",", "."))
            value = int(number * 1000) if number.adjusted() < 20 else UNKNOWN
        else:
            value = int(stamp) * 1000 + round(stamp % 1 * 1000)
    except (InvalidOperation, TypeError, ValueError, OverflowError):
        return UNKNOWN
    return value if 0 <= value < 1 << 62 else UNKNOWN


def look_up(keys: Array, listed: Array) -> Array:
    """Find the last position of each key in `listed`, or UNKNOWN."""
    if not len(listed):
        return np.full(len(keys), UNKNOWN)
    order = np.argsort(listed, kind="stable")
    at = order[np.searchsorted(listed[order], keys, "right") - 1]
    return np.where((listed[at] == keys) & (keys != UNKNOWN), at, UNKNOWN)


def pick(column: Any, rows: Array, missing: object = UNKNOWN) -> Array:
    """Return `column[rows]`, with `missing` where a row is UNKNOWN."""
    values = np.asarray(column)
    padded: Array = np.append(values, np.array([missing], values.dtype))[rows]
    return padded


def of_steps(steps: Table, column: str, numbers: Any, missing: object = UNKNOWN) -> Array:
    """Return a column of `steps` for each of the step `numbers`."""
    return pick(steps[column], look_up(np.asarray(numbers), steps.step.to_numpy()), missing)


def known(value: float) -> float | None:
    """Return a column's value as a result holds it: None when it is missing."""
    return float(value) if math.isfinite(value) else None
