"""The SQLite exports: ascend_pytorch_profiler.db, msprof_*.db and analysis.db. Times are nanoseconds."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fusebench.errors import InputError
from fusebench.profiles.readers.ascend_text import (
    are_collectives,
    busiest_unit,
    number_after,
    task_kind,
    unquoted,
)
from fusebench.profiles.readers.communication import each_transfer_once
from fusebench.profiles.readers.trace import modules_among, set_host_calls
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    MB,
    PIPES,
    UNKNOWN,
    Allocations,
    Array,
    Clock,
    Links,
    MemoryRecords,
    Profile,
    Spans,
    Steps,
    StepTrace,
    Table,
    Tasks,
    Transfers,
    first_filled,
    look_up,
    mapped,
    pick,
    starts_with,
)
from fusebench.render.units import plural

_BATCH_ROWS = 1 << 16
_OPERATOR, _PYTHON_CALL = 50001, 50003
_THREAD_BITS = 0xFFFFFFFF
_NO_CONNECTION = 0xFFFFFFFF


class Database:
    """Columns by name. A table or a column that this version of the profiler lacks reads as missing."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        listed = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {str(name).upper() for (name,) in listed}
        self._strings = dict(zip(*self._read("STRING_IDS", ["id", "value"], "ir", ""), strict=True))

    def columns(self, table: str, where: str = "", **kinds: str) -> dict[str, Array]:
        """Read columns of a table.

        Each keyword is a column, and its kind: i(nteger), f(loat), r(aw text) or s(tring by its id).
        """
        return dict(zip(kinds, self._read(table, list(kinds), "".join(kinds.values()), where), strict=True))

    def string_id(self, text: str) -> int | None:
        return next((int(key) for key, value in self._strings.items() if value == text), None)

    def _read(self, table: str, wanted: Sequence[str], kinds: str, where: str) -> list[Array]:
        dtypes = [{"f": np.float64, "r": object}.get(kind, np.int64) for kind in kinds]
        parts: list[list[Array]] = [[np.empty(0, dtype)] for dtype in dtypes]
        if table.upper() in self.tables:
            present = {row[1].lower() for row in self._connection.execute(f"PRAGMA table_info({table})")}
            forms = {"f": "CAST({} AS REAL)", "r": "IFNULL(CAST({} AS TEXT), '')"}
            selected = [
                forms.get(kind, f"IFNULL(CAST({{}} AS INTEGER), {UNKNOWN})").format(
                    name if name.lower() in present else "NULL"
                )
                for name, kind in zip(wanted, kinds, strict=True)
            ]
            cursor = self._connection.execute(f"SELECT {', '.join(selected)} FROM {table} WHERE {where or 1}")
            while rows := cursor.fetchmany(_BATCH_ROWS):
                for part, dtype, values in zip(parts, dtypes, zip(*rows, strict=True), strict=True):
                    part.append(np.array(values, dtype))
        columns = [np.concatenate(part) for part in parts]
        return [
            mapped(column, self._text) if kind == "s" else column
            for column, kind in zip(columns, kinds, strict=True)
        ]

    def _text(self, key: int) -> str:
        text: str = self._strings.get(key, "")
        return "" if text == "N/A" else text


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    # Immutable, so that not even a WAL file appears beside the input.
    address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="backslashreplace")
            yield Database(connection)
    except sqlite3.Error as error:
        raise InputError(
            f"{path}: cannot be read as a profile database ({error}). Export it again."
        ) from None


