import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fusebench import runs
from fusebench.config.measure import Measure
from fusebench.program import timing
from fusebench.program.watching import Program
from fusebench.result import TuneResult
from fusebench.service.hosting import report_store

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("programs") / "two_models.py"
HURRY = "def hurry(module):\n    module.hurry = True\n    return module\n"


@pytest.fixture(scope="module")
def tuned(cli, prefect_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "own.py").write_text(HURRY)
    settings = [
        "variants=[{name: hurry, optimizations: ['own.py:hurry']}]",
        "tune={only: [], budget_s: 600}",
        "measure={budget_s: 3, max_processes: 3, min_effect_pct: 10}",
        "profile.enabled=false",
        "accuracy.calls=2",
    ]
    options = [word for setting in settings for word in ("--set", setting)]
    command = ["--", sys.executable, SCRIPT, "out.txt"]
    done = cli("tune", "--json", "--out", "runs", *options, *command, cwd=folder, server=prefect_server)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr, folder


@pytest.mark.long
def test_each_model_gets_a_confirmed_recipe_and_is_timed_in_the_program(tuned):
    summary, progress, folder = tuned
    models = {model["name"]: model for model in summary["program"]["models"]}
    assert "Found embedder (Slow): 6 calls of forward" in progress
    assert (summary["best"]["verdict"], summary["recipe"]) == ("faster", models["embedder"]["recipe"])
    for name in ("embedder", "ranker"):
        assert Path(models[name]["recipe"]).name == f"{name}_recipe"
        assert models[name]["best"]["accuracy"] == "passed"
        assert models[name]["gain"]["improvement_pct"] > 0
    assert summary["program"]["pairs"] == 3 and summary["program"]["gain"]["ci_low_pct"] is not None
    assert "True" not in (folder / "out.txt").read_text(), "the last run is the plain program's"


@pytest.mark.long
def test_the_program_runs_unchanged_with_its_recipes(tuned, cli):
    summary, _, folder = tuned
    done = cli("apply", summary["run_dir"], "--", sys.executable, SCRIPT, "fast.txt", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert (folder / "fast.txt").read_text() == (folder / "out.txt").read_text().replace("False", "True")


@pytest.mark.long
def test_the_report_gives_the_lines_to_add(tuned):
    page = (Path(tuned[0]["run_dir"]) / runs.HTML).read_text()
    assert "import ranker_recipe" in page and "ranker_recipe.apply(ranker)" in page


@pytest.mark.long
def test_captured_inputs_stay_in_a_private_folder(tuned):
    run_dir = Path(tuned[0]["run_dir"])
    assert (run_dir / runs.CAPTURE).stat().st_mode & 0o077 == 0
    calls = next((run_dir / runs.CAPTURE).rglob("calls-*.pt")).relative_to(run_dir)
    assert report_store._inside(run_dir.parent, run_dir.name, str(calls)) is None
    outside = [path for path in run_dir.rglob("*.*") if runs.CAPTURE not in path.relative_to(run_dir).parts]
    assert not [path for path in outside if path.is_file() and b"0.76543" in path.read_bytes()]
    assert not [name for name in zipfile.ZipFile(run_dir / "recipe.zip").namelist() if name.endswith(".pt")]


@pytest.mark.long
def test_a_program_that_no_longer_calls_its_model_gets_no_gain(tuned, tmp_path):
    run_dir = Path(tuned[0]["run_dir"])
    watched = runs.load_result(run_dir, TuneResult).program.model_copy(update={"gain": None})
    compared = timing.compare(Program([sys.executable, "-c", "pass"], 60), watched, Measure(), run_dir)
    assert compared.gain is None and "No call of embedder was seen" in compared.fault


def test_init_keeps_a_config_whose_model_follows_the_code_and_whose_files_are_spared(cli, tmp_path):
    script = tmp_path / "infer.py"
    script.write_text(SCRIPT.read_text())
    done = cli("init", "mine", "--", sys.executable, "infer.py", "out.txt", cwd=tmp_path)
    assert "fusebench.yaml, fusebench-ranker.yaml, capture/" in done.stdout, done.stderr
    assert (tmp_path / "mine" / "capture" / ".gitignore").read_text() == "*\n"
    written = (tmp_path / "out.txt").read_text()
    script.write_text(SCRIPT.read_text().replace("Slow(0.01)", "Slow(0.003)"))
    build = f"""
from pathlib import Path
from fusebench.config.loading import load_config
from fusebench.worker.workloads import Request, build_workload
own = load_config("{tmp_path}/mine/fusebench-ranker.yaml").workload
request = Request("cpu", own.definition.complete(own.params), {{}}, None, Path("{tmp_path}"))
workload = build_workload(own.kind, request)
print(workload.module.wait_s, workload.probe().shape[1])
"""
    built = subprocess.run([sys.executable, "-c", build], capture_output=True, text=True, cwd="/")
    assert built.stdout.split() == ["0.003", "8"], built.stderr
    assert (tmp_path / "out.txt").read_text() == written
