"""Whole runs of torch models."""

import json
from pathlib import Path

import pytest

import fusebench
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request

pytestmark = pytest.mark.slow

MODEL = """
def build(device):
    import torch
    from layers import RMSNorm

    # Unseeded on purpose.
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), RMSNorm(64), torch.nn.Linear(64, 64))
    x = torch.randn(32, 64)
    return torch.no_grad()(lambda: model(x)), model
"""
LAYERS = """\
import torch


class RMSNorm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.randn(width)), 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight
"""
# One process a side: these tests are not about the interval.
ONCE = {"budget_s": 0.001}


def diff(path, old, new, line):
    return f"--- a/{path}\n+++ b/{path}\n@@ -{line},1 +{line},1 @@\n-{old}\n+{new}\n"


def result_of(summary):
    return json.loads((Path(summary["run_dir"]) / "result.json").read_text())


@pytest.fixture(scope="module")
def sana(prefect_server, tmp_path_factory):
    overrides = {"workload.params.steps": 3, "measure": ONCE}
    return fusebench.run("sana-video", overrides=overrides, out=tmp_path_factory.mktemp("sana"))


def test_the_main_job_proves_the_fusion_and_explains_it(sana):
    (found,) = result_of(sana)["comparisons"]
    assert found["accuracy"] == "passed"
    assert found["accuracy_detail"]["final"]["cosine"] > 0.9999
    assert [(one["modules_matched"], one["calls_per_step"]) for one in found["proofs"]] == [(9, 9)]
    ops = {
        one["op_type"]: (one["baseline_count"], one["variant_count"]) for one in found["explanation"]["ops"]
    }
    assert ops["fused::rms_norm"] == (0, 9)
    assert ops["aten::rsqrt"] == (9, 0)
    assert 0 < found["ceiling"]["most_gain_pct"] < 100
    assert found["baseline_peak_memory_bytes"] > 50 << 20


def test_the_main_job_leaves_its_reports_and_says_that_the_weights_are_random(sana):
    run_dir = Path(sana["run_dir"])
    page = (run_dir / "report.html").read_text()
    assert all(
        text in page for text in ("weights are random", "Samples over time", "the most that this could gain")
    )
    assert (run_dir / "metrics" / "optimized_benchmark_summary.json").is_file()
    assert (run_dir / result_of(sana)["comparisons"][0]["explanation_report"]).is_file()
    assert {"torch", "diffusers", "device_name", "threads"} <= result_of(sana)["fingerprint"].keys()


def test_the_flow_has_an_artifact(sana):
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    ours = FlowRunFilter(id={"any_": [result_of(sana)["flow_run_id"]]})
    with get_client(sync_client=True) as client:
        artifacts = client.read_artifacts(flow_run_filter=ours)
    assert any("fused-rms-norm" in str(artifact.data) for artifact in artifacts)


@pytest.mark.long
def test_a_dropped_weight_is_wrong_and_a_patch_without_effect_is_not_applied(tmp_path, cli, prefect_server):
    source = tmp_path / "source"
    source.mkdir()
    for name, text in (("model.py", MODEL), ("layers.py", LAYERS), ("unused.py", "A = 1\n")):
        (source / name).write_text(text)
    last = LAYERS.splitlines()[-1]
    patches = {
        "dropped": diff("layers.py", last, last.removesuffix(" * self.weight"), 10),
        "no-match": diff("layers.py", "class LayerNorm:", "class Other:", 4),
        "unused": diff("unused.py", "A = 1", "A = 2", 1),
    }
    for name, text in patches.items():
        (tmp_path / f"{name}.diff").write_text(text)
    config = {
        "source": {"url": str(source)},
        "workload": {"kind": "python", "factory": "source/model.py:build"},
        "variants": [{"name": name, "patches": [f"{name}.diff"]} for name in patches],
        "measure": ONCE,
        "profile": {"enabled": False},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    done = cli("run", tmp_path / "job.yaml", "--json", server=prefect_server)
    assert done.returncode == 3, done.stderr
    dropped, no_match, unused = result_of(json.loads(done.stdout))["comparisons"]
    assert [one["verdict"] for one in (dropped, no_match, unused)] == ["wrong", "not_applied", "not_applied"]
    assert dropped["accuracy_detail"]["repeatability"] == 0
    assert dropped["accuracy_detail"]["first_wrong_module"]["module"] == "1"
    assert "layers.py" in no_match["reason"]
    assert "imports none" in unused["reason"]
    assert unused["improvement_pct"] is None


def test_a_hub_model_is_loaded_with_its_head(tmp_path):
    import tokenizers
    import transformers

    from fusebench.config.kind import kind_of

    config = transformers.T5Config(vocab_size=8, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    params = kind_of("hub").complete({"batch": 2, "tokens": 5})
    workload = build_workload("hub", Request("cpu", params, {"model": str(tmp_path)}, None, tmp_path))
    assert workload.probe().shape == (2, 5, 8)
