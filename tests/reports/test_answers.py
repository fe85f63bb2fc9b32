"""What the reports say, apart from how a page draws it."""

import json
import re
import shutil

import pytest

from fusebench import jobs, runs
from fusebench.cli.history import history
from fusebench.history.records import read_run
from fusebench.render.document import Chart, Document, Section, Table, Text, cell_text
from fusebench.render.markdown import to_markdown
from fusebench.reports import benchmark, benchmark_workloads, next_steps
from fusebench.reports.health import health_blocks
from fusebench.reports.history import trend
from fusebench.reports.index import index
from fusebench.reports.profile_explanation import all_operators
from fusebench.result import BenchmarkResult, Comparison, Proof
from tests.history.past_runs import comparison, write_regression, write_run
from tests.reports.pages import STORED


@pytest.fixture
def stored(home):
    def copy(pattern):
        (found,) = STORED.glob(pattern)
        return shutil.copytree(found, home / "runs" / found.name)

    return copy


@pytest.fixture
def demo(stored):
    run_dir = stored("0.1.0/runs/*-sana-video-*")
    return run_dir, runs.load_result(run_dir, BenchmarkResult)


def test_a_note_that_an_earlier_release_took_from_one_capture_a_side_is_not_shown(stored):
    run_dir = stored("0.2.0/runs/*-sana-video-*")
    result = runs.read_result(run_dir)
    result["best"]["explanation"]["notes"] = ["27,859 to 32,108 us before"]
    (run_dir / runs.RESULT).write_text(json.dumps(result))
    jobs.write_reports(run_dir)
    assert "27,859" not in (run_dir / runs.HTML).read_text()


@pytest.mark.parametrize(
    ("verdict", "accuracy", "advice"),
    [
        ("faster", "passed", "Use v."),
        ("faster", "not_checked", "Check the output of v"),
        ("wrong", "failed", "Do not use v"),
        ("slower", "passed", "Leave out v."),
        (
            "inconclusive",
            "passed",
            "Measure v for longer: `fusebench rerun 20261225-073955-sana-video-b8c4f4 ",
        ),
        ("failed", "not_checked", "Mend what stopped v"),
    ],
)
def test_the_next_step_follows_from_the_verdict(demo, verdict, accuracy, advice):
    result = demo[1]
    result.comparisons = [Comparison(variant="v", verdict=verdict, reason="", accuracy=accuracy)]
    assert next_steps.after_benchmark(result)[0].text.startswith(advice)


def test_counts_and_names_are_written_as_people_would(demo):
    run_dir, result = demo
    (found,) = result.comparisons
    found.explanation["ops"][0]["baseline_count"] = 9.04167
    table = all_operators(found)
    assert cell_text(table.rows[0][4], table.columns[4]) == "9.0"
    own = found.model_copy(update={"proofs": [Proof(name="python", modules_matched=1, calls_per_step=1)]})
    assert (
        benchmark.variant_blocks(own, None, result, run_dir)[1].text
        == "Your function ran in 1 module, 1 call a step."
    )


def test_a_brief_peak_of_other_work_is_told_from_sharing(demo):
    health = demo[1].health | {"others_pct": 4.0, "peaks": {"others_pct": 55.0}}
    table = health_blocks(health)[0]
    assert (table.columns[0].title, table.rows) == ("Used by other work (%), at most", [[55.0]])
    assert table.note.startswith("Over the whole run other work used 4%")


def test_an_interval_is_two_numbers_in_a_table(stored):
    brief = jobs.outcome_of(stored("0.1.0/runs/*-tf-autofuse-*")).brief
    assert not [cell for row in brief.tables[0].rows for cell in row if " to " in str(cell)]
    assert {"95% low", "95% high"} <= {column.title for column in brief.tables[0].columns if column.format}


def test_markdown_keeps_a_command_as_code_but_no_stray_backtick():
    texts = [Text("Run `a_b --c` now_"), Text("one ` and `two`"), Text("`<b>`")]
    lines = to_markdown(Document("", [Section("", texts)])).split("\n\n")[1:]
    assert lines == [r"Run `a_b --c` now\_", r"one \` and \`two\`", "\\`&lt;b>\\`\n"]


def test_generated_texts_are_called_equal_or_marked_where_they_part(tmp_path):
    for side, texts in {"a": ["yes", "the cat sat"], "b": ["yes", "the car sat"]}.items():
        (tmp_path / side).mkdir()
        (tmp_path / side / "texts.json").write_text(json.dumps({"prompts": ["p", "q"], "texts": texts}))
    found = Comparison(variant="b", verdict="faster", reason="", media=["b/texts.json"])
    equal, parted = benchmark_workloads.side_by_side(found, ["a/texts.json"], tmp_path)[0].rows
    assert (equal[1], parted[1]) == ("are equal", "part after 4 characters")
    assert [cell.tail for cell in parted[2:]] == ["cat sat", "car sat"]


def test_the_index_gives_a_tunings_answer_and_no_gain_to_a_wrong_variant(stored, home):
    tuning, wrong = stored("0.2.0/runs/*-sana-video-*"), stored("0.1.0/runs/*-sleep-wrong-*")
    empty = runs.read_result(tuning) | {"best": None, "recipe": None, "comparisons": [], "trials": []}
    (tuning / runs.RESULT).write_text(json.dumps(empty))
    rows = index([tuning, wrong], home).tables[0].rows
    assert [row[-2:] for row in rows] == [["nothing won", ""], ["wrong", None]]


def drawn(kind, *run_dirs):
    page = trend("sana", [read_run(run_dir)[0] for run_dir in reversed(run_dirs)], [])
    return [block for section in page.sections for block in section.blocks if isinstance(block, kind)]


def test_a_trend_marks_a_new_driver_but_not_a_new_commit():
    days = write_run(0), write_run(1, commit="b" * 40), write_run(2, commit="c" * 40, driver="25.0")
    assert drawn(Chart, *days)[0].traces[0]["marker"]["symbol"] == ["circle", "circle", "diamond"]
    assert [row[0].endswith("*") for row in drawn(Table, *days)[-1].rows] == [True, False, False]


def test_a_bisections_row_names_its_culprit_and_not_its_bad_end():
    found = {"status": "found", "culprits": ["c" * 40]}
    bisection = write_run(1, flow="bisect", comparisons=[], commit="b" * 40, bisect=found)
    assert drawn(Table, write_run(0), bisection)[-1].rows[0][-1] == "culprit " + "c" * 12


def test_a_sweeps_trend_draws_its_cells_and_a_shifts_box_leads_to_its_first_run(home):
    cells = ["sizes-small", "sizes-large"]
    write_run(0, comparison(), name=cells[0])
    (write_regression(name=cells[1])[6] / runs.HTML).touch()
    write_run(
        9,
        name="sizes",
        flow="suite",
        fusebench_version="0",
        comparisons=[],
        cells=[{"name": name} for name in cells],
    )
    history("sizes", trend=True)
    page = (home / "trends" / "sizes.html").read_text().partition("</main>")[0]
    titles = re.findall("<h2>(.*?)</h2>", page)
    assert titles == ["Shifts", "sizes-large, Ascend910B2", "sizes-small, Ascend910B2", "Runs"]
    assert 'run-sizes-large-0006/report.html">The first run with it' in page
