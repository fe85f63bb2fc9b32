"""One page that lists the stored runs, each with its answer and a link to its report."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from fusebench import runs
from fusebench.errors import InputError
from fusebench.render.document import Cell, Column, Document, Linked, Section, Table, cut_note, href
from fusebench.result import AccuracyResult, BisectResult, Result, SuiteResult, TuneResult

_MOST_RUNS = 5000
_COLUMNS = (
    Column("Run"),
    Column("Started (UTC)"),
    Column("Name"),
    Column("Job"),
    Column("Device"),
    Column("Variant"),
    Column("Answer", toned=True),
    Column("Gain %", "+.1f"),
)


def index(run_dirs: Sequence[Path], folder: Path) -> Document:
    """Make a page for `folder`. `run_dirs` are newest first."""
    rows: list[list[Cell]] = []
    for run_dir in run_dirs[:_MOST_RUNS]:
        answers: list[list[Cell]] = [["", "", "", "", "", "unreadable", None]]
        with suppress(InputError):
            result = runs.load_result(run_dir)
            head = [result.started_at[:16].replace("T", " "), result.name, result.flow, result.device or ""]
            answers = [[*head, *answer] for answer in _answers(result, run_dir)]
        rows += [[Linked(run_dir.name, report_address(run_dir, folder)), *answer] for answer in answers]
    note = f"A row of several parts gives their largest change. {cut_note(run_dirs, _MOST_RUNS)}"
    table = Table("", _COLUMNS, rows, note.strip())
    return Document("Runs", [Section("", [table])], f"{len(run_dirs):,} runs, newest first.")


def _answers(result: Result, run_dir: Path) -> list[list[Cell]]:
    if result.status != "finished":
        return [["", result.status, ""]]
    if result.flow == "tune":
        return [_tuning(runs.load_result(run_dir, TuneResult))]
    if result.flow == "suite":
        found = [
            cell.get("comparison") or {"verdict": "failed"}
            for cell in runs.load_result(run_dir, SuiteResult).cells
        ]
        return _tally("cells", [(cell["verdict"], cell.get("improvement_pct")) for cell in found])
    if result.flow == "autofuse" and result.comparisons:
        return _tally("comparisons", [(each.verdict, each.improvement_pct) for each in result.comparisons])
    if result.comparisons:
        return [
            [each.variant, each.verdict, earned_gain(each.verdict, each.improvement_pct)]
            for each in result.comparisons
        ]
    answer = (
        runs.load_result(run_dir, BisectResult).bisect or runs.load_result(run_dir, AccuracyResult).layers
    )
    return [["", (answer or {}).get("status") or result.status, ""]]


def earned_gain(verdict: str | None, gain_pct: float | None) -> float | None:
    """Leave out the gain of a wrong variant, which would sort among the winners."""
    return None if verdict == "wrong" else gain_pct


def _tuning(result: TuneResult) -> list[Cell]:
    if best := result.best:
        return [best.name, best.verdict, best.improvement_pct]
    return [
        "",
        "not confirmed" if any(trial.outcome == "faster" for trial in result.trials) else "nothing won",
        "",
    ]


def _tally(parts: str, answers: Iterable[tuple[str, float | None]]) -> list[list[Cell]]:
    """Give a row to each verdict among a run's parts, with the largest change that has it."""
    gains = defaultdict(list)
    for verdict, gain_pct in answers:
        gains[verdict].append(earned_gain(verdict, gain_pct))
    count = sum(map(len, gains.values()))
    return [
        [f"{len(own):,} of {count:,} {parts}", verdict, max(filter(None, own), key=abs, default=None)]
        for verdict, own in gains.items()
    ] or [["", "finished", ""]]


def report_address(run_dir: Path, folder: Path, served_at: str | None = None) -> str:
    """Link from `folder` to a run's report, its uploaded copy, or the server's. It is empty for none."""
    for place in (run_dir, runs.home() / "reports" / run_dir.name):
        if os.path.isfile(place / runs.HTML):  # noqa: PTH113 (false, not an error, without permission)
            return href(os.path.relpath(place / runs.HTML, folder))
    return served_at if served_at and served_at.startswith(("http://", "https://")) else ""
