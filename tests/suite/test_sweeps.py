from dataclasses import replace

import pytest

import fusebench
from fusebench import jobs, runs
from fusebench.config.loading import load_config
from fusebench.config.stored import rerun_config
from fusebench.errors import InputError
from fusebench.reports import sweep
from fusebench.reports.index import index
from fusebench.service.deploying.catalog import read_deployment
from fusebench.suite.matrix import load_models, plan_cells, read_cells, start_matrix

FIGURES = ("improvement_pct", "ci_low_pct", "ci_high_pct")
CONFIG = """
workload: {kind: sana-video, params: {depth: 1}}
variants: [{name: fused, optimizations: [fused_rms_norm]}]
sweep:
  height: [4, 8, 16, 32]
  width: [6, 12, 24, 48]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "sizes.yaml").write_text(CONFIG)
    return tmp_path / "sizes.yaml"


def planned(config):
    return plan_cells(config, load_models(config))


def test_a_benchmark_with_a_sweep_is_a_suite_of_its_points(file):
    cells = planned(load_config(file, ["measure.budget_s=7", "workload.params.depth=3"]))
    assert cells[1][0].name == "sizes-height=8,width=12-fused"
    assert [data["workload"]["params"] for _, data in cells] == [
        {"depth": 3, "height": 2 * size, "width": 3 * size} for size in (2, 4, 8, 16)
    ]
    assert {data["measure"]["budget_s"] for _, data in cells} == {7}
    assert load_config(file, flow="tune").workload.params == {"depth": 1}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("sweep.height=4", "two or more values"),
        ("sweep.width=[2, 4]", "needs 4 values"),
        ("sweep={frames: [2, 2]}", "frames=2 is there twice"),
        ("sweep={frame: [2, 3]}", "Did you mean 'frames'"),
        ("variants.0.params.height=4", "sets height itself"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(file, change, cause):
    with pytest.raises(InputError, match=cause):
        planned(load_config(file, [change]))


def test_the_sign_changes_between_points_that_are_told_from_zero(file):
    config = load_config(file)
    run_dir = runs.start_run("suite", config.name, config, None)
    matrix = start_matrix(config, load_models(config), planned(config), run_dir)
    gains = [("faster", 20), ("inconclusive", -1), ("slower", -9), ("wrong", 50)]
    for name, (verdict, gain) in zip(list(matrix.cells), gains, strict=True):
        figures = {"improvement_pct": gain, "ci_low_pct": gain - 3, "ci_high_pct": gain + 3}
        matrix.update(name, status="finished", comparison={"verdict": verdict, "reason": "", **figures})
    runs.finish_run(run_dir)
    jobs.write_reports(run_dir)
    (change,) = jobs.outcome_of(run_dir).summary["sign_changes"]
    assert (change["after"]["height"], change["before"]["height"], change["to"]) == (4, 16, "loss")
    assert "changes sign between height=4,width=6 (+20.0%) and" in (run_dir / "report.html").read_text()
    table = fusebench.result_tables(run_dir)["comparisons"]
    assert list(table["sweep_height"]) == [4, 8, 16, 32]
    assert list(table["improvement_pct"]) == [20, -1, -9, 50]
    assert len(planned(rerun_config(run_dir, resume=True))) == 4


def test_a_point_that_crashed_or_was_wrong_is_counted_and_named_and_breaks_the_line(file, home):
    config = load_config(file)
    run_dir = runs.start_run("suite", config.name, config, None)
    matrix = start_matrix(config, load_models(config), planned(config), run_dir)
    for name, verdict in zip(list(matrix.cells), ["faster", None, "faster", "wrong"], strict=True):
        gain = 50 if verdict == "wrong" else 20
        found = {"verdict": verdict, "reason": "", "warnings": ["It was hot."], "improvement_pct": gain}
        found |= {"ci_low_pct": gain - 3, "ci_high_pct": gain + 3}
        matrix.update(name, status="finished" if verdict else "crashed", comparison=verdict and found)
    runs.finish_run(run_dir)
    cells = read_cells(run_dir)
    (finding,) = sweep.findings(cells)
    assert (finding.tone, finding.text) == (
        "bad",
        "It gains at 2 of 4 points, and most at height=4,width=6 (+20.0%). "
        "It failed at height=8,width=12. It is wrong at height=32,width=48.",
    )
    line, crosses = sweep.charts(cells, dict.fromkeys(matrix.cells, ""))[0].traces
    assert (line["y"], crosses["x"], crosses["text"]) == ([20, None, 20, None], [8, 32], ["failed", "wrong"])
    brief = jobs.outcome_of(run_dir).brief.sections[0].blocks
    assert sum("It was hot." in getattr(block, "text", "") for block in brief) == 1
    assert [row[-3:] for row in index([run_dir], home).tables[0].rows] == [
        ["2 of 4 cells", "faster", 20],
        ["1 of 4 cells", "failed", None],
        ["1 of 4 cells", "wrong", None],
    ]
    losing = [replace(cells[0], comparison=cells[0].comparison | dict.fromkeys(FIGURES, -629))]
    assert sweep.findings(losing)[0].tone == "bad"


def test_a_deployment_sets_the_benchmarks_own_keys_and_a_factory_may_need_the_swept_one(tmp_path):
    (tmp_path / "model.py").write_text("def build(device, batch): ...")
    config = "workload: {kind: python, factory: model.py:build}\nvariants: [{name: v}]\n"
    (tmp_path / "job.yaml").write_text(config + "sweep: {batch: [1, 2]}")
    (tmp_path / "nightly.yaml").write_text("{config: job.yaml, set: {measure.budget_s: 7}}")
    assert len(planned(load_config(tmp_path / "job.yaml"))) == 2
    assert read_deployment(tmp_path / "nightly.yaml").config["benchmark"]["measure"]["budget_s"] == 7
