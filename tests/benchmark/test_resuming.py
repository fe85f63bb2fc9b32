"""A resumed run keeps a result only while nothing that it depended on has changed."""

import hashlib
import json
import venv

import pytest

from fusebench import runs
from fusebench.config.loading import config_from_data, load_config
from fusebench.config.stored import rerun_config
from fusebench.suite.matrix import load_models, plan_cells, start_matrix
from tests.benchmark.plain import counted_rounds, run_plain

MODEL = """
import glob, os, subprocess, sys

def build(device, size=1, weights=""):
    [open(path).read() for path in glob.glob("examples/*")]
    open("log.txt", "a").write("loaded")
    subprocess.run([sys.executable, "helper.py"], check=True)
    return lambda: [1.0, 2.0]
"""
CONFIG = {
    "device": "cpu",
    "python": "bare/bin/python",
    "workload": {"kind": "python", "factory": "model.py:build", "params": {"weights": "w.bin"}},
    "variants": [{"name": "v", "env": {"MS": "${MY_MS}", "PIN": "${MY_PASSWORD}"}}],
    "measure": {"budget_s": 0.001},
    "accuracy": {"calls": 2},
    "sweep": {"size": [1, 2]},
}
FILES = {"model.py": MODEL, "helper.py": "", "w.bin": "1", "examples/a": "1", "job.yaml": json.dumps(CONFIG)}
VARIABLES = {"MY_MS": "10", "MY_PASSWORD": "Kp9x2Lm", "KERNEL_MODE": "a"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "examples").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    with counted_rounds():
        yield tmp_path


def test_a_finished_cell_is_kept_only_if_its_code_inputs_and_environment_are_the_same(folder, monkeypatch):
    def started(config):
        run_dir = runs.start_run("suite", config.name, config)
        return start_matrix(config, load_models(config), plan_cells(config, load_models(config)), run_dir)

    first = started(load_config("job.yaml"))
    name = next(iter(first.cells))
    cell_dir, comparisons = run_plain(config_from_data(first.config(name)))
    first.update(name, status="finished", run_dir=str(cell_dir), comparison=comparisons["v"])

    def is_kept(cause=None):
        again = started(rerun_config(first.run_dir, resume=True))
        assert cause is None or cause in runs.load_result(again.run_dir).notes[0]
        return again.cells[name].is_done

    monkeypatch.setenv("SSH_TTY", "/dev/pts/7")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/nowhere")
    (folder / "log.txt").write_text("what it wrote is no input")
    assert is_kept()
    for file in ("model.py", "helper.py", "w.bin", "examples/a"):
        (folder / file).write_text(FILES[file] + "\n")
        assert not is_kept(file)
        (folder / file).write_text(FILES[file])
    for variable, value in VARIABLES.items():
        monkeypatch.setenv(variable, "40")
        assert not is_kept(variable)
        monkeypatch.setenv(variable, value)
    assert is_kept()
    on_workers = started(rerun_config(first.run_dir, ["pool=cpu"], resume=True))
    assert not on_workers.cells[name].is_done and on_workers.config(name)["earlier_run"] == str(cell_dir)
    monkeypatch.chdir(folder / "bare")
    assert not is_kept()
    stored = "".join(path.read_text() for path in cell_dir.rglob("*.json"))
    assert "Kp9x2Lm" not in stored and hashlib.sha256(b"Kp9x2Lm").hexdigest()[:12] not in stored


def test_a_trial_is_measured_again_after_a_change_of_its_environment_or_its_examples(folder, monkeypatch):
    def note_after(run_dir):
        again = run_plain(rerun_config(run_dir, resume=True))[0]
        return again, runs.load_result(again).notes[0]

    run_dir = run_plain(load_config("job.yaml", ["sweep=null"]))[0]
    monkeypatch.setenv("MY_MS", "40")
    run_dir, note = note_after(run_dir)
    assert note == "v is measured again, since MY_MS in the environment has changed."
    (folder / "examples/b").write_text("2")
    run_dir, note = note_after(run_dir)
    assert note == "v is measured again, since examples/b is new."
    assert "its timing is from" in note_after(run_dir)[1]
