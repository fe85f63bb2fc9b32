import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import openpyxl
import pytest
from prefect.client.orchestration import get_client

from fusebench import runs
from fusebench.result import TuneResult
from tests.tune.alone import run_without_fusebench

pytestmark = pytest.mark.slow

FILE = Path(__file__).with_name("waiting.py")
QUOTED = """it's "quoted"\n"""


def own(name, function=None, **params):
    return {"name": name, "optimizations": [{"function": f"{FILE}:{function or name}", "params": params}]}


def write_config(folder, variants, **more):
    config = {
        "device": "cpu",
        "workload": {"kind": "python", "factory": f"{FILE}:build"},
        "variants": variants,
        "measure": {"budget_s": 6, "max_processes": 12, "min_effect_pct": 10},
        "tune": {"budget_s": 300, "only": []},
    }
    (folder / "waiting.yaml").write_text(json.dumps(config | more))
    return folder / "waiting.yaml"


@pytest.fixture(scope="module")
def tuned(cli, prefect_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    variants = [
        own("wrong"),
        own("crash"),
        own("=1+1 <b>", "save", what=QUOTED, seconds=0.005),
        {"name": "quick", "env": {"QUICK": "1"}},
        own("wrong_on_the_last_input"),
        {"name": "smaller", "params": {"step_s": 0.001}},
    ]
    config = write_config(folder, variants)
    done = cli("tune", config, "--json", "--out", folder, server=prefect_server)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_sound_changes_are_combined_and_confirmed(tuned):
    best = tuned["best"]
    assert (best["verdict"], best["accuracy"]) == ("faster", "passed")
    assert [one["function"] for one in best["optimizations"]] == [f"{FILE}:save"]
    assert best["env"] == {"QUICK": "1"}
    assert 25 < best["improvement_pct"] < 50
    assert {one["part"] for one in best["contributions"] if one["kept"]} == {
        "variant =1+1 <b>",
        "variant quick",
    }


def test_a_crash_or_a_wrong_output_is_one_trials_outcome(tuned):
    outcomes = {one["name"]: one["outcome"] for one in tuned["trials"]}
    assert (outcomes["variant wrong"], outcomes["variant crash"]) == ("wrong", "failed")
    assert tuned["skipped"] == [{"name": "variant smaller", "reason": "A recipe cannot hold its params."}]
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(runs.load_result(Path(tuned["run_dir"])).flow_run_id).state.is_completed()


def test_a_fault_that_only_the_unseen_inputs_show_is_caught_by_the_confirmation(tuned):
    leader = max(tuned["trials"], key=lambda one: one["improvement_pct"] or 0)
    assert "wrong_on_the_last_input" in leader["name"]
    assert "wrong_on_the_last_input" not in tuned["best"]["name"]
    assert "further input 2" in tuned["warnings"][0]


def test_the_recipe_works_without_fusebench_and_keeps_text_as_text(tuned):
    script = """
import fusebench_recipe, waiting
step = fusebench_recipe.apply(waiting.build("cpu"))
print(step().tolist(), waiting.SAVED_S, fusebench_recipe.CONFIRMED_ON["device"])
"""
    done = run_without_fusebench(script, tuned["recipe"], Path(FILE).parent)
    assert done.stdout.strip() == f"[1.0, 4.0, 9.0] { ({QUOTED: 0.005}) } cpu"
    assert "QUICK=1" in done.stderr


def test_the_recipe_is_confirmed_under_the_default_allocator_and_can_be_downloaded(tuned):
    run_dir = Path(tuned["run_dir"])
    assert runs.load_result(run_dir, TuneResult).fingerprint["allocator"] == "default"
    assert 'href="./recipe.zip"' in (run_dir / "report.html").read_text()
    files = {str(path.relative_to(run_dir)) for path in (run_dir / "recipe").rglob("*") if path.is_file()}
    with zipfile.ZipFile(run_dir / "recipe.zip") as archive:
        assert {name for name in archive.namelist() if name[-1] != "/"} == {
            name for name in files if "__pycache__" not in name
        }


def test_the_variant_can_be_pasted_into_a_config(tuned, tmp_path):
    from fusebench.config.loading import load_config

    pasted = (Path(tuned["recipe"]) / "variant.yaml").read_text()
    (tmp_path / "c.yaml").write_text(f"workload: {{kind: python, factory: '{FILE}:build'}}\n{pasted}")
    (variant,) = load_config(tmp_path / "c.yaml").variants
    assert (variant.env, variant.optimizations[0].params["seconds"]) == ({"QUICK": "1"}, 0.005)


def test_the_reports_and_the_history_hold_the_run(tuned):
    from fusebench.history.records import read_run

    run_dir = Path(tuned["run_dir"])
    page = (run_dir / "report.html").read_text()
    assert "variant =1+1 &lt;b&gt;" in page
    assert "Speed against error" in page
    assert openpyxl.load_workbook(run_dir / "report.xlsx")["Trials"].max_row > len(tuned["trials"])
    assert [one.improvement_pct for one in read_run(run_dir)[0].comparisons] == [
        tuned["best"]["improvement_pct"]
    ]


def test_a_hang_ends_with_the_budget_and_nothing_wins(cli, prefect_server, tmp_path):
    config = write_config(tmp_path, [own("hang")], tune={"budget_s": 6, "only": []})
    done = cli("tune", config, "--json", "--out", tmp_path, server=prefect_server)
    found = json.loads(done.stdout)
    assert (done.returncode, found["best"], found["recipe"]) == (0, None, None)
    assert {one["outcome"] for one in found["trials"]} <= {"unfinished", "timed_out"}
    assert found["conclusion"]


@pytest.mark.long
def test_a_killed_search_goes_on_without_repeating_its_trials(cli, prefect_server, tmp_path):
    marker = tmp_path / "reached"
    variants = [own("wrong"), own("late", "kill_the_run_once", marker=str(marker))]
    command = [sys.executable, "-m", "fusebench", "tune", write_config(tmp_path, variants)]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "out"], env=os.environ | {"PREFECT_API_URL": prefect_server}
    ) as run:
        while not marker.exists():
            assert run.poll() is None
            time.sleep(0.1)
        run.kill()
    (first,) = (tmp_path / "out").iterdir()
    (before,) = runs.load_result(first, TuneResult).trials
    done = cli("rerun", first, "--resume", "--json", server=prefect_server)
    trials = json.loads(done.stdout)["trials"]
    assert [one["name"] for one in trials] == ["variant wrong", "variant late"]
    assert trials[0]["cost_s"] == before.cost_s
    assert trials[1]["improvement_pct"] is not None