def read_database(path: Path, profile: Profile) -> None:
    with open_database(path) as db:
        if not db.tables & {"TASK", "PYTORCH_API", "CANN_API"}:
            raise InputError(f"{path}: has no TASK or API table, so it is not a profiler's export database.")
        _read_identity(db, profile)
        _read_host(db, profile)
        kernels, _ = read_kernels(db)
        profile.tasks = Tasks.join([kernels, _collectives(db), _copies(db)])
        profile.has_kernel_table = {"TASK", "COMPUTE_TASK_INFO"} <= db.tables
        _read_memory(db, profile)
        clock = db.columns("AICORE_FREQ", deviceId="i", timestampNs="i", freq="f")
        profile.clock = Clock(device=clock["deviceId"], start_ns=clock["timestampNs"], mhz=clock["freq"])
        unmatched = len(db.columns("COMPUTE_TASK_INFO", globalTaskId="i")["globalTaskId"]) - len(kernels)
        if unmatched > 0:
            profile.kernels_whole = False
            profile.gaps.append(
                f"{path.name}: its TASK table has no valid time for {plural(unmatched, 'kernel')}."
            )


def _only(ids: Array) -> int | None:
    known = set(ids.tolist()) - {UNKNOWN}
    return known.pop() if len(known) == 1 else None


def _read_identity(db: Database, profile: Profile) -> None:
    ids = db.columns("RANK_DEVICE_MAP", rankId="i", deviceId="i")
    profile.rank = _only(ids["rankId"]) if profile.rank is None else profile.rank
    profile.device_id = _only(ids["deviceId"]) if profile.device_id is None else profile.device_id
    profile.chip = next(iter(db.columns("NPU_INFO", name="r")["name"]), None)
    facts = db.columns("META_DATA", name="r", value="r")
    for value in facts["value"][facts["name"] == "ENV_VARIABLES"]:
        with suppress(ValueError, AttributeError, RecursionError):
            profile.environment = {name: str(text) for name, text in json.loads(value).items()}


def _interval(rows: dict[str, Array]) -> dict[str, Array]:
    return {"start_ns": rows["startNs"], "duration_us": (rows["endNs"] - rows["startNs"]) / 1000}


def _valid(table: Table) -> Table:
    return table[(table.start_ns >= 0) & (table.duration_us >= 0)].reset_index(drop=True)


def _spans(db: Database, table: str, name: str = "name", where: str = "") -> Table:
    rows = db.columns(table, where, startNs="i", endNs="i", globalTid="i", **{name: "s"})
    return _valid(Spans(name=rows[name], thread=rows["globalTid"] & _THREAD_BITS, **_interval(rows)))


def read_ranges(db: Database) -> Table:
    """Read the MSTX ranges, without the markers, which have no length."""
    ranges = _spans(db, "MSTX_EVENTS", "message")
    return ranges[ranges.duration_us > 0]


def _read_host(db: Database, profile: Profile) -> None:
    set_host_calls(profile, _spans(db, "PYTORCH_API", where=f"type = {_OPERATOR}"))
    calls = _spans(db, "PYTORCH_API", where=f"type = {_PYTHON_CALL}")
    profile.modules = modules_among(calls)
    profile.api = _spans(db, "CANN_API")
    profile.pauses = _spans(db, "GC_RECORD")
    profile.ranges = Spans.join([profile.ranges, read_ranges(db)])
    steps = db.columns("STEP_TIME", id="i", startNs="i", endNs="i")
    profile.steps = first_filled(_valid(Steps(step=steps["id"], **_interval(steps))), profile.steps)


def _placement(db: Database, rows: dict[str, Array]) -> dict[str, Any]:
    """Find where and when each task ran, and the operator or else the runtime call that launched it."""
    connections = np.where(rows["connectionId"] == _NO_CONNECTION, UNKNOWN, rows["connectionId"])
    calls = db.columns("CANN_API", startNs="i", globalTid="i", connectionId="i")
    call = look_up(connections, calls["connectionId"])
    operators = db.columns(
        "PYTORCH_API", f"type = {_OPERATOR}", startNs="i", globalTid="i", connectionId="i", sequenceNumber="i"
    )
    links = db.columns("CONNECTION_IDS", id="i", connectionId="i")
    linked = look_up(links["id"], operators["connectionId"])
    # Links from forward to backward share these numbers. They have a sequence number: put first, they lose.
    order = np.argsort(pick(operators["sequenceNumber"], linked) < 0, kind="stable")
    order = order[linked[order] != UNKNOWN]
    operator = pick(linked[order], look_up(connections, links["connectionId"][order]))

    def column(name: str) -> Array:
        return np.where(operator != UNKNOWN, pick(operators[name], operator), pick(calls[name], call))

    launch = {"launch_ns": column("startNs"), "launch_thread": column("globalTid") & _THREAD_BITS}
    return {"device": rows["deviceId"], "stream": rows.get("streamId", UNKNOWN), **_interval(rows), **launch}


