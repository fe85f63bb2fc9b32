"""One page that lists the stored runs, each with its answer and a link to its report."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fusebench import runs
from fusebench.errors import InputError
from fusebench.render.document import Cell, Column, Document, Linked, Section, Table, cut_note, href
from fusebench.result import AccuracyResult, BisectResult, Result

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
    table = Table("", _COLUMNS, rows, cut_note(run_dirs, _MOST_RUNS))
    return Document("Runs", [Section("", [table])], f"{len(run_dirs):,} runs, newest first.")


def _answers(result: Result, run_dir: Path) -> list[list[Cell]]:
    if result.status != "finished":
        return [["", result.status, ""]]
    if result.comparisons and result.flow != "autofuse":
        return [
            [comparison.variant, comparison.verdict, comparison.improvement_pct]
            for comparison in result.comparisons
        ]
    answer = (
        runs.load_result(run_dir, BisectResult).bisect or runs.load_result(run_dir, AccuracyResult).layers
    )
    return [["", (answer or {}).get("status") or result.status, ""]]


def report_address(run_dir: Path, folder: Path, served_at: str | None = None) -> str:
    """Link from `folder` to a run's report, its uploaded copy, or the server's. It is empty for none."""
    for place in (run_dir, runs.home() / "reports" / run_dir.name):
        if os.path.isfile(place / runs.HTML):  # noqa: PTH113 (false, not an error, without permission)
            return href(os.path.relpath(place / runs.HTML, folder))
    return served_at if served_at and served_at.startswith(("http://", "https://")) else ""
