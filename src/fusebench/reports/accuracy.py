"""The views of a layer-by-layer comparison."""

from pathlib import Path

from fusebench import runs
from fusebench.accuracy.results import TENSORS
from fusebench.files import read_json
from fusebench.render.document import (
    GAIN_COLOUR,
    LOSS_COLOUR,
    VERDICT_TONES,
    Block,
    Cell,
    Chart,
    Column,
    Document,
    Link,
    Section,
    Table,
    Text,
    next_step,
)
from fusebench.render.html import write_html
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import unfinished
from fusebench.reports.outcome import Outcome
from fusebench.result import AccuracyResult, Row

_BRIEF_ROWS = 10
_COLOURS = {"PASS": GAIN_COLOUR, "WARNING": "#e8890c", "FAIL": LOSS_COLOUR}
_MAIN_METRICS = {
    "cosine": Column("Cosine", ".6f"),
    "relative_l2": Column("Relative L2", ".2e"),
    "max_abs_error": Column("Max abs error", ".2e"),
}
_COUNTS = {
    "actual_nan": Column("NaN", ",d"),
    "actual_inf": Column("Inf", ",d"),
    "outliers": Column("Outliers", ",d"),
}
_OTHER_METRICS = {
    "mean_abs_error": Column("Mean abs error", ".2e"),
    "rmse": Column("RMSE", ".2e"),
    "max_relative_error": Column("Max relative error", ".2e"),
    "mean_relative_error": Column("Mean relative error", ".2e"),
    "accumulated_relative_error": Column("Accumulated relative error", ".2e"),
    "kl_divergence": Column("KL divergence", ".2e"),
    "actual_mean": Column("Mean", ".3e"),
    "actual_std": Column("Std", ".3e"),
    "reference_mean": Column("Reference mean", ".3e"),
    "reference_std": Column("Reference std", ".3e"),
    "slice_error": Column("Worst slice's relative L2", ".2e"),
    "slice_at": Column("Worst slice"),
    "reference_nan": Column("Reference NaN", ",d"),
    "reference_inf": Column("Reference Inf", ",d"),
}
_DETAILS = {
    "op_type": "Type",
    "shape": "Shape",
    "dtype": "Dtype",
    "reference_dtype": "Reference dtype",
    "reference": "Compared with",
    "matched_by": "Matched by",
    "layout_note": "Layout",
    "folder": "Folder",
}


def outcome(run_dir: Path) -> Outcome:
    result, tensors, unmatched = _read(run_dir)
    layers = result.layers or {}
    summary = {
        "run_dir": str(run_dir),
        **{key: layers.get(key) for key in ("status", "counts", "first_divergence", "ordered_by", "notes")},
        "tensors": tensors,
        "unmatched": unmatched,
    }
    blocks = _findings(result)
    differing = [row for row in tensors if row["status"] != "PASS"]
    if differing:
        # A terminal is narrow, and the reason gives the relative L2 where that is the cause.
        metrics = {key: _MAIN_METRICS[key] for key in ("cosine", "max_abs_error")}
        blocks.append(_tensor_table("Tensors that differ", differing, _BRIEF_ROWS, metrics))
    if unmatched:
        blocks.append(_unmatched_table(unmatched, _BRIEF_ROWS))
    blocks.append(Text(str(run_dir / runs.HTML), heading="Report"))
    verdicts = ["wrong"] if layers.get("status") == "FAIL" else []
    verdicts += ["failed"] if result.status != "finished" else []
    return Outcome(summary, Document("Accuracy by layer", [Section("", blocks)]), verdicts)


def write_reports(run_dir: Path) -> None:
    result, tensors, unmatched = _read(run_dir)
    config = read_json(run_dir / runs.CONFIG)
    limits = Table("Thresholds", [Column("Key"), Column("Value", "g")], list(config["thresholds"].items()))
    findings = _findings(result)
    sections = [Section("Summary", [*findings, *_advice(result), *_chart(tensors, config["thresholds"])])]
    if tensors:
        shown = _tensor_table("", tensors, len(tensors), _MAIN_METRICS | _COUNTS, ("shape", "layout_note"))
        sections.append(Section("Tensors", [shown, Link("Every metric of every tensor", runs.XLSX)]))
    if unmatched:
        sections.append(Section("Unmatched", [_unmatched_table(unmatched, len(unmatched))]))
    sections.append(Section("Settings", [limits]))
    subtitle = f"{config['actual']} against {config['reference']}"
    write_html(Document("Accuracy by layer", sections, subtitle), run_dir / runs.HTML)

    texts = [[block.heading, block.text] for block in findings if isinstance(block, Text)]
    every_metric = _MAIN_METRICS | _COUNTS | _OTHER_METRICS
    sheets = [
        Table("Summary", [Column("Finding", toned=True), Column("Detail")], texts),
        _tensor_table("Tensors", tensors, len(tensors), every_metric, tuple(_DETAILS)),
        _unmatched_table(unmatched, len(unmatched)),
        limits,
    ]
    write_xlsx(sheets, run_dir / runs.XLSX)


def _advice(result: AccuracyResult) -> list[Text]:
    if not (layers := result.layers):
        return []
    if layers["status"] in ("FAIL", "WARNING"):
        return [next_step("Begin with the first tensor that differs. Later ones may only inherit its error.")]
    if layers.get("shortfall") or layers["unreadable"]:
        return [next_step("Dump the missing or unreadable tensors again, and repeat the comparison.")]
    return [
        next_step("These tensors agree. If the final output does not, dump more operators or other inputs.")
    ]


