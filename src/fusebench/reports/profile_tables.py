"""The tables and remarks that the reports of one profile and of two have in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from fusebench import runs
from fusebench.profiles.names import shortened
from fusebench.profiles.results import LARGEST_CALLS, DeviceProfile
from fusebench.render.document import Block, Column, Document, Link, Section, Table, Text
from fusebench.render.units import plural

US = ",.1f"
OPERATOR = Column("Operator", operator=True)
BRIEF_ROWS = 10
_SEQUENCE_NAMES = 12
_NAMED_RANKS = 3


def count_format(counts: Iterable[float | None]) -> str:
    """Choose a format for counts, which have a fraction only where they are means over steps."""
    return ",.1f" if any(count and count % 1 for count in counts) else ",.0f"


def first_rows(table: Table, count: int | None) -> Table:
    """Cut a table for a terminal, with short names and one row for the rest. None keeps it whole."""
    if count is None:
        return table
    rows = [
        [shortened(cell) if isinstance(cell, str) else cell for cell in row] for row in table.rows[:count]
    ]
    if rest := table.rows[count:]:
        sums = (
            sum(cell for row in rest if isinstance(cell := row[at], int | float)) if column.bar else ""
            for at, column in enumerate(table.columns[1:], 1)
        )
        rows.append([plural(len(rest), "other"), *sums])
    return replace(table, rows=rows)


def remarks(gaps: Sequence[str], notes: Sequence[str]) -> list[Block]:
    incomplete: list[Block] = [Text("\n".join(gaps), "warn", "Incomplete")] if gaps else []
    return incomplete + [Text(note) for note in notes]


def remarks_sheet(gaps: Sequence[str], notes: Sequence[str]) -> list[Table]:
    rows = [("Incomplete", gap) for gap in gaps] + [("Note", note) for note in notes]
    return [Table("Notes", [Column("Kind"), Column("Text")], rows)] if rows else []


def sequence_text(names: Sequence[str]) -> str:
    runs_of = [(shortened(name, 50), len(list(same))) for name, same in groupby(names)]
    shown = [name if count == 1 else f"{name} x{count}" for name, count in runs_of[:_SEQUENCE_NAMES]]
    more = f", … ({len(names):,} calls)" if len(runs_of) > _SEQUENCE_NAMES else ""
    return ", ".join(shown) + more or "nothing"


def replacements_table(rows: Sequence[Mapping[str, Any]], unit: str) -> Table:
    columns = [
        Column("These"),
        Column("Became"),
        Column("Times", count_format(row["times"] for row in rows)),
        Column("Before", US),
        Column("After", US),
        Column("New casts within After", US),
        Column("Net saving", "+,.1f"),
    ]
    figures = ("times", "before_us", "after_us", "new_conversions_us", "saving_us")
    cells = [
        [sequence_text(row["before"]), sequence_text(row["after"]), *(row[name] for name in figures)]
        for row in rows
    ]
    if any(row.get("where") for row in rows):
        columns.append(Column("On"))
        cells = [[*own, _ranks_text(row["where"])] for own, row in zip(cells, rows, strict=True)]
    return Table("Replacements", columns, cells, f"In {unit}.")


def _ranks_text(labels: Sequence[str]) -> str:
    return "; ".join(labels) if len(labels) <= _NAMED_RANKS else f"{len(labels)} ranks"


def largest_calls(devices: Sequence[tuple[str, DeviceProfile]]) -> Table:
    calls = sorted(
        ((label, call) for label, device in devices for call in device.largest_calls),
        key=lambda entry: -entry[1].duration_us,
    )[:LARGEST_CALLS]
    count = sum(device.call_count for _, device in devices)
    columns = [
        Column("Where"),
        Column("Name", operator=True),
        Column("Type", operator=True),
        Column("Input shapes"),
        Column("Step", "d"),
        Column("Start (us)", US),
        Column("Duration (us)", ",.3f", bar=True),
        Column("Launched by", operator=True),
        Column("Module"),
    ]
    rows = [(label, *astuple(call)) for label, call in calls]
    if count > len(rows):
        note = f"Cut to the {len(rows):,} largest of {count:,} calls. The Parquet files have every call."
        return Table("Largest calls (cut)", columns, rows, note)
    return Table("Largest calls", columns, rows, "Every call.")


def trace_links(devices: Sequence[tuple[str, DeviceProfile]]) -> list[Block]:
    return [
        Link(f"Trace for ui.perfetto.dev: {label}", f"{device.folder}/perfetto.json")
        for label, device in devices
        if device.folder and device.timeline
    ]


def with_location(brief: Document, run_dir: Path) -> Document:
    where = Section("", [Text(f"{run_dir / runs.HTML} and {runs.XLSX}", heading="Reports")])
    return replace(brief, sections=[*brief.sections, where])
