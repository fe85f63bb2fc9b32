"""Runs each card_*.py under tests/ in a process of its own, since torch_npu changes torch for good."""

import sys

import pytest

from tests import hollow

FILES = sorted((hollow.ROOT / "tests").rglob("card_*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_file_passes_on_the_hollow_card(file, tmp_path):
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
    assert " skipped" not in hollow.run(*command, file, env=env).splitlines()[-1]