def _read(run_dir: Path) -> tuple[AccuracyResult, list[Row], list[Row]]:
    stored = read_json(run_dir / TENSORS) if (run_dir / TENSORS).exists() else {}
    return runs.load_result(run_dir, AccuracyResult), stored.get("tensors", []), stored.get("unmatched", [])


def _findings(result: AccuracyResult) -> list[Block]:
    layers = result.layers
    if not layers:
        return [*unfinished.no_result(result)]
    status, counts = layers["status"], layers["counts"]
    tally = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    blocks: list[Block] = [
        Text(message, "bad", "Unreadable") for message in layers["unreadable"][:_BRIEF_ROWS]
    ]
    if shortfall := layers.get("shortfall"):
        blocks.insert(0, Text(f"{shortfall} Tensors: {tally}.", "warn", "Incomplete"))
    elif blocks and status != "FAIL":
        blocks.insert(0, Text(f"Of the tensors that could be read: {tally}.", "warn", "Incomplete"))
    else:
        blocks.insert(0, Text(f"Tensors: {tally}.", VERDICT_TONES[status], status))
    blocks += [Text(note, "warn", "Note") for note in layers.get("notes", ())]
    found, first = layers["first_divergence"], layers["first_of_status"]
    if found:
        blocks.append(Text(_divergence(found), VERDICT_TONES[found["status"]], "First divergence"))
    if first and not (found and found["order"] == first["order"] and first["kind"] == "output"):
        text = f"{first['operator']}, {first['kind']} {first['index']}: {first['reason']}."
        if not found:
            text += " No operator turned agreeing inputs into a differing output: were both runs fed alike?"
        blocks.append(Text(text, heading=f"First {status}"))
    if first and layers["ordered_by"] == "name":
        blocks.append(Text("The files carry no times, so operators are in order of name.", "warn", "Order"))
    return blocks


def _divergence(found: Row) -> str:
    name = found["operator"] + (f" ({found['op_type']})" if found["op_type"] else "")
    inputs = "Its inputs agree"
    if not found["inputs_checked"]:
        inputs = "Not all its inputs could be compared, but nothing before it explains the difference"
    fused = f" It stands for {', '.join(found['fused_from'])}." if found["fused_from"] else ""
    return f"{name}, output {found['output']}: {found['reason']}. {inputs}.{fused}"


def _cut(rows: list[Row], limit: int) -> str:
    return f"{limit:,} of {len(rows):,} are shown; {runs.XLSX} has all." if len(rows) > limit else ""


def _tensor_table(
    title: str, rows: list[Row], limit: int, metrics: dict[str, Column], details: tuple[str, ...] = ()
) -> Table:
    columns = [Column("#", "d"), Column("Operator"), Column("Tensor"), Column("Status", toned=True)]
    columns += [*metrics.values(), Column("Reason"), *(Column(_DETAILS[key]) for key in details)]
    # A table that is cut keeps the tensors that differ.
    kept = sorted(sorted(range(len(rows)), key=lambda at: rows[at]["status"] == "PASS")[:limit])
    cells: list[list[Cell]] = [
        [
            *(row["order"], row["operator"], f"{row['kind']}:{row['index']}", row["status"]),
            *((row["metrics"] or {}).get(key) for key in metrics),
            row["reason"],
            *(("x".join(map(str, row[key])) or "scalar") if key == "shape" else row[key] for key in details),
        ]
        for row in (rows[at] for at in kept)
    ]
    return Table(title, columns, cells, _cut(rows, limit))


def _unmatched_table(rows: list[Row], limit: int) -> Table:
    columns = [Column(title) for title in ("Only in", "Operator", "Tensor", "Why", "Folder")]
    cells = [
        [row["side"], row["operator"], f"{row['kind']}:{row['index']}", row["reason"], row["folder"]]
        for row in rows[:limit]
    ]
    return Table("Unmatched tensors", columns, cells, _cut(rows, limit))


def _chart(tensors: list[Row], limits: Row) -> list[Chart]:
    outputs = [
        row for row in tensors if row["kind"] == "output" and (row["metrics"] or {}).get("relative_l2")
    ]
    if len(outputs) < 2:
        return []
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": status,
            "marker": {"color": colour, "size": 7},
            "x": [row["order"] for row in rows],
            "y": [row["metrics"]["relative_l2"] for row in rows],
            "text": [row["operator"] for row in rows],
        }
        for status, colour in _COLOURS.items()
        if (rows := [row for row in outputs if row["status"] == status])
    ]
    lines = [
        {
            **{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limits[key], "y1": limits[key]},
            "line": {"color": _COLOURS[status], "dash": "dot", "width": 1},
        }
        for status, key in (("WARNING", "warn_relative_l2"), ("FAIL", "fail_relative_l2"))
        if limits[key]
    ]
    layout = {
        "xaxis": {"title": {"text": "Operator, in execution order"}, "zeroline": False},
        "yaxis": {"title": {"text": "Relative L2"}, "type": "log", "tickformat": ".0e"},
        "shapes": lines,
        "showlegend": True,
    }
    note = "Dotted lines are the limits. Outputs that are identical, or differ in shape, are not drawn."
    return [Chart("Error of each output", traces, layout, note)]
