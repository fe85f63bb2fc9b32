import json
from pathlib import Path

import pytest

from fusebench import jobs
from fusebench.config.loading import config_from_data, load_config
from fusebench.render.markdown import to_markdown
from fusebench.tune.progress import read_searched
from tests.tune.plain import tune_plain

MODEL = """
import os, time, torch
from torch import nn

class Norm(nn.BatchNorm2d):
    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x)

def build(device):
    with open(os.environ["LOADS"], "a") as loads:
        loads.write(".")
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), Norm(4), nn.ReLU()).eval(), torch.randn(1, 4, 8, 8)
    return torch.no_grad()(lambda: time.sleep(0.003) or model(x)), model
"""


@pytest.mark.slow
def test_candidates_share_one_loaded_model_and_an_unconfirmed_gain_is_called_so(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    only = ["folded_batch_norm", "conv1x1_as_matmul", "channels_last", "fused_rms_norm", "torch_compile"]
    workload = {
        "kind": "python",
        "factory": f"{tmp_path}/model.py:build",
        "env": {"LOADS": f"{tmp_path}/loads"},
    }
    tune = {"only": [*only, "static_cache"], "confirm": False, "budget_s": 15}
    config = config_from_data(
        {"flow": "tune", "name": "t", "device": "cpu", "workload": workload, "tune": tune}
    )
    run_dir, result = tune_plain(config, tmp_path)
    outcomes = {trial.name: trial.outcome for trial in result.trials}
    assert outcomes["folded_batch_norm"] == "faster"
    assert len(outcomes) >= 3
    # The second process only shows how well the baseline repeats itself.
    assert len((tmp_path / "loads").read_text()) <= 2
    reasons = {skipped.name: skipped.reason for skipped in result.skipped}
    assert "fused_rms_norm" in reasons.keys() - outcomes.keys()
    assert reasons["static_cache"] == "It is for text generation."
    assert "--resume --set tune.budget_s=" in reasons["torch_compile"]
    told = to_markdown(jobs.outcome_of(run_dir).brief)
    assert "Not confirmed" in told and "Nothing won" not in told
    assert "did not reach torch" in told


@pytest.mark.slow
def test_a_search_exports_nothing_that_is_wrong_on_a_long_input(cases, tmp_path):
    config = load_config(cases / "gate/long-positions-pass/fusebench.yaml", flow="tune")
    run_dir, result = tune_plain(config, tmp_path)
    assert (result.best, list(run_dir.glob("recipe*"))) == (None, [])
    # A processor that emulates bf16 never gets as far as the confirmation.
    if result.warnings:
        assert "further input 1" in result.warnings[0]


def test_the_search_that_release_0_2_0_stored_is_read_whole():
    (file,) = Path(__file__).parents[1].glob("release/stored/0.2.0/runs/*/search.json")
    stored = json.loads(file.read_text())["searched"]
    searched = read_searched(stored)
    assert [choice.label for choice in searched.survey.choices] == [
        move["label"] for move in stored["survey"]["moves"]
    ]
    assert [trial.log_ratio for trial in searched.trials] == [look["log_ratio"] for look in stored["looks"]]
    assert searched.trials
