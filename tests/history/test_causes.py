"""From a shift to the command that bisects it, and from the bisection back to the shift."""

import json
import re
import shlex
from pathlib import Path

import pytest
from sqlalchemy import select

from fusebench import runs
from fusebench.config.history import HistorySettings
from fusebench.history import schema
from fusebench.history.alerts import alerts_of
from fusebench.history.indexing import index_run
from fusebench.history.store import open_store
from tests.cli.test_history import history
from tests.history.past_runs import comparison, write_regression, write_run

A, B, C = "a" * 40, "b" * 40, "c" * 40


def alerts(run_dirs):
    with open_store() as store:
        return [one for at in run_dirs for one in alerts_of(store, index_run(store, at, HistorySettings()))]


def series(slow, before=None, **after):
    steady = [write_run(day, **before or {}) for day in range(6)]
    return steady + [write_run(day, slow, **(before or {}) | after) for day in range(6, 9)]


@pytest.mark.parametrize(
    ("slow", "options"), [(comparison(0.2, 0.16), []), (comparison(variant_s=0.09), ["--variant=fused"])]
)
def test_an_alert_carries_the_command_for_the_side_that_slowed(slow, options):
    [alert] = alerts(series(slow, commit=B))
    command = re.search("To find the commit: (.*)", alert.text)[1]
    assert shlex.split(command) == ["fusebench", "bisect", "run-sana-0006", "--good", A, "--bad", B, *options]
    assert (alert.shift["cause"], alert.shift["bisect"]["command"]) == ("code", command)


@pytest.mark.parametrize(
    ("after", "cause", "words"),
    [
        ({"driver": "25.0"}, "environment", r"environment changed \(driver\) and the code did not"),
        ({"source": {"url": "sana.git", "commit": A, "uncommitted": True}}, "unknown", "uncommitted changes"),
        ({}, "unknown", "To accept"),
    ],
)
def test_without_another_commit_there_is_nothing_to_bisect(after, cause, words):
    [alert] = alerts(series(comparison(0.2, 0.16), **after))
    assert (alert.shift["cause"], alert.shift["bisect"]) == (cause, None)
    assert re.search(words, alert.text) and "fusebench bisect" not in alert.text


def test_only_a_benchmark_s_time_is_bisected():
    memory = series(comparison(memory=2**31), commit=B)
    tuned = series(comparison(0.2, 0.16), {"name": "tuned", "flow": "tune"}, commit=B)
    assert [alert.shift["bisect"] for alert in alerts(memory + tuned)] == [None, None]


def test_a_shift_that_the_first_release_stored_has_its_command():
    alerts(write_regression())
    with open_store() as store, store.writing():
        stored = store.connection.scalar(select(schema.shifts.c.shift))
        old = {key: value for key, value in stored.items() if key not in ("code", "bisected")}
        store.connection.execute(schema.shifts.update().values(shift=old))
        store.connection.execute(schema.version.update().values(version=1))
    [shift] = history("--json")["shifts"]
    assert (shift["cause"], shift["bisect"]["good"], shift["bisect"]["bad"]) == ("both", A, B)


def test_its_own_bisection_is_told_and_linked_from_the_trend_even_after_a_rebuild(home):
    def bisection(day, good):
        answer = {"status": "found", "reason": "It is <b>c</b>.", "culprits": [C]}
        asked = {"find": "slower", "good": good, "bad": B, "variant": "fused"}
        run_dir = write_run(day, flow="bisect", comparisons=None, bisect=asked | answer)
        (run_dir / runs.HTML).write_text(json.dumps(day))
        return run_dir

    _, told = alerts([*write_regression(), bisection(9, A), bisection(10, "d" * 40)])
    assert (told.kind, told.title.split()[-1], told.run_id) == ("bisected", C[:10], "run-sana-0009")
    (home / "history.db").unlink()
    history("--rebuild")
    page = Path(history("sana", "--trend", "--json")["pages"]["sana"])
    text = page.read_text(encoding="utf-8")
    link = re.search(r'href="([^"]+)"[^>]*>Its bisection', text)[1]
    assert (page.parent / link).read_text() == "9" and "It is &lt;b&gt;c" in text
