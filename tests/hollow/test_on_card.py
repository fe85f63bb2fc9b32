"""Runs each card_*.py under tests/ in a process of its own, since torch_npu changes torch for good."""

import sys

import pytest

from tests import hollow
from tests.worker.optimizations import writers

FILES = sorted((hollow.ROOT / "tests").rglob("card_*.py"))


PARTS = [pytest.param(file, "not long", id=file.stem) for file in FILES if file.stem != "card_search"]
PARTS += [
    pytest.param(file, marks, id=f"{file.stem}-long", marks=[pytest.mark.long, pytest.mark.timeout(1200)])
    for file in FILES
    if (marks := {"card_contract": "long", "card_search": "not long"}.get(file.stem))
]


@pytest.mark.slow
@pytest.mark.parametrize(("file", "marks"), PARTS)
def test_the_file_passes_on_the_hollow_card(file, marks, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'inner'}",
    ]
    env = {"HOLLOW_LOG": tmp_path / "kernels.log", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    summary = hollow.run(*command, "-m", marks, file, env=env).splitlines()[-1]
    assert " skipped" not in summary or not writers.IS_RECENT
