import sys
from pathlib import Path

import pytest

from fusebench import jobs, runs
from fusebench.capture import steps
from fusebench.config.loading import config_of_command
from fusebench.config.profile import ProfileConfig

SCRIPT = Path(__file__).with_name("programs") / "two_models.py"


@pytest.mark.slow
def test_a_profile_answers_by_part_and_by_module_before_its_operators(tmp_path):
    command = [sys.executable, str(SCRIPT), str(tmp_path / "out.txt")]
    config = config_of_command(ProfileConfig, {"command": command, "device": "cpu"})
    run_dir = runs.start_run("profile", "two", config, tmp_path)
    assert steps.capture_command(config, steps.find_device(config), run_dir) == "torch.profiler"
    steps.analyze_capture(run_dir)
    runs.finish_run(run_dir)
    jobs.write_reports(run_dir)
    outcome = jobs.outcome_of(run_dir)
    parts = outcome.brief.tables[0]
    names = ["Importing", "Loading models", "embedder (Slow)", "ranker (Slow)", "Your code, and all else"]
    assert sorted(row[0] for row in parts.rows) == sorted(names)
    assert sum(row[2] for row in parts.rows) == pytest.approx(1)
    layers = outcome.summary["program"]["models"][0]["layers"]
    assert [(layer["name"], layer["calls"]) for layer in layers] == [("linear", 6)]
    assert "Where the time goes" in (run_dir / runs.HTML).read_text()
