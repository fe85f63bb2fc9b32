"""The gate for pull requests."""

import json
import re
from pathlib import Path

import pytest
from junitparser import Error, Failure, JUnitXml
from markdown_it import MarkdownIt
from ruamel.yaml import YAML
from typer.testing import CliRunner

from fusebench import jobs, runs
from fusebench.cli import run as run_command
from fusebench.cli.app import build_app
from fusebench.cli.pull_request import gated_config
from fusebench.config.measure import Measure
from fusebench.config.stored import rerun_config
from fusebench.errors import InputError
from fusebench.files import write_json
from fusebench.measure.verdict import slowdown_answer, speed_reason
from fusebench.render.document import Document
from fusebench.reports.outcome import Outcome
from fusebench.reports.pull_request import with_slowdown_limit
from fusebench.result import ACCURACY_SKIPPED
from fusebench.sources.workspace import prepare_workspace
from tests.benchmark.plain import run_plain
from tests.bisect.repositories import kernel, start, state_of
from tests.measure.simulation import Machine
from tests.sources.repositories import commit, git

HOSTILE = "a|b <img src=x> ]]> *c* `d` [e](f) $g$ &amp; \\| 模型"


def passes(machine, gain_pct, **settings):
    gain = machine.measure(Measure(max_slowdown_pct=3, **settings), gain_pct).gain
    return slowdown_answer(gain.ci_low_pct, gain.ci_high_pct, 3) == "within"


@pytest.mark.parametrize("process_sd", [0.003, 0.008, 0.02])
def test_a_control_passes_and_a_6_percent_loss_does_not(process_sd):
    def rate(gain_pct):
        noise = {"step_s": 0.06, "process_sd": process_sd, "drift": 0.1, "outliers": 0.03}
        return sum(passes(Machine(f"{gain_pct} {seed}", **noise), gain_pct) for seed in range(100)) / 100

    assert rate(0) >= 0.95 and rate(-6) == 0


def test_looking_again_and_again_lets_a_loss_just_over_the_limit_pass_no_more_often():
    assert sum(passes(Machine(seed, process_sd=0.02), -3.01) for seed in range(600)) <= 20


def test_measuring_goes_on_past_a_verdict_and_ends_without_one():
    quiet = {"process_sd": 0.005, "noise": 0.005}
    plain, gated = (Machine(0, **quiet).measure(Measure(max_slowdown_pct=p), -9) for p in (None, 10))
    assert plain.verdict == "slower" and len(gated.rounds) > len(plain.rounds) and gated.settled
    wide = Machine(0, process_sd=0.01).measure(Measure(max_slowdown_pct=50), 0)
    assert (wide.verdict, len(wide.rounds)) == ("inconclusive", 3)
    assert speed_reason(wide.gain, 2, wide.what_would_settle()).startswith("Measuring ended once the limit")


def test_a_budget_too_short_to_tell_never_passes():
    assert not any(passes(Machine(seed), 0, budget_s=1.5) for seed in range(50))


