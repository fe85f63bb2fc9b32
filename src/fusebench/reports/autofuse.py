"""The views of an autofuse run: the workbook, the page and the terminal's summary. Losses come first."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.autofuse.export import workbook_path
from fusebench.render.document import (
    GAIN_COLOUR,
    LOSS_COLOUR,
    VERDICT_TONES,
    Block,
    Cell,
    Chart,
    Column,
    Document,
    Section,
    Table,
    Text,
    next_step,
)
from fusebench.render.html import write_html
from fusebench.render.xlsx import add_sheet, workbook
from fusebench.reports import unfinished
from fusebench.reports.autofuse_graph import subgraph_chart
from fusebench.reports.autofuse_sheet import add_vendor_sheet
from fusebench.reports.health import health_blocks
from fusebench.reports.outcome import Outcome
from fusebench.result import AutofuseResult, Row

_BRIEF_ROWS = 20
_CHART_ROWS = 30
_DRAWN = 200
_CHAPTERS = {
    "Losses": ("wrong", "slower"),
    "Gains": ("faster",),
    "No clear difference": ("inconclusive", "equivalent"),
    "Not measured": ("failed", "not_applied", None),
}
_RANKS = {verdict: rank for rank, verdict in enumerate(sum(_CHAPTERS.values(), ()))}
_DURATIONS = {
    "ge": "Durations are device kernel times from the profiler, summed over one call.",
    "xla": "Durations are wall times of one call of a tf.function, dispatch included.",
}
_METHOD = (
    " The gain is the share of the unfused time that fusion saves; its interval rests on fresh processes."
)


def outcome(run_dir: Path) -> Outcome:
    result = runs.load_result(run_dir, AutofuseResult)
    comparisons = [comparison.model_dump(exclude_unset=True) for comparison in result.comparisons]
    written = str(workbook_path(run_dir)) if result.operators is not None else None
    path = result.exported_workbook or written
    summary = {
        "run_dir": str(run_dir),
        "workbook": path,
        "comparisons": comparisons,
        "totals": result.totals,
    }
    rows = _losses_first(result)
    blocks = _headlines(result)
    if rows:
        more = f"And {len(rows) - _BRIEF_ROWS} more in the workbook." if len(rows) > _BRIEF_ROWS else ""
        blocks.append(_short_table(rows[:_BRIEF_ROWS], more))
    troubled = [row for row in rows if row["verdict"] in ("failed", "not_applied", "wrong")]
    blocks += [Text(f"{row['name']}: {row['reason']}", "warn") for row in troubled[:_BRIEF_ROWS]]
    if path:
        blocks.append(Text(f"Workbook: {path}"))
    blocks.append(Text(f"Report: {run_dir / runs.HTML}"))
    brief = Document(result.name, [Section("", blocks)], _subtitle(result))
    return Outcome(summary, brief, [comparison["verdict"] for comparison in comparisons])


def write_reports(run_dir: Path) -> None:
    result = runs.load_result(run_dir, AutofuseResult)
    write_html(_page(result), run_dir / runs.HTML)
    if result.operators is None:
        return
    rows = _losses_first(result)
    with workbook(workbook_path(run_dir)) as book:
        add_vendor_sheet(book, [row for row in result.operators if row["verdict"]])
        whole = [result.whole_model] if result.whole_model else []
        for table in (_verdicts(result, rows + whole), _contents(rows), _totals(result), _skipped(rows)):
            add_sheet(book, table)
        add_sheet(book, _conditions(result))


def _losses_first(result: AutofuseResult) -> list[Row]:
    rows = result.operators or []
    return sorted(rows, key=lambda row: (_RANKS[row["verdict"]], -abs(row["saved_us"] or 0)))


def _subtitle(result: AutofuseResult) -> str:
    parts = [f"Engine {result.engine} on {result.device}"] if result.engine else []
    return " · ".join([*parts, f"{result.started_at[:19].replace('T', ' ')} UTC", result.run_id])


def _page(result: AutofuseResult) -> Document:
    rows = _losses_first(result)
    overview = _headlines(result)
    overview += [_advice(rows, result.whole_model)] if rows else []
    timed = [row for row in rows if row["saved_us"] is not None and row["verdict"] != "wrong"]
    if timed:
        overview.append(_savings_chart(timed))
    if rows:
        overview.append(_short_table(rows, _DURATIONS[result.engine] + _METHOD))
    sections = [Section("Summary", overview)]
    drawn = {row["name"] for row in rows[:_DRAWN]}
    for title, verdicts in _CHAPTERS.items():
        members = [row for row in rows if row["verdict"] in verdicts]
        if members:
            sections.append(
                Section(title, [block for row in members for block in _card(row, row["name"] in drawn)])
            )
    if result.fingerprint:
        sections.append(Section("Conditions", [_conditions(result, ""), *health_blocks(result.health)]))
    return Document(result.name, sections, _subtitle(result))


def _advice(rows: list[Row], whole: Row | None) -> Text:
    """Advise on rows that are sorted with the worst first."""
    if rows[0]["verdict"] in _CHAPTERS["Losses"]:
        return next_step(f"Look at the Losses, beginning with {rows[0]['name']}.")
    if whole and whole["verdict"] in _CHAPTERS["Losses"]:
        return next_step(f"Leave fusion off: with it the whole model is {whole['verdict']}.")
    if any(row["verdict"] in ("failed", "not_applied") for row in rows):
        return next_step("See under Not measured why some operators have no result.")
    if whole and whole["verdict"] == "faster":
        return next_step("Turn fusion on: the whole model gains, and no operator is shown to lose.")
    if any(row["verdict"] == "inconclusive" for row in rows):
        return next_step("No fusion is shown to lose. Measure for longer to settle the inconclusive ones.")
    return next_step("No fusion is shown to lose. Check the whole model's time before you turn it on.")


def _headlines(result: AutofuseResult) -> list[Block]:
    blocks: list[Block] = [*unfinished.notice(result)]
    counts = Counter(row["verdict"] or "without a kernel" for row in _losses_first(result))
    totals = result.totals or {}
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    if totals.get("operators"):
        text = (
            f"Over one call of each, the faster ones win {totals['won_us']:,.1f} us and the slower ones lose "
            f"{totals['lost_us']:,.1f} us, out of {totals['disabled_us']:,.1f} us unfused."
        )
        blocks.append(Text(text, "plain", f"Fused operators: {tally}"))
    elif counts:
        blocks.append(Text("No time can be counted as won or lost.", "bad", f"Fused operators: {tally}"))
    if whole := result.whole_model:
        tone = VERDICT_TONES.get(whole["verdict"], "plain")
        blocks.append(Text(_story(whole), tone, f"Whole model: {whole['verdict']}"))
    notes = [*result.notes, *(result.health or {}).get("warnings", [])]
    return blocks + [Text(note, "warn") for note in notes]


def _story(row: Row) -> str:
    sentences = [row["reason"]]
    if row["disabled"] and row["enabled"]:
        sentences.append(f"Off: {_side_text(row['disabled'])}. On: {_side_text(row['enabled'])}.")
    if row["ci_low_pct"] is not None:
        sentences.append(f"Gain {row['improvement_pct']:+.1f}% (95% interval {_interval(row)}).")
    check = row["check"]
    if check["accuracy"] == "passed":
        error = "" if check["relative_l2"] is None else f" (relative L2 error {check['relative_l2']:.1e})"
        sentences.append(f"The outputs agree{error}.")
    if check["reason"] != row["reason"]:
        sentences.append(check["reason"])
    return " ".join(sentences).strip()


def _side_text(timing: dict[str, Any]) -> str:
    count = timing["kernels"]
    return f"{timing['duration_us']:,.3f} us" + (f" ({count} kernel{'s' * (count != 1)})" if count else "")


def _interval(row: Row) -> str | None:
    return None if row["ci_low_pct"] is None else f"{row['ci_low_pct']:+.1f} to {row['ci_high_pct']:+.1f}"


def _card(row: Row, drawn: bool) -> list[Block]:
    heading = f"{row['name']}: {row['verdict'] or 'no kernel'}"
    text = Text(_story(row), VERDICT_TONES.get(row["verdict"], "plain"), heading)
    if drawn and any(node["producers"] for node in row["nodes"]):
        return [text, subgraph_chart(row["nodes"])]
    return [text, Text(f"Fuses {_fused_types(row)}.")] if _fused_types(row) else [text]


def _savings_chart(rows: Sequence[Row]) -> Chart:
    largest = sorted(rows, key=lambda row: -abs(row["saved_us"]))[:_CHART_ROWS]
    largest.sort(key=lambda row: row["saved_us"])
    colours = {"faster": GAIN_COLOUR, "slower": LOSS_COLOUR}
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [row["saved_us"] for row in largest],
        "y": list(range(len(largest))),
        "hovertext": [row["name"] for row in largest],
        "hovertemplate": "%{hovertext}<br>Saving: %{x:+,.1f} us a call<extra></extra>",
        "marker": {"color": [colours.get(row["verdict"], "#b6bfcc") for row in largest]},
    }
    labels = [row["name"] for row in largest]
    layout = {
        "height": 100 + 26 * len(largest),
        "xaxis": {"title": {"text": "us saved by fusion in one call"}},
        "yaxis": {"autorange": "reversed", "tickvals": bars["y"], "ticktext": labels, "zeroline": False},
    }
    return Chart("Time lost and won", [bars], layout, "Grey: no clear difference.")


def _of(row: Row, side: str, key: str = "duration_us") -> Cell:
    value: Cell = (row[side] or {}).get(key)
    return value


def _fused_types(row: Row) -> str:
    return ", ".join(node["type"] for node in row["nodes"] if node["role"] == "operator")


def _short_table(rows: Sequence[Row], note: str) -> Table:
    columns = [
        Column("Operator"),
        Column("Verdict", toned=True),
        Column("Off (us)", ",.3f"),
        Column("On (us)", ",.3f"),
        Column("Gain (%)", "+.1f"),
        Column("95% low", "+.1f"),
        Column("95% high", "+.1f"),
        Column("Accuracy", toned=True),
    ]
    cells = [
        [
            *(row["name"], row["verdict"], _of(row, "disabled"), _of(row, "enabled")),
            *(row["improvement_pct"], row["ci_low_pct"], row["ci_high_pct"], row["check"]["accuracy"]),
        ]
        for row in rows
    ]
    return Table("", columns, cells, note)


def _verdicts(result: AutofuseResult, rows: Sequence[Row]) -> Table:
    columns = [
        Column("Name"),
        Column("Verdict", toned=True),
        *(Column(title, "+.2f") for title in ("Gain (%)", "Interval low (%)", "Interval high (%)")),
        *(Column(title, ",.3f") for title in ("Off (us)", "On (us)")),
        Column("Saved (us)", "+,.3f"),
        *(Column(title, "d") for title in ("Kernels off", "Kernels on", "Processes")),
        Column("Accuracy", toned=True),
        *(Column(title, ".2e") for title in ("Relative L2 error", "Max abs error")),
        Column("Reason"),
    ]
    cells = [
        [
            *(row[key] for key in ("name", "verdict", "improvement_pct", "ci_low_pct", "ci_high_pct")),
            *(_of(row, "disabled"), _of(row, "enabled"), row["saved_us"]),
            *(_of(row, "disabled", "kernels"), _of(row, "enabled", "kernels"), row["processes"]),
            *(row["check"][key] for key in ("accuracy", "relative_l2", "max_abs_error")),
            " ".join(dict.fromkeys((row["reason"], row["check"]["reason"]))).strip(),
        ]
        for row in rows
        if row["verdict"]
    ]
    return Table("Verdicts", columns, cells, _DURATIONS[result.engine] + _METHOD)


def _contents(rows: Sequence[Row]) -> Table:
    def listed(row: Row, role: str, key: str) -> str | None:
        return ", ".join(node[key] for node in row["nodes"] if node["role"] == role) or None

    parts = (("operator", "type"), ("operator", "name"), ("input", "tensor"))
    columns = [Column(title) for title in ("Name", "Fused types", "Fused operators", "Inputs")]
    return Table("Fused", columns, [[row["name"], *(listed(row, *part) for part in parts)] for row in rows])


def _totals(result: AutofuseResult) -> Table:
    titles = {
        "disabled_us": "Total with fusion off",
        "enabled_us": "Total with fusion on",
        "won_us": "Won by the faster operators",
        "lost_us": "Lost by the slower operators",
        "undecided_us": "Saved by those with no clear difference",
        "net_saved_us": "Saved in all",
    }
    totals = result.totals or {}
    note = f"One call of each of {totals['operators']} operators. Wrong and skipped ones are left out."
    columns = [Column("Sum"), Column("Time (us)", ",.3f")]
    return Table("Totals", columns, [[title, totals[key]] for key, title in titles.items()], note)


def _skipped(rows: Sequence[Row]) -> Table:
    skipped = [row for row in rows if row["verdict"] in _CHAPTERS["Not measured"]]
    columns = [Column("Name"), Column("Verdict", toned=True), Column("Reason")]
    return Table("Skipped", columns, [[row["name"], row["verdict"], row["reason"]] for row in skipped])


def _conditions(result: AutofuseResult, title: str = "Conditions") -> Table:
    facts = result.fingerprint
    rows = [[key, str(value)] for key, value in facts.items() if value is not None]
    return Table(title, [Column("What"), Column("Value")], rows)
