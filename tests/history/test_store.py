import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import event

from fusebench import runs
from fusebench.config.history import HistorySettings
from fusebench.errors import FusebenchError, InputError
from fusebench.history import alerts, schema
from fusebench.history.indexing import catch_up, index_run, rebuild
from fusebench.history.shifts import load_shifts
from fusebench.history.store import Filter, open_store
from tests.history.past_runs import comparison, write_regression, write_run
from tests.service.postgres import postgres

SETTINGS = HistorySettings()


def ids(wanted=None, settings=SETTINGS):
    with open_store(settings) as store:
        catch_up(store, settings)
        return [run.run_id for run in store.runs(wanted)]


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request):
    if request.param == "sqlite":
        yield SETTINGS
    else:
        with postgres() as url:
            yield HistorySettings(database=url)


def test_workers_that_start_and_record_at_once_lose_nothing_and_alert_once(settings):
    *earlier, last = write_regression()
    odd = write_run(20, comparison(reason="a\0b\ud800"), name="模型'; DROP TABLE x; --%")
    sent = []

    def record(folder):
        with open_store(settings) as store:
            run = index_run(store, folder, settings)
            alerts.post(store, alerts.alerts_of(store, run), {"chat": ["regression"]})
            alerts.deliver(store, {"chat": sent.append})

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(record, [*earlier, odd]))
        list(workers.map(record, [last] * 4))
    assert [alert.kind for alert in sent] == ["regression"]
    assert len(ids(settings=settings)) == 10
    assert ids(Filter(name="模型'; DROP TABLE x; --%"), settings) == [odd.name]
    assert ids(Filter(device="%"), settings) == []
    assert len(ids(Filter(device="910b", commit="bb", verdict="faster"), settings)) == 3
    with open_store(settings) as store:
        assert [shift.status for shift in load_shifts(store)] == ["open"]


def test_the_newest_runs_of_a_name_are_read_through_an_index():
    write_run(0)
    ids()
    statements = []
    with open_store(SETTINGS) as store:
        event.listen(store.connection, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
        store.runs(Filter(name="sana"), 10)
        plans = [
            str(store.connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {text}", values).all())
            for text, values in list(statements)
        ]
    assert "fusebench_runs_by_name" in plans[0] and "TEMP B-TREE" not in plans[0]
    assert not any("SCAN" in plan for plan in plans)


def test_a_missing_figure_stays_missing():
    write_run(0, {"variant": "v", "verdict": "failed", "improvement_pct": None, "variant_latency_s": "x"})
    ids()
    with open_store(SETTINGS) as store:
        [item] = store.runs()[0].comparisons
    assert (item.improvement_pct, item.variant_latency_s, item.relative_l2) == (None, None, None)


def test_runs_made_elsewhere_and_runs_under_way_are_picked_up(tmp_path):
    run_dir = runs.start_run("analyze", "trace", {}, tmp_path / "输出 folder")
    assert ids(Filter(status="running")) == [run_dir.name]
    runs.finish_run(run_dir)
    assert ids(Filter(status="finished")) == [run_dir.name]


def test_a_rebuild_adds_moved_runs_forgets_deleted_ones_and_names_broken_ones(tmp_path):
    moved, deleted, broken, remote = (
        write_run(day, **({"host": "b"} if day == 3 else {})) for day in range(4)
    )
    ids()
    shutil.move(moved, tmp_path)
    for folder in (deleted, remote):
        shutil.rmtree(folder)
    (broken / runs.RESULT).write_text("{")
    done = rebuild(SETTINGS, [tmp_path])
    assert (done.indexed, done.removed) == (1, 1)
    assert str(broken) in done.skipped[0]
    with open_store(SETTINGS) as store:
        assert [run.run_dir for run in store.runs()] == [str(remote), str(broken), str(tmp_path / moved.name)]


def test_a_damaged_index_says_how_to_mend_it_and_is_kept(home):
    write_run(0)
    (home / "history.db").write_text("not a database" * 100)
    with pytest.raises(FusebenchError, match="--rebuild"):
        ids()
    assert rebuild(SETTINGS).indexed == 1
    assert (home / "history.db.damaged").exists()


def test_an_older_index_is_upgraded_and_a_newer_one_refused(home, monkeypatch):
    write_run(0)
    ids()
    with monkeypatch.context() as later:
        step = "ALTER TABLE fusebench_runs ADD COLUMN note TEXT"
        later.setattr(schema, "_UPGRADES", [*schema._UPGRADES, lambda link: link.exec_driver_sql(step)])
        later.setattr(schema, "VERSION", schema.VERSION + 1)
        assert ids() == ids() == ["run-sana-0000"]
    with closing(sqlite3.connect(home / "history.db")) as database:
        assert database.execute("SELECT note FROM fusebench_runs").fetchall() == [(None,)]
    with pytest.raises(InputError, match="newer fusebench"):
        ids()


def test_an_unusable_database_is_named_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEBENCH_HISTORY_URL", f"postgresql://perf:hunter2hunter2@/history?host={tmp_path}")
    with pytest.raises(FusebenchError, match="cannot be used") as raised:
        ids()
    assert "hunter2" not in str(raised.value)
    monkeypatch.setenv("FUSEBENCH_HISTORY_URL", "hunter2hunter2")
    with pytest.raises(InputError, match="FUSEBENCH_HISTORY_URL: expected postgresql://"):
        ids()
