"""Whole runs on the real torch_npu, through the command line."""

import csv
import json
import os
import runpy
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from fusebench.benchmark.bench import open_bench
from fusebench.config.loading import load_config
from fusebench.config.measure import Limits
from fusebench.errors import InputError
from fusebench.history.records import read_run
from fusebench.measure.side import Side
from fusebench.measure.worker import start_worker
from fusebench.runs import start_run
from tests import hollow

pytestmark = pytest.mark.slow

TINY = ["depth=1", "head_dim=16", "frames=2", "height=4", "width=4", "steps=3"]
SETTINGS = ["device=npu:1", *(f"workload.params.{setting}" for setting in TINY)]
# The norms of one block, and the caption's.
NORMS = 4 + 1
MODEL = hollow.ROOT / "src/fusebench/worker/self_test_model.py"


def fusebench(folder, server, *arguments, settings=(), **env):
    env |= {"FUSEBENCH_HOME": folder / "home", "FUSEBENCH_LOCK_DIR": folder / "locks"}
    env |= {"PREFECT_API_URL": server, "HOLLOW_LOG": folder / "kernels.log"}
    options = (word for setting in settings for word in ("--set", setting))
    printed = hollow.run(sys.executable, "-m", "fusebench", *arguments, *options, "--json", env=env)
    run_dir = Path(json.loads(printed)["run_dir"])
    return run_dir, json.loads((run_dir / "result.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory, prefect_server):
    """The demo, on a hot A3 at the second level of the task queue."""
    folder = tmp_path_factory.mktemp("ascend")
    settings = [*SETTINGS, "measure.budget_s=1", "measure.max_processes=3", "profile.steps=1"]
    env = {"HOLLOW_SOC": "Ascend910_9382", "HOLLOW_TEMPERATURE_C": 92, "TASK_QUEUE_ENABLE": 2}
    return folder, *fusebench(folder, prefect_server, "run", "sana-video", settings=settings, **env)


def test_the_demo_passes_and_only_the_variant_launches_the_fused_norm(run):
    folder, run_dir, result = run
    (comparison,) = result["comparisons"]
    assert (comparison["accuracy"], comparison["proofs"][0]["calls_per_step"]) == ("passed", NORMS)
    assert comparison["variant_peak_memory_bytes"] > 0
    launched = {}
    for side in ("baseline", "fused-rms-norm"):
        (table,) = run_dir.glob(f"profiles/**/{side}/**/kernel_details.csv")
        launched[side] = Counter(row["Name"] for row in csv.DictReader(table.read_text().splitlines()))
    assert (launched["baseline"]["aclnnRmsNorm"], launched["baseline"]["aclnnRsqrt"]) == (0, NORMS)
    assert (launched["fused-rms-norm"]["aclnnRmsNorm"], launched["fused-rms-norm"]["aclnnRsqrt"]) == (
        NORMS,
        0,
    )
    events = hollow.read_log(folder / "kernels.log")
    assert {event.device for event in events} == {"npu:1"}
    assert not [event for event in events if event.name.startswith("aclop:")]


def test_the_explanation_counts_the_kernels_that_came_and_went(run):
    ops = run[2]["comparisons"][0]["explanation"]["ops"]
    counts = {op["op_type"]: (op["baseline_count"], op["variant_count"]) for op in ops}
    assert (counts["RmsNorm"], counts["Rsqrt"]) == ((0, NORMS), (NORMS, 0))


def test_the_card_is_locked_fingerprinted_and_watched(run):
    folder, run_dir, result = run
    assert [path.name for path in (folder / "locks").iterdir()] == ["npu-1.lock"]
    expected = {
        "device_name": "Ascend910_9382",
        "driver": "25.2.1",
        "cann": "9.1.0",
        "TASK_QUEUE_ENABLE": "2",
    }
    assert expected.items() <= result["fingerprint"].items()
    assert "npu:1 reached 92" in (run_dir / "report.html").read_text()


def test_history_keys_the_series_by_the_part_and_keeps_the_launch_settings(run):
    recorded, _ = read_run(run[1])
    assert (recorded.device, recorded.facts["TASK_QUEUE_ENABLE"]) == ("Ascend910_9382", "2")


def apply_the_recipe():
    import torch

    sys.modules["fusebench"] = None
    import fusebench_recipe

    torch.npu.set_device("npu:1")
    step, model = runpy.run_path(MODEL)["build"]("npu:1")
    expected = step().cpu()
    fusebench_recipe.apply(model)
    step()
    with hollow.launched() as names:
        output = step()
    assert "aclnnRmsNorm" in names and "aclnnRsqrt" not in names and not hollow.off_the_fast_path(names)
    torch.testing.assert_close(output.cpu(), expected)


def test_tuning_ends_in_a_recipe_that_launches_the_fused_kernel_by_itself(tmp_path, prefect_server):
    config = {
        "device": "npu:1",
        "workload": {"kind": "python", "factory": f"{MODEL}:build"},
        "measure": {"budget_s": 120, "max_processes": 8, "min_turns": 2, "warmup_steps": 1},
        "profile": {"enabled": False},
        "tune": {"budget_s": 300, "only": ["fused_rms_norm"]},
    }
    (tmp_path / "norm.yaml").write_text(json.dumps(config))
    # Kernels are so slow that the host's load cannot hide the five that go.
    run_dir, _ = fusebench(tmp_path, prefect_server, "tune", tmp_path / "norm.yaml", HOLLOW_KERNEL_US=15_000)
    hollow.call(
        apply_the_recipe,
        env={"PYTHONPATH": f"{run_dir / 'recipe'}:{hollow.ROOT}", "HOLLOW_LOG": tmp_path / "recipe.log"},
    )


def train_two_live_sides():
    folder = Path(os.environ["HOLLOW_LOG"]).parent
    settings = {"factory": f"{hollow.ROOT}/configs/small_training.py:build"}
    side = Side("side", "train", folder, "npu:0", {"width": 16, "batch": 4}, settings, ranks=2)
    with ExitStack() as stack:
        for name in ("first", "second"):
            worker = stack.enter_context(start_worker(side, folder / f"{name}.log", Limits()))
            worker.load(side)
            worker.step("side")


def test_two_sides_each_hold_an_hccl_group_on_the_same_cards(tmp_path):
    hollow.call(train_two_live_sides, env={"HOLLOW_LOG": tmp_path / "kernels.log"})
    events = hollow.read_log(tmp_path / "kernels.log")
    reducing = {(event.pid, event.device) for event in events if event.name == "HcclAllReduce"}
    assert sorted(device for _, device in reducing) == ["npu:0", "npu:0", "npu:1", "npu:1"]
    assert {(event.pid, event.device) for event in events} == reducing


def test_before_the_a2_only_one_side_is_alive_at_a_time(ascend_host, monkeypatch):
    monkeypatch.setattr("fusebench.devices.discovery.why_unusable", lambda *_: None)

    def opened(*settings):
        config = load_config("two-ranks", ["device=npu:0", *settings])
        return open_bench(config, start_run("benchmark", config.name, config)).config.measure

    assert (opened().layout, opened().reuse_processes) == ("in_turn", False)
    with pytest.raises(InputError, match="only one HCCL group"):
        opened("measure.layout=separate")
