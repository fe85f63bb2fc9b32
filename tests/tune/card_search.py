from fusebench.config.loading import config_from_data
from tests.tune.plain import tune_plain

MODEL = """
import torch
from torch import nn

def build(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(device).eval()
    x = torch.randn(2, 8).to(device)
    return torch.no_grad()(lambda: model(x)), model
"""


def test_graph_back_ends_take_the_place_of_the_runtimes(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    tune = {
        "only": ["openvino", "onnxruntime", "graph_replay", "torch_compile"],
        "confirm": False,
        "budget_s": 600,
    }
    workload = {"kind": "python", "factory": f"{tmp_path}/model.py:build"}
    config = config_from_data(
        {"flow": "tune", "name": "t", "device": "npu:0", "workload": workload, "tune": tune}
    )
    _, result = tune_plain(config, tmp_path)
    timed = " ".join(trial.name for trial in result.trials if trial.improvement_pct is not None)
    assert "graph_replay" in timed and "npugraph_ex" in timed
    reasons = {skipped.name: skipped.reason for skipped in result.skipped}
    assert reasons["openvino (bf16)"] == reasons["onnxruntime"] == "It is for cpu."
    # The hollow card cannot compile with it, but it had its turn.
    assert not any("torchair" in name for name in result.search.not_reached)
