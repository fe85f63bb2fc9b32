"""The summary of a suite: one row a cell."""

from collections import Counter
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.config.sweep import point_name
from fusebench.render.document import (
    BASELINE_COLOUR,
    GAIN_COLOUR,
    LOSS_COLOUR,
    Block,
    Chart,
    Column,
    Document,
    Linked,
    Section,
    Table,
    Text,
    Tone,
    gain_columns,
    href,
    next_step,
)
from fusebench.render.html import write_html
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import load_sweep, next_steps, sweep, unfinished
from fusebench.reports.exports import write_csv
from fusebench.reports.outcome import Outcome
from fusebench.result import Result
from fusebench.suite.matrix import CellRecord, read_cells

_FIGURES = ("improvement_pct", "ci_low_pct", "ci_high_pct")
_COLOURS = {"faster": GAIN_COLOUR, "slower": LOSS_COLOUR}


def outcome(run_dir: Path) -> Outcome:
    result, cells = runs.load_result(run_dir), read_cells(run_dir)
    comparisons = [_comparison(cell) for cell in cells]
    table = Table(
        "",
        [Column("Cell"), Column("Verdict", toned=True), *gain_columns()],
        [[row["cell"], row["verdict"], *(row[key] for key in _FIGURES)] for row in comparisons],
    )
    where = Text(f"Report: {run_dir / runs.HTML}")
    brief = Document(
        result.name,
        [
            Section(
                "",
                [table, *load_sweep.findings(cells), *sweep.findings(cells), *_remarks(result, cells), where],
            )
        ],
        _progress(cells),
    )
    summary = {
        "run_dir": str(run_dir),
        "comparisons": comparisons,
        "sign_changes": sweep.changes_of_sign(cells),
        "highest_loads": load_sweep.highest_loads(cells),
    }
    return Outcome(summary, brief, [row["verdict"] for row in comparisons])


def write_reports(run_dir: Path) -> None:
    result, cells = runs.load_result(run_dir), read_cells(run_dir)
    links = {cell.name: _address(run_dir, cell) for cell in cells}
    table, picture = _cells_table(cells, links), sweep.charts(cells, links) or _chart(cells, links)
    under_load: list[Block] = [*load_sweep.findings(cells), *load_sweep.charts(cells)]
    blocks = [*_answer(result, cells), *under_load, *sweep.findings(cells), *picture]
    blocks += [*_remarks(result, cells), table]
    write_html(Document(result.name, [Section("Summary", blocks)], _progress(cells)), run_dir / runs.HTML)
    write_xlsx([table], run_dir / runs.XLSX)
    write_csv(list(map(_comparison, cells)), run_dir)


def _comparison(cell: CellRecord) -> dict[str, Any]:
    """Return a cell's comparison and its place in the matrix. A cell with no result has `failed`."""
    missing = {
        "variant": cell.variant,
        "verdict": "failed",
        "reason": cell.error or "The suite ended before this cell did.",
        "accuracy": "not_checked",
        **dict.fromkeys(_FIGURES),
    }
    place = {
        key: getattr(cell, key) for key in ("model", "dtype", "size", "swept", "status", "host", "run_dir")
    }
    return {"cell": cell.name, **missing, **(cell.comparison or {}), **place}


def _answer(result: Result, cells: list[CellRecord]) -> list[Block]:
    rows = list(map(_comparison, cells))
    tally = ", ".join(
        f"{count} {verdict}" for verdict, count in Counter(row["verdict"] for row in rows).items()
    )
    faster = [row for row in rows if row["verdict"] == "faster"]
    best = max(faster, key=lambda row: row["improvement_pct"], default=None)
    text = f"The largest gain is {best['improvement_pct']:+.1f}%, in {best['cell']}." if best else ""
    if doubted := sum(bool(row.get("warnings")) for row in rows):
        text += f" {doubted} of the cells have warnings, which are listed below."
    verdicts = {row["verdict"] for row in rows}
    tone: Tone = "bad" if verdicts & {"wrong", "failed", "slower"} else "warn" if doubted else "plain"
    advice = next_steps.after_verdicts(
        result, ((row["cell"], row["verdict"], row["accuracy"]) for row in rows)
    )
    return [Text(text.strip(), tone, f"Cells: {tally}"), next_step(advice)] if rows else []


def _warnings(cells: list[CellRecord]) -> list[Text]:
    """Gather the cells' warnings in one box, where each stands once."""
    names: dict[str, list[str]] = {}
    for cell in cells:
        for warning in (cell.comparison or {}).get("warnings", ()):
            names.setdefault(warning, []).append(cell.name)
    lines = [
        f"{'Every cell' if 1 < len(own) == len(cells) else ', '.join(own)}: {warning}"
        for warning, own in names.items()
    ]
    return [Text("\n".join(lines), "warn")] if lines else []


