import json
import math
from importlib.util import find_spec

import pytest

from fusebench import api
from fusebench.config.loading import load_config
from tests.autofuse.ge_runs import Run
from tests.conftest import require

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory, prefect_server):
    require(find_spec("tensorflow"), "TensorFlow is not installed")
    small = [
        "device=cpu",
        "model.params={tokens: 64, width: 32}",
        "measure.max_processes=3",
        "measure.budget_s=1.2",
    ]
    return Run(api.run_flow(load_config("tf-autofuse", small), tmp_path_factory.mktemp("runs")))


@pytest.fixture
def all_fused(run):
    if run.result["fingerprint"]["tensorflow"].startswith("2.17."):
        pytest.skip("this XLA does not fuse the softmax group")


def test_the_bundled_model_has_pointwise_reduction_and_normalisation_groups(run):
    fused = {name.split("_")[2]: row[0] for name, row in run.sheet("Fused").items()}
    assert len(fused) == 5
    assert fused["0"].startswith("Mean, Sub, Square, Mean")
    assert "Tanh" in fused["3"]
    assert fused["4"] == "Sub, Abs, Sum"


def test_each_group_and_the_whole_model_is_fused_checked_and_timed(run, all_fused):
    comparisons = run.result["comparisons"]
    assert comparisons[-1]["variant"] == "whole model"
    assert len(comparisons) == 6
    for one in comparisons:
        assert one["verdict"] in ("faster", "slower", "equivalent", "inconclusive"), one["reason"]
        assert one["accuracy"] == "passed"
    assert any(one["ci_low_pct"] is not None for one in comparisons)
    programs = list(run.folder.glob("autofuse_enabled/*/optimized.hlo.txt"))
    assert [" fusion(" in path.read_text() for path in programs] == [True] * 6
    assert run.result["fingerprint"]["tensorflow"]


def test_the_workbook_shows_the_measured_times_and_leaves_ascends_columns_empty(run, all_fused):
    samples = json.loads((run.folder / "samples.json").read_text())["durations_us"]
    assert len(run.sheet()) == 5
    for name, row in run.sheet().items():
        measured = [us for process in samples[name]["autofuse_disabled"] for us in process]
        assert math.floor(min(measured)) <= row[0] <= math.ceil(max(measured))
        assert row[1:7] == row[8:14] == [None] * 6
        assert row[14] == pytest.approx(row[7] / row[0], rel=1e-3)
        assert row[14] == pytest.approx(1 - run.row(name)["improvement_pct"] / 100)
