"""The index's tables, and how an older index is brought up to date."""

import os
from collections.abc import Callable
from urllib.parse import quote, unquote_to_bytes

from sqlalchemy import (
    JSON,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    inspect,
    select,
)

from fusebench.errors import InputError
from fusebench.render.document import printable

_URL = "file://"


class _Folder(TypeDecorator[str]):
    """A path. One that a database cannot hold, since its name is not UTF-8, is stored as a URL."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: object) -> str | None:
        return value and (value if printable(value) == value else _URL + quote(os.fsencode(value)))

    def process_result_value(self, value: str | None, dialect: object) -> str | None:
        return value and (
            os.fsdecode(unquote_to_bytes(value[len(_URL) :])) if value.startswith(_URL) else value
        )


# The prefix lets these tables share a database with Prefect's.
_METADATA = MetaData()
version = Table("fusebench_version", _METADATA, Column("version", Integer, nullable=False))
runs = Table(
    "fusebench_runs",
    _METADATA,
    Column("run_id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("name", "flow", "status", "started_at")),
    Column("run_dir", _Folder, nullable=False),
    Column("setup", Text, nullable=False),
    *(Column(name, Text) for name in ("host", "device", "commit", "error", "report_url")),
    Column("facts", JSON, nullable=False),
    Index("fusebench_runs_by_time", "started_at", "run_id"),
    Index("fusebench_runs_by_name", "name", "started_at", "run_id"),
    Index("fusebench_runs_by_setup", "setup", "started_at", "run_id"),
)
comparisons = Table(
    "fusebench_comparisons",
    _METADATA,
    Column("run_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("variant", Text, nullable=False),
    Column("verdict", Text),
    Column("reason", Text),
    *(Column(name, Double) for name in ("improvement_pct", "ci_low_pct", "ci_high_pct", "relative_l2")),
    *(Column(f"{side}_latency_s", Double) for side in ("baseline", "variant")),
    *(Column(f"{side}_peak_memory_bytes", Double) for side in ("baseline", "variant")),
    Column("operators", JSON, nullable=False),
)
shifts = Table(
    "fusebench_shifts",
    _METADATA,
    Column("shift_id", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("setup", Text, nullable=False, index=True),
    Column("started_at", Text, nullable=False),
    Column("shift", JSON, nullable=False),
)
alerts = Table(
    "fusebench_alerts",
    _METADATA,
    Column("alert_id", Text, primary_key=True),
    Column("alert", JSON, nullable=False),
)
deliveries = Table(
    "fusebench_deliveries",
    _METADATA,
    Column("alert_id", Text, primary_key=True),
    Column("target", Text, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("attempts", Integer, nullable=False),
)


def _add_code_to_shifts(connection: Connection) -> None:
    """Give each shift of 0.1.0 the commits that it has only among its changes."""
    for shift_id, shift in connection.execute(select(shifts.c.shift_id, shifts.c.shift)).all():
        commit = next((change for change in shift["changes"] if change["what"] == "commit"), None)
        if "code" not in shift and commit and commit["before"] and commit["after"]:
            run_id = shift["moves"][0]["found_run_id"]
            code = {"good": commit["before"], "bad": commit["after"], "run_id": run_id}
            update = shifts.update().where(shifts.c.shift_id == shift_id)
            connection.execute(update.values(shift=shift | {"code": code}))


# To change a table, append a function that alters an index of the version before it.
_UPGRADES: list[Callable[[Connection], None]] = [_add_code_to_shifts]
VERSION = 1 + len(_UPGRADES)


def stored_version(connection: Connection) -> int | None:
    if not inspect(connection).has_table(version.name):
        return None
    found: int | None = connection.scalar(select(version.c.version))
    return found


def upgrade(connection: Connection, where: str) -> None:
    """Create or upgrade the tables. The caller holds the write lock."""
    found = stored_version(connection)
    if found is None:
        _METADATA.create_all(connection)
        connection.execute(version.insert().values(version=VERSION))
        return
    if found > VERSION:
        raise InputError(f"{where}: this history was written by a newer fusebench. Upgrade to use it.")
    for step in _UPGRADES[found - 1 :]:
        step(connection)
    connection.execute(version.update().values(version=VERSION))