def _task_rows(db: Database) -> dict[str, Array]:
    numbers = dict.fromkeys(("startNs", "endNs", "deviceId", "streamId", "connectionId", "globalTaskId"), "i")
    return db.columns("TASK", taskType="s", **numbers)


def read_kernels(db: Database) -> tuple[Table, Array]:
    """Read the kernels, and the id by which each one's counters are found."""
    described = dict.fromkeys(("name", "opType", "taskType", "inputShapes", "inputDataTypes"), "s")
    info = db.columns(
        "COMPUTE_TASK_INFO",
        globalTaskId="i",
        blockDim="i",
        blockNum="i",
        inputFormats="s",
        opState="s",
        **described,
    )
    rows = _task_rows(db)
    at = look_up(rows["globalTaskId"], info["globalTaskId"])
    kept = (at != UNKNOWN) & (rows["startNs"] >= 0) & (rows["endNs"] >= rows["startNs"])
    rows = {name: column[kept] for name, column in rows.items()}
    info = {name: column[at[kept]] for name, column in info.items()}
    ids = rows["globalTaskId"]
    ratios = [f"{unit}_{pipe}_ratio" for unit in ("aic", "aiv") for pipe in PIPES]
    counters = read_counters(db, ids, ["aic_total_time", "aiv_total_time", *ratios])
    tasks = Tasks(
        name=info["name"],
        op_type=info["opType"],
        core=info["taskType"],
        kind=are_collectives(info["name"], info["taskType"]) * COLLECTIVE,
        shapes=mapped(info["inputShapes"], unquoted),
        dtypes=info["inputDataTypes"],
        formats=info["inputFormats"],
        state=info["opState"],
        blocks=np.maximum(info["blockDim"], info["blockNum"]),
        core_us=np.fmax(counters["aic_total_time"], counters["aiv_total_time"]) / 1000,
        **_placement(db, rows),
        **busiest_unit({name.removesuffix("_ratio"): counters[name] for name in ratios}),
    )
    return tasks, ids


def read_counters(db: Database, task_ids: Array, wanted: Sequence[str]) -> dict[str, Array]:
    """Read each counter for each task, and NaN for a task that has none."""
    ids = {name: db.string_id(name) for name in wanted}
    listed = ", ".join(str(key) for key in ids.values() if key is not None)
    rows = db.columns("TASK_PMU_INFO", f"name IN ({listed})", globalTaskId="i", name="i", value="f")
    counters = {}
    for name, key in ids.items():
        mine = rows["name"] == key
        counters[name] = pick(rows["value"][mine], look_up(task_ids, rows["globalTaskId"][mine]), np.nan)
    return counters


def _collectives(db: Database) -> Table:
    rows = db.columns("COMMUNICATION_OP", opName="s", startNs="i", endNs="i", connectionId="i", deviceId="i")
    if not len(rows["opName"]):
        return Tasks()
    parts = db.columns("TASK", connectionId="i", deviceId="i")
    device = pick(parts["deviceId"], look_up(rows["connectionId"], parts["connectionId"]))
    rows["deviceId"] = np.where(rows["deviceId"] == UNKNOWN, device, rows["deviceId"])
    return _valid(Tasks(name=rows["opName"], kind=COLLECTIVE, **_placement(db, rows)))


