"""The index of runs, in SQLite or PostgreSQL."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, NullPool, create_engine, exists, func, make_url, or_, select
from sqlalchemy.exc import ArgumentError, DBAPIError

from fusebench import runs, secrets
from fusebench.config.history import HistorySettings, load_settings, settings_path
from fusebench.errors import FusebenchError, InputError
from fusebench.history import schema
from fusebench.history.records import IndexedComparison, Operators, OpTimes, Run
from fusebench.render.document import printable

URL_VARIABLE = "FUSEBENCH_HISTORY_URL"
_WAIT_S = 60
_LOCK_KEY = int.from_bytes(b"fusebnch", "big")
_IDS_PER_QUERY = 500


class DamagedIndex(FusebenchError):
    """The SQLite file is no database, or no longer a whole one."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: the history's index is damaged. Run `fusebench history --rebuild`.")
        self.path = path


@dataclass(frozen=True)
class Filter:
    run_id: str | None = None
    name: str | None = None
    flow: str | None = None
    status: str | None = None
    setup: str | None = None
    device: str | None = None
    """Any part of the device's name or of its number, such as 910B or npu:1."""
    commit: str | None = None
    """The start of the hash."""
    variant: str | None = None
    verdict: str | None = None
    since: str | None = None
    until: str | None = None


class Store:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Open one transaction, with every other writer kept out, on this machine or another."""
        self.connection.rollback()
        if self.connection.dialect.name == "sqlite":
            self.connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            self.connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_WAIT_S}s'")
            self.connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_KEY})")
        try:
            yield
            self.connection.commit()
        finally:
            self.connection.rollback()

    def put(self, run: Run, operators: Operators) -> None:
        self.remove(run.run_id)
        row = asdict(run)
        compared = row.pop("comparisons")
        self.connection.execute(schema.runs.insert(), row)
        for position, item in enumerate(compared):
            ops = operators.get(item["variant"], {})
            times = {name: [op.baseline_us, op.variant_us] for name, op in ops.items()}
            self.connection.execute(
                schema.comparisons.insert(),
                {**item, "run_id": run.run_id, "position": position, "operators": times},
            )

    def remove(self, run_id: str) -> None:
        for table in (schema.comparisons, schema.runs):
            self.connection.execute(table.delete().where(table.c.run_id == run_id))

    def runs(self, wanted: Filter | None = None, limit: int | None = None) -> list[Run]:
        """Return the runs that match, newest first."""
        table = schema.runs
        query = select(table).where(*_conditions(wanted or Filter()))
        query = query.order_by(table.c.started_at.desc(), table.c.run_id.desc()).limit(limit)
        rows = self.connection.execute(query).mappings().all()
        compared = self._comparisons([row["run_id"] for row in rows], wanted.variant if wanted else None)
        return [Run(**dict(row), comparisons=tuple(compared[row["run_id"]])) for row in rows]

    def _comparisons(self, run_ids: list[str], variant: str | None) -> dict[str, list[IndexedComparison]]:
        table = schema.comparisons
        query = select(table.c.run_id, *(table.c[name] for name in IndexedComparison.__dataclass_fields__))
        if variant is not None:
            query = query.where(table.c.variant == printable(variant))
        found = defaultdict(list)
        for start in range(0, len(run_ids), _IDS_PER_QUERY):
            chosen = query.where(table.c.run_id.in_(run_ids[start : start + _IDS_PER_QUERY]))
            for run_id, *values in self.connection.execute(chosen.order_by(table.c.position)):
                found[run_id].append(IndexedComparison(*values))
        return found

    def operators(self, run_ids: Collection[str], variant: str) -> list[dict[str, OpTimes]]:
        """Return the operators of one variant, in those of the runs that were profiled."""
        table = schema.comparisons
        query = select(table.c.operators).where(table.c.run_id.in_(run_ids), table.c.variant == variant)
        stored: list[Any] = list(self.connection.scalars(query))
        return [{name: OpTimes(*times) for name, times in ops.items()} for ops in stored if ops]

    def names(self) -> list[str]:
        return sorted(self.connection.scalars(select(schema.runs.c.name).distinct()))

    def folders(self) -> list[tuple[str, str, str | None, str]]:
        """List every run's id, folder, host and status."""
        columns = schema.runs.c
        query = select(columns.run_id, columns.run_dir, columns.host, columns.status)
        return [(row[0], row[1], row[2], row[3]) for row in self.connection.execute(query)]


def _conditions(wanted: Filter) -> list[Any]:
    run, compared = schema.runs.c, schema.comparisons.c
    given = {key: printable(value) for key, value in vars(wanted).items() if value is not None}
    conditions = [
        run[key] == given[key] for key in ("run_id", "name", "flow", "status", "setup") if key in given
    ]
    if "device" in given:
        names = (run.device, run.facts["device"].as_string())
        conditions.append(
            or_(*(func.lower(name).contains(given["device"].lower(), autoescape=True) for name in names))
        )
    if "commit" in given:
        conditions.append(run.commit.startswith(given["commit"], autoescape=True))
    if "since" in given:
        conditions.append(run.started_at >= given["since"])
    if "until" in given:
        conditions.append(run.started_at <= given["until"])
    inner = [compared[key] == given[key] for key in ("variant", "verdict") if key in given]
    if inner:
        conditions.append(exists().where(compared.run_id == run.run_id, *inner))
    return conditions


def open_store(settings: HistorySettings | None = None) -> AbstractContextManager[Store]:
    return _opened(database_url(settings or load_settings()))


def open_outbox(path: Path | None) -> AbstractContextManager[Store]:
    """Open a store for alerts while the index is out of reach. Without a path it is in memory."""
    return _opened(URL.create("sqlite", database=str(path or ":memory:")))


@contextmanager
def _opened(url: URL) -> Iterator[Store]:
    sqlite = url.get_backend_name() == "sqlite"
    where = str(url.database) if sqlite else secrets.mask(url.render_as_string(hide_password=True))
    if sqlite:
        Path(where).parent.mkdir(parents=True, exist_ok=True)
    # Without an isolation level, sqlite3 opens no transaction behind `Store.writing`'s back.
    options = {"timeout": _WAIT_S, "isolation_level": None} if sqlite else {"connect_timeout": 10}
    try:
        engine = create_engine(url, poolclass=NullPool, connect_args=options)
    except ImportError:
        raise InputError(
            f"{where}: PostgreSQL needs `pip install '.[postgres]'` in fusebench's source folder."
        ) from None
    try:
        with engine.connect() as connection:
            store = Store(connection)
            if schema.stored_version(connection) != schema.VERSION:
                with store.writing():
                    schema.upgrade(connection, where)
            yield store
    except DBAPIError as error:
        cause = secrets.mask(str(error.orig).strip().partition("\n")[0])
        if sqlite and ("not a database" in cause or "malformed" in cause):
            raise DamagedIndex(Path(where)) from None
        raise FusebenchError(f"{where}: the history's index cannot be used ({cause}).") from None


def database_url(settings: HistorySettings) -> URL:
    place = URL_VARIABLE if os.environ.get(URL_VARIABLE) else f"{settings_path()}: database"
    text = os.environ.get(URL_VARIABLE) or secrets.resolve(settings.database or "", place)
    if not text:
        return URL.create("sqlite", database=str(runs.home() / "history.db"))
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    # Any driver is taken as ours, so that Prefect's postgresql+asyncpg address can be reused.
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database:
        return URL.create("sqlite", database=str(runs.home() / Path(url.database).expanduser()))
    raise InputError(f"{place}: expected postgresql://user@host/name or sqlite:///path.")
