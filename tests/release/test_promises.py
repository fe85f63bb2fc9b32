"""What earlier releases offered and stored. Lines and folders may be added here; none may change."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import openpyxl
import pytest

from fusebench import jobs, runs
from fusebench.config.loading import config_from_data
from fusebench.files import plain
from tests.release.surface import surface

HERE = Path(__file__).parent
RELEASES = sorted((HERE / "stored").iterdir())
RUNS = [run for release in RELEASES for run in sorted((release / "runs").iterdir())]


def holds(now, then):
    """True if `now` has all that `then` had. Keys may have been added."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], then[key]) for key in then)
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_the_public_surface_has_only_grown_and_is_all_listed():
    promised, now = set((HERE / "public.txt").read_text().splitlines()), set(surface())
    required = {line for line in promised | now if line.startswith("required ")}
    assert promised - now - required == set(), "a promise is broken"
    old_models = {line.rpartition(".")[0] for line in promised}
    newly_required = {line for line in required - promised if line[9:].rpartition(".")[0] in old_models}
    assert newly_required == set(), "an old config would lack these"
    assert now - promised == set(), "list them: python -m tests.release.surface > tests/release/public.txt"


def test_every_flow_has_a_stored_run():
    assert {runs.read_result(run)["flow"] for run in RUNS} == set(jobs.JOBS)


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parents[1].name} {run.name}")
def test_a_stored_run_gives_the_same_result_and_its_reports(stored, tmp_path):
    run_dir = shutil.copytree(stored, tmp_path / stored.name)
    printed = json.loads((stored.parents[1] / "printed" / f"{stored.name}.json").read_text())
    summary = json.dumps(plain(jobs.outcome_of(run_dir).summary)).replace(str(tmp_path), "/data/runs")
    assert holds(json.loads(summary), printed)
    jobs.write_reports(run_dir)
    assert "<table>" in (run_dir / runs.HTML).read_text(encoding="utf-8")
    (workbook,) = run_dir.glob("*.xlsx")
    assert openpyxl.load_workbook(workbook).worksheets[0].max_row > 1
    config = json.loads((run_dir / runs.CONFIG).read_text())
    # The tuning of a program stores only its command.
    if list(config) != ["command"]:
        assert holds(config_from_data(config, check_files=False).model_dump(mode="json"), config)


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parents[1].name} {run.name}")
def test_a_jobs_model_has_a_field_for_every_stored_key_and_keeps_its_value(stored):
    data = runs.read_result(stored)
    result = runs.load_result(stored, jobs.JOBS[data["flow"]].result)
    assert not result.model_extra
    assert result.model_dump(exclude_unset=True) == data


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_stored_history_lists_the_same_runs_and_shifts(release, home, cli):
    with closing(sqlite3.connect(home / "history.db")) as database:
        database.executescript((release / "history.sql").read_text())
    done = cli("history", "--json", "--limit", 100)
    printed = json.loads((release / "printed" / "history.json").read_text())
    assert printed["runs"] and printed["shifts"]
    assert holds(json.loads(done.stdout), printed)
