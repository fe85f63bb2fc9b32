"""The explanation of real torch steps, through the library."""

import json

import pytest

from fusebench import jobs
from fusebench.config.loading import load_config
from fusebench.render.markdown import to_markdown
from tests.benchmark.plain import counted_rounds, run_plain

pytestmark = pytest.mark.slow

MODEL = """
import os, torch

class Gate(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x) * torch.sigmoid(x) + 1

def build(device, extra=0, rows=256):
    with open(__file__ + ".loads", "a") as file:
        file.write(f"{os.getpid()}\\n")
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), Gate(), torch.nn.Linear(512, 512))
    x, ballast = torch.randn(rows, 512), torch.randn(1_000_000)

    @torch.no_grad()
    def step():
        for _ in range(extra):
            torch.cumsum(ballast, 0)
        return model(x)

    return step, model
"""


def run(folder, variants, **measure):
    (folder / "model.py").write_text(MODEL)
    data = {
        "device": "cpu",
        "workload": {"kind": "python", "factory": "model.py:build"},
        "variants": variants,
    }
    (folder / "job.yaml").write_text(json.dumps(data | {"measure": measure}))
    return run_plain(load_config(folder / "job.yaml"), folder / "runs")


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    variants = [{"name": f"extra-{count}", "params": {"extra": count}} for count in (3, 4, 5)]
    with counted_rounds():
        return folder, *run(folder, variants, budget_s=600, max_processes=3, min_turns=6)


def test_the_planted_operator_comes_first_and_the_chart_adds_up_to_the_measured_gain(three):
    for one in three[2].values():
        first = one["operators"][0]
        assert first["op_type"] == "aten::cumsum"
        assert first["ci_low_us"] < first["saving_us"] < min(0, first["ci_high_us"])
        (_, before), *parts, (_, after) = one["explanation"]["waterfall"]
        assert (before, after) == pytest.approx(
            (1e6 * one["baseline_latency_s"], 1e6 * one["variant_latency_s"])
        )
        assert sum(us for _, us in parts) == pytest.approx(after - before)
        assert [name for name, _ in parts[:-1]] == [
            row["op_type"] for row in one["operators"] if row["resolved"]
        ]


def test_three_variants_that_settle_in_three_rounds_take_at_most_14_loads(three):
    folder, _, found = three
    assert [one["measurement"]["processes"] for one in found.values()] == [3, 3, 3]
    assert len((folder / "model.py.loads").read_text().split()) <= 14


def test_the_terminal_and_the_json_hold_the_operators_and_the_advice(three):
    _, run_dir, found = three
    outcome = jobs.outcome_of(run_dir)
    assert outcome.summary["comparisons"][0]["operators"] == found["extra-3"]["operators"]
    assert all(
        words in to_markdown(outcome.brief) for words in ("Everything else", "Measured", "All operators")
    )
    assert sorted(path.name for path in (run_dir / "profiles").iterdir()) == ["baseline", *found]


def test_the_operators_page_gives_the_verdict_and_splits_the_same_saving_by_shape(three):
    _, run_dir, found = three
    jobs.write_reports(run_dir)
    for name, comparison in found.items():
        shape, operator = comparison["explanation"]["shapes"][0], comparison["operators"][0]
        assert (shape["op_type"], "1000000" in shape["shapes"]) == ("aten::cumsum", True)
        assert shape["saving_us"] == pytest.approx(operator["saving_us"])
        page = (run_dir / comparison["explanation_report"]).read_text().partition("</main>")[0]
        assert f"{name}: {comparison['verdict']}" in page and f"{operator['saving_us']:+,.1f}" in page
        assert "wall clock" not in page


def test_a_compiled_kernel_is_named_by_the_operators_that_it_fuses(tmp_path):
    _, found = run(tmp_path, [{"name": "compiled", "optimizations": ["torch_compile"]}], budget_s=0.001)
    calls = {row["op_type"]: row["variant_count"] for row in found["compiled"]["explanation"]["ops"]}
    (fused,) = [name for name in calls if name.startswith("compiled::")]
    assert "sigmoid" in fused and "tanh" in fused
    assert (calls[fused], calls["aten::tanh"]) == (1, 0)
    assert not any("#" in name for name in calls)
