import json
import random

import numpy as np
import pytest

from fusebench import runs
from fusebench.errors import InputError
from fusebench.files import atomic, safe_name, write_json


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(OSError, match="No space"), atomic(path) as partial:
        partial.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(one.name, one.read_text()) for one in tmp_path.iterdir()] == [("result.json", "old")]


def test_numbers_that_json_lacks_are_stored_as_null(tmp_path):
    write_json(tmp_path / "a.json", {"nan": float("nan"), "array": np.array([np.inf, 1.5]), "n": np.int64(3)})
    assert json.loads((tmp_path / "a.json").read_text()) == {"nan": None, "array": [None, 1.5], "n": 3}


def test_no_name_leaves_its_folder(tmp_path):
    rng = random.Random(0)
    for _ in range(500):
        name = "".join(
            rng.choices(["..", ".", "/", "\\", "\0", "~", " ", "模" * 50, "\udc80", "a"], k=rng.randrange(6))
        )
        path = tmp_path / safe_name(name)
        path.write_text("")
        assert path.resolve().parent == tmp_path.resolve()


def test_runs_started_together_get_folders_of_their_own(tmp_path):
    assert len({runs.start_run("benchmark", "same", {}, tmp_path) for _ in range(20)}) == 20


def test_a_result_from_a_newer_release_is_refused(tmp_path):
    write_json(tmp_path / runs.RESULT, {"schema_version": runs.SCHEMA_VERSION + 1})
    with pytest.raises(InputError, match="newer"):
        runs.read_result(tmp_path)
