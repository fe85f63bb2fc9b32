import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.kind import kind_of, kinds
from fusebench.result import Comparison

ROOT = Path(__file__).parents[2]

NEW_KIND = """
import pathlib, sys
import fusebench.kinds
fusebench.kinds.__path__.append(sys.argv[1])
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.measure.side import Side
from fusebench.sources.assets import fetch_assets

variant = {"name": "v", "optimizations": [{"autocast": "bf16"}]}
config = BenchmarkConfig(name="new", workload={"kind": "mlp", "params": {"width": "16"}}, variants=[variant])
params, _ = fetch_assets("mlp", config.workload.definition.complete(config.workload.params), None)
spec = Side("v", "mlp", pathlib.Path(sys.argv[1]), params=params).spec
assert spec["in_process"] and spec["params"] == {"width": 16} and "torch" not in sys.modules

from fusebench.worker.workloads import Request, build_workload
from tests.worker.optimizations.whole_model import arm_of, recipe_of, stepped
workload = build_workload("mlp", Request("cpu", params, {}, None, pathlib.Path(sys.argv[1])))
plain, arm = workload.probe(), arm_of(workload, {"autocast": "bf16"})
expected, recipe = stepped(arm), recipe_of(arm, pathlib.Path(sys.argv[2]))
recipe.apply(workload.module)
assert plain.shape == (8, 16) and workload.probe().equal(expected) and not expected.float().equal(plain)
recipe.remove(workload.module)
assert workload.probe().equal(plain)
"""


def test_the_manuals_new_kind_is_one_folder_and_goes_through_to_a_recipe(tmp_path):
    manual = (ROOT / "docs/architecture.md").read_text()
    files = re.findall(r"```python\n# (mlp/\w+\.py)\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "new/mlp").mkdir(parents=True)
    for name, text in files:
        (tmp_path / "new" / name).write_text(text)
    command = [sys.executable, "-c", NEW_KIND, tmp_path / "new", tmp_path / "recipe"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert len(files) == 3 and done.returncode == 0, done.stderr


def test_no_module_tests_for_a_kind_by_name():
    names = "|".join(map(re.escape, kinds()))
    test = re.compile(rf"""kind (==|!=|in|not in) \(?"({names})\"""")
    sources = [path for folder in ("src", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in sources if test.search(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("kind", ["sana-video", "sana-video-upstream"])
def test_the_tutorials_metrics_agree_with_the_comparison(kind, tmp_path):
    config = BenchmarkConfig(name="demo", workload={"kind": kind}, variants=[{"name": "quick"}])
    times = {"baseline_latency_s": 2.0, "variant_latency_s": 1.5, "improvement_pct": 25.0}
    comparison = Comparison(variant="quick", verdict="faster", reason="", **times)
    kind_of(kind).part("export").write(config, comparison, [(2.0, 1.5)] * 3, 20, tmp_path)
    baseline, optimized = (
        json.loads((tmp_path / "metrics" / f"{side}_benchmark_summary.json").read_text())
        for side in ("baseline", "optimized")
    )
    assert (baseline["mean_sampling_time_s"], baseline["num_batches"]) == (40, 3)
    assert (optimized["mean_single_step_latency_s"], optimized["performance_improvement_pct"]) == (1.5, 25)