def row(name, verdict, low=None, high=None, **more):
    gain = {"improvement_pct": low and (low + high) / 2, "ci_low_pct": low, "ci_high_pct": high}
    return (
        {"variant": name, "verdict": verdict, "reason": f"It is {verdict}.", "accuracy": "passed"}
        | gain
        | more
    )


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The command, with a flow that stores the given comparisons."""
    start(tmp_path, variants=[{"name": "any"}])

    def invoke(rows, *options):
        def flow(config, out):
            run_dir = runs.start_run("benchmark", config.name, config)
            runs.update_result(run_dir, comparisons=rows)
            runs.finish_run(run_dir)
            return run_dir

        monkeypatch.setattr(run_command, "run_flow", flow)
        files = ["--summary", tmp_path / "ci" / "s.md", "--junit", tmp_path / "ci" / "j.xml"]
        done = CliRunner().invoke(
            build_app(), list(map(str, ["run", tmp_path / "job.yaml", *files, *options]))
        )
        (suite,) = JUnitXml.fromfile(str(files[3]))
        return done, suite, files[1].read_text(encoding="utf-8")

    return invoke


@pytest.mark.parametrize(
    ("found", "status", "mark"),
    [
        (row("v", "equivalent", -1, 1), 0, None),
        (row("v", "slower", -2.9, -2.1), 0, None),
        (row("v", "inconclusive", -2.9, 9), 0, None),
        (row("v", "inconclusive", -3.1, 9), 3, Failure),
        (row("v", "inconclusive"), 3, Failure),
        (row("v", "slower", -7, -5), 3, Failure),
        (row("v", "wrong", 5, 7, accuracy="failed"), 3, Failure),
        (row("v", "not_applied"), 3, Failure),
        (row("v", "failed"), 1, Error),
        (row("v", "faster", 4, 5, accuracy="not_checked"), 3, Failure),
        (
            row("v", "faster", 4, 5, accuracy="not_checked", accuracy_detail={"reason": ACCURACY_SKIPPED}),
            0,
            None,
        ),
    ],
)
def test_only_what_the_interval_clears_passes(gate, found, status, mark):
    done, suite, comment = gate([row("fine", "faster", 4, 5), found], "--max-slowdown", 3, "--json")
    assert done.exit_code == status
    assert json.loads(done.stdout)["max_slowdown"]["passed"] == (not status)
    assert [[type(one) for one in case.result] for case in suite] == [[], [mark] if mark else []]
    assert suite.failures + suite.errors == bool(status)
    assert ("does not pass" in comment.partition("\n")[0]) == bool(status)


def test_without_a_limit_the_files_follow_the_exit_status(gate):
    rows = [row("v", "slower", -7, -5)]
    for options, status in (((), 0), (("--fail-on", "slower"), 3)):
        done, suite, _ = gate(rows, *options)
        assert (done.exit_code, suite.failures) == (status, bool(status))
    assert gate([], "--max-slowdown", 3)[0].exit_code == 3


def test_an_unchecked_variant_is_never_shown_as_a_pass(gate):
    rows = [row("v", "faster", 4, 5, accuracy="not_checked")]
    done, suite, comment = gate(rows)
    assert (done.exit_code, suite.skipped, "is not checked" in comment.partition("\n")[0]) == (0, 1, True)
    assert gate(rows, "--fail-on", "not_checked")[0].exit_code == 3


@pytest.mark.parametrize(("accuracy", "status"), [("passed", 0), ("not_checked", 3)])
def test_a_check_of_accuracy_alone_passes_only_what_it_has_checked(gate, accuracy, status):
    done, suite, _ = gate([row("v", "not_timed", accuracy=accuracy)], "--accuracy-only")
    assert (done.exit_code, suite.failures) == (status, bool(status))
    assert "times nothing" in str(gate([], "--accuracy-only", "--max-slowdown", 3)[0].exception)


def test_a_job_without_variants_fails_in_the_files_as_in_its_exit_status(gate, monkeypatch):
    monkeypatch.setattr(run_command, "outcome_of", lambda _: Outcome({}, Document("", []), ["wrong"]))
    done, suite, comment = gate([])
    assert (done.exit_code, suite.failures, "does not pass" in comment) == (3, 1, True)


LIMIT = {"measure": {"max_slowdown_pct": 3}}


@pytest.mark.parametrize(
    ("config", "accuracies", "passed"),
    [
        ({"flow": "suite", "changes": {"measure.max_slowdown_pct": 3}}, ["passed", "not_checked"], False),
        (
            {"flow": "suite", "changes": {"measure.budget_s": 1}, "benchmark": LIMIT},
            ["not_checked"] * 2,
            False,
        ),
        ({"flow": "autofuse", **LIMIT}, ["not_checked"] * 2, False),
        ({"flow": "autofuse", **LIMIT}, ["passed", "not_checked"], True),
        ({"flow": "autofuse", "skip_accuracy": True, **LIMIT}, ["not_checked"] * 2, True),
    ],
)
def test_suites_sweeps_and_autofuse_fail_closed_too(gate, tmp_path, config, accuracies, passed):
    run_dir = Path(json.loads(gate([], "--json")[0].stdout)["run_dir"])
    write_json(run_dir / runs.CONFIG, config)
    names = zip(("add_mul", "whole model"), accuracies, strict=True)
    rows = [row(name, "faster", 4, 5, accuracy=accuracy) for name, accuracy in names]
    outcome = with_slowdown_limit(Outcome({"comparisons": rows}, Document("", [])), run_dir)
    assert outcome.summary["max_slowdown"]["passed"] is passed


def test_names_full_of_markdown_or_xml_stay_text(gate):
    rows = [row(HOSTILE, "wrong", warnings=["ask @someone\n/merge"]), row("\x1b\0", "failed")]
    _, suite, comment = gate(rows, "--set", f"name={json.dumps(HOSTILE)}")
    assert [suite.name, *(case.name for case in suite)] == [HOSTILE, HOSTILE, "\\x1b\\x00"]
    inline = [one for one in MarkdownIt().enable("table").parse(comment) if one.type == "inline"]
    assert {part.type for one in inline for part in one.children} == {"text", "strong_open", "strong_close"}
    assert HOSTILE in ["".join(part.content for part in one.children) for one in inline]
    assert "@someone" not in comment and "\n/" not in comment


def test_the_comment_on_a_large_run_is_short_and_starts_with_what_does_not_pass(gate):
    rows = [*(row(f"v{at}", "faster", 4, 5) for at in range(500)), row("last", "slower", -9, -8)]
    _, suite, comment = gate(rows, "--max-slowdown", 3)
    assert suite.tests == 501 and len(comment) < 4000 and comment.index("last") < comment.index("v0")


@pytest.mark.parametrize("limit", ["-1", "nan", "inf"])
def test_bad_input_replaces_an_earlier_pass(gate, limit):
    gate([row("v", "faster", 4, 5)])
    done, suite, comment = gate([], "--max-slowdown", limit)
    assert isinstance(done.exception, InputError) and suite.errors == 1 and "0 or more" in comment


def test_a_file_that_cannot_be_written_is_refused_before_the_run(gate, tmp_path, home):
    gate([])
    done, *_ = gate([], "--junit", tmp_path)
    assert "cannot be written" in str(done.exception) and len(list(home.glob("runs/*"))) == 1


def test_a_suite_hands_the_limit_to_its_cells_and_other_jobs_refuse_it():
    assert gated_config("sana-video-suite", [], 3, None).changes["measure.max_slowdown_pct"] == 3
    with pytest.raises(InputError, match="no variants to judge"):
        gated_config("profile", [], 3, None)


@pytest.fixture
def branch(tmp_path):
    """A branch, and the commit at which it left a main that has moved on."""
    folder = tmp_path / "repo"
    start(folder)
    base = commit(folder, {".gitignore": "*.bin\n", "old.txt": "old"})
    commit(folder, kernel(500))
    git(folder, "checkout", "--quiet", "-b", "mine", base)
    commit(folder, {"notes.txt": "committed"})
    return folder, base


def test_the_working_tree_is_compared_with_its_merge_base_and_left_alone(branch, tmp_path):
    folder, base = branch
    (folder / "staged.txt").write_text("staged")
    git(folder, "add", "staged.txt")
    for name, data in {
        "kernel.py": b"from new import *\r\n",
        "weights.bin": b"\0",
        "名 *.dat": b"\xff",
    }.items():
        (folder / name).write_bytes(data)
    (folder / "new.py").write_text(kernel(15)["kernel.py"])
    (folder / "old.txt").unlink()
    before = state_of(folder)
    config = gated_config(str(folder / "job.yaml"), [], 30, "main")
    assert (config.name, config.source.ref) == ("job-change", base)
    assert config == gated_config(str(folder / "job.yaml"), [], 30, "main")
    run_dir, found = run_plain(config)
    assert found["working-tree"]["improvement_pct"] < -50
    assert jobs.outcome_of(run_dir).summary["max_slowdown"]["passed"] is False
    assert state_of(folder) == before
    git(folder, "stash", "--quiet", "--include-untracked")
    again = rerun_config(run_dir)
    copy = prepare_workspace(again.source, tmp_path / "copy", ref=again.variants[0].ref).root
    wanted = {path.name: data for path, data in before.items() if path.parent == folder}
    del wanted["weights.bin"]
    assert {path.name: data for path, data in state_of(copy).items()} == wanted


def test_a_clean_tree_is_its_own_commit(branch):
    folder, _ = branch
    config = gated_config(str(folder / "job.yaml"), ["variants.0.accuracy=skip"], None, "main")
    assert (config.variants[0].ref, config.variants[0].accuracy) == (git(folder, "rev-parse", "HEAD"), "skip")


def test_a_merge_base_that_cannot_be_found_is_explained(branch, tmp_path):
    folder, _ = branch
    git(tmp_path, "clone", "--quiet", "--depth=1", "--no-single-branch", f"file://{folder}", "shallow")
    git(folder, "checkout", "--quiet", "--orphan", "apart")
    commit(folder, {})
    for place, target, words in (
        (folder, "mainn", "Did you mean 'main'"),
        (folder, "main", "no commit in common"),
        (tmp_path / "shallow", "origin/main", "git fetch --unshallow"),
    ):
        with pytest.raises(InputError, match=words):
            gated_config(str(place / "job.yaml"), [], 3, target)


def test_the_jobs_in_the_docs_use_options_that_exist():
    page = (Path(__file__).parents[2] / "docs" / "pull-requests.md").read_text()
    github, gitlab = (YAML(typ="safe").load(text) for text in re.findall(r"(?s)```yaml\n(.*?)```", page))
    steps = [step.get("run", "") for step in github["jobs"]["speed"]["steps"]]
    commands = [line for line in (*steps, *gitlab["speed"]["script"]) if line.startswith("fusebench run")]
    known = CliRunner().invoke(build_app(), ["run", "--help"]).stdout
    assert len(commands) == 2 and all(flag in known for flag in re.findall(r"--[a-z-]+", " ".join(commands)))