def _copies(db: Database) -> Table:
    rows = _task_rows(db)
    copy = mapped(rows["taskType"], lambda kind: task_kind(kind, kind) == COPY, bool)
    return _valid(Tasks(name=rows["taskType"], kind=COPY, **_placement(db, rows))[copy])


def _read_memory(db: Database, profile: Profile) -> None:
    pool = db.columns(
        "MEMORY_RECORD", component="s", timestamp="i", totalAllocated="f", totalReserved="f", deviceId="i"
    )
    whole = db.columns("NPU_MEM", type="s", timestampNs="i", ddr="f", hbm="f", deviceId="i")
    pools = MemoryRecords(
        component=pool["component"],
        device=pool["deviceId"],
        start_ns=pool["timestamp"],
        allocated_mb=pool["totalAllocated"] / MB,
        reserved_mb=pool["totalReserved"] / MB,
    )
    process = MemoryRecords(
        component=mapped(whole["type"], str.upper),
        device=whole["deviceId"],
        start_ns=whole["timestampNs"],
        reserved_mb=(whole["ddr"] + whole["hbm"]) / MB,
    )
    profile.memory = MemoryRecords.join([pools, process[process.component == "APP"]])
    made = db.columns("OP_MEMORY", name="s", size="f", allocationTime="i", deviceId="i")
    table = Allocations(
        name=made["name"], device=made["deviceId"], start_ns=made["allocationTime"], size_mb=made["size"] / MB
    )
    profile.allocations = table[(table.size_mb > 0) & (table.start_ns != UNKNOWN)].reset_index(drop=True)


def read_analysis(path: Path) -> tuple[Table, Table, Table]:
    """Read analysis.db, in which the step trace is in microseconds and communication in milliseconds."""
    with open_database(path) as db:
        times = ("computing", "communication_not_overlapped", "overlapped", "free", "preparing")
        rows = db.columns("StepTraceTime", deviceId="i", step="r", **dict.fromkeys(times, "f"))
        named = {"hccl_op_name": "r", "step": "r", "transit_time": "f"}
        calls = db.columns("CommAnalyzerTime", elapse_time="f", wait_time="f", **named)
        links = db.columns("CommAnalyzerBandwidth", transport_type="r", transit_size="f", **named)
        places = {"group_name": "r", "src_rank": "i", "dst_rank": "i"}
        pairs = db.columns("CommAnalyzerMatrix", transport_type="r", transit_size="f", **places, **named)

    def steps(column: Array) -> Array:
        return mapped(column, lambda text: number_after("", text), np.int64)

    trace = StepTrace(
        device=rows["deviceId"],
        step=steps(rows["step"]),
        exposed_us=rows["communication_not_overlapped"],
        **{f"{name}_us": rows[name] for name in ("computing", "overlapped", "free", "preparing")},
    )
    by_call = Transfers(
        name=calls["hccl_op_name"],
        step=steps(calls["step"]),
        duration_us=calls["elapse_time"] * 1000,
        wait_us=calls["wait_time"] * 1000,
        transit_us=calls["transit_time"] * 1000,
    )
    by_link = Transfers(
        name=links["hccl_op_name"],
        link=links["transport_type"],
        step=steps(links["step"]),
        transit_us=links["transit_time"] * 1000,
        size_mb=links["transit_size"],
    )
    # A link has a row for each packet size, and each repeats the link's totals.
    transfers = Transfers.join([by_call, by_link.drop_duplicates(["name", "link", "step"], keep="last")])
    matrix = Links(
        name=pairs["hccl_op_name"],
        group=pairs["group_name"],
        transport=pairs["transport_type"],
        step=steps(pairs["step"]),
        source=pairs["src_rank"],
        target=pairs["dst_rank"],
        size_mb=pairs["transit_size"],
        transit_us=pairs["transit_time"] * 1000,
    )
    return (
        trace[np.isfinite(trace.computing_us + trace.exposed_us + trace.free_us)],
        transfers[~starts_with(transfers.name, "Total")],
        each_transfer_once(matrix),
    )
