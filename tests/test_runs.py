import pytest
from pydantic import ValidationError

from fusebench import runs
from fusebench.result import TuneResult


def test_an_edit_stores_what_it_sets_or_changes_and_nothing_else():
    run_dir = runs.start_run("tune", "a", {})
    before = runs.read_result(run_dir)
    with runs.edit_result(run_dir, TuneResult) as result:
        result.recipe = None
        result.notes.append("in place")
        runs.update_result(run_dir, device="cpu")
    assert runs.read_result(run_dir) == before | {"recipe": None, "notes": ["in place"], "device": "cpu"}


def test_an_edit_of_the_wrong_type_stores_nothing():
    run_dir = runs.start_run("tune", "a", {})
    with pytest.raises(ValidationError), runs.edit_result(run_dir, TuneResult) as result:
        result.conclusion = 3
    assert "conclusion" not in runs.read_result(run_dir)