def _progress(cells: list[CellRecord]) -> str:
    kept = sum(cell.resumed for cell in cells)
    done = f"{sum(cell.is_done for cell in cells)} of {len(cells)} cells finished"
    return done + (f", {kept} of them in an earlier run" if kept else "")


def _remarks(result: Result, cells: list[CellRecord]) -> list[Block]:
    remarks: list[Block] = [*unfinished.notice(result), *map(Text, result.notes)]
    remarks += [
        Text(_comparison(cell)["reason"], "bad", f"{cell.name}:")
        for cell in cells
        if (not cell.is_done and (cell.error or cell.comparison)) or _comparison(cell)["verdict"] == "wrong"
    ]
    remarks += _warnings(cells)
    for model in dict.fromkeys(cell.model for cell in cells):
        commits = {(cell.source or {}).get("commit") for cell in cells if cell.model == model}
        if len(short := sorted(commit[:12] for commit in commits if commit)) > 1:
            remarks.append(
                Text(f"its cells ran at different commits: {', '.join(short)}.", "bad", f"{model}:")
            )
    if not all(cell.is_done for cell in cells):
        remarks.append(Text(f"To run only the unfinished cells: fusebench rerun {result.run_id} --resume"))
    return remarks


def _cells_table(cells: list[CellRecord], links: dict[str, str]) -> Table:
    keys = ("model", "dtype", "size", "variant", "verdict", *_FIGURES, "accuracy", "host")
    columns = [
        *map(Column, ("Model", "Dtype", "Size", "Variant")),
        Column("Verdict", toned=True),
        *gain_columns(),
        Column("Accuracy", toned=True),
        Column("Host"),
        Column("Run"),
    ]
    rows = []
    for cell in cells:
        run = Linked(cell.run_id, links[cell.name]) if cell.run_id else None
        size = ", ".join(filter(None, [cell.size, point_name(cell.swept or {})])) or None
        # A wrong variant would sort among the winners.
        unearned = dict.fromkeys(_FIGURES) if _comparison(cell)["verdict"] == "wrong" else {}
        rows.append([*((_comparison(cell) | {"size": size} | unearned)[key] for key in keys), run])
    return Table("Cells", columns, rows, "Each gain is against that cell's own baseline, on the same device.")


def _chart(cells: list[CellRecord], links: dict[str, str]) -> list[Chart]:
    every = list(map(_comparison, cells))
    # The gain of a wrong variant is no gain.
    rows = [
        row for row in every if row["verdict"] != "wrong" and all(row[key] is not None for key in _FIGURES)
    ]
    others = [row for row in every if row not in rows]
    words = {
        "mode": "text",
        "y": [row["cell"] for row in others],
        "x": [0] * len(others),
        "text": [f" {row['verdict']}" for row in others],
        "textfont": {"color": LOSS_COLOUR},
        "hovertemplate": "%{y}<br>%{text}<extra></extra>",
        "textposition": "middle right",
        "meta": {"links": [links[row["cell"]] for row in others]},
    }
    trace = {
        "type": "scatter",
        "mode": "markers",
        "y": [row["cell"] for row in rows],
        "x": [row["improvement_pct"] for row in rows],
        "marker": {"size": 10, "color": [_COLOURS.get(row["verdict"], BASELINE_COLOUR) for row in rows]},
        "meta": {"links": [links[row["cell"]] for row in rows]},
        "error_x": {
            "array": [row["ci_high_pct"] - row["improvement_pct"] for row in rows],
            "arrayminus": [row["improvement_pct"] - row["ci_low_pct"] for row in rows],
            "color": BASELINE_COLOUR,
        },
    }
    layout = {
        "height": 140 + 28 * len(every),
        "showlegend": False,
        "xaxis": {"title": {"text": "Gain, % (right is better)"}, "rangemode": "tozero"},
        "yaxis": {
            "type": "category",
            "range": [len(every) - 0.5, -0.5],
            "categoryarray": [row["cell"] for row in every],
        },
    }
    return (
        [Chart("Gain with its 95% interval", [trace, words], layout, "A click on a point opens its run.")]
        if every
        else []
    )


def _address(run_dir: Path, cell: CellRecord) -> str:
    # Runs lie side by side both in a home and on the report server, so one relative link suits both.
    there = cell.run_id and (cell.report_url or (run_dir.parent / cell.run_id).is_dir())
    return href(f"../{cell.run_id}/{runs.HTML}") if there else ""
