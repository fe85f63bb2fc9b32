"""The views of a bisection, drawn from its folder alone."""

from collections.abc import Sequence
from pathlib import Path

from fusebench import runs
from fusebench.bisect import findings
from fusebench.bisect.findings import Bisection, short
from fusebench.bisect.probes import Probe
from fusebench.bisect.search import Culprit
from fusebench.files import plain, safe_name
from fusebench.render.document import (
    BASELINE_COLOUR,
    LOSS_COLOUR,
    SERIES_COLOURS,
    Block,
    Cell,
    Chart,
    Column,
    Document,
    Link,
    Linked,
    Section,
    Table,
    Text,
    Tone,
    filled,
    gain_columns,
    next_step,
)
from fusebench.render.html import write_html
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import benchmark, benchmark_tables, unfinished
from fusebench.reports.health import health_blocks
from fusebench.reports.outcome import Outcome
from fusebench.reports.profile_explanation import all_operators, explanation_blocks
from fusebench.result import BisectResult, Row

_TONES: dict[str, Tone] = {"found": "bad", "no_regression": "good", "inconclusive": "warn"}
_FIGURES = ("improvement_pct", "ci_low_pct", "ci_high_pct")
_BRIEF_FILES = 5
_MOST_REASON_CHARS = 300


def outcome(run_dir: Path) -> Outcome:
    result, bisection = runs.load_result(run_dir, BisectResult), findings.load(run_dir)
    summary: Row = {"run_dir": str(run_dir), "status": "inconclusive", "culprits": [], "probes": []}
    sections = [Section("", _headline(result, bisection))]
    if bisection:
        summary |= _summary(bisection, result.run_id)
        sections.append(Section("", [_probes(bisection, wide=False)]))
        sections += [_culprit(bisection, culprit, brief=True) for culprit in bisection.clues.culprits]
    sections.append(Section("", [*map(Text, result.notes), Text(f"Report: {run_dir / runs.HTML}")]))
    return Outcome(
        summary, Document(result.name, sections, _subtitle(result, bisection)), [summary["status"]]
    )


def write_reports(run_dir: Path) -> None:
    result, bisection = runs.load_result(run_dir, BisectResult), findings.load(run_dir)
    environment = benchmark_tables.environment(result, result.notes)
    sections, sheets = [Section("Result", _headline(result, bisection))], []
    if bisection:
        charts = [_chart(bisection, at) for at in range(len(bisection.clues.lines))]
        sections = [
            Section(
                "Result",
                [*sections[0].blocks, _advice(bisection), *(chart for chart in charts if chart.traces)],
            )
        ]
        sections += [_culprit(bisection, culprit, brief=False) for culprit in bisection.clues.culprits]
        sheets.append(_probes(bisection, wide=True))
        sections.append(Section("Probes", [sheets[0], *_each_probe(bisection)]))
        probes = [culprit.probe for culprit in bisection.clues.culprits]
        comparisons = list(filter(None, map(bisection.comparison_of, probes)))
        sheets += filled(map(all_operators, comparisons))
        benchmark.write_operator_pages(comparisons, run_dir)
    health = health_blocks(result.health)
    sections.append(Section("Conditions", [environment, *health, Link("The same as a workbook", runs.XLSX)]))
    write_html(Document(result.name, sections, _subtitle(result, bisection)), run_dir / runs.HTML)
    write_xlsx([*sheets, environment], run_dir / runs.XLSX)


def _figures(probe: Probe | None) -> Row:
    return {key: getattr(probe, key, None) for key in _FIGURES}


def _summary(bisection: Bisection, run_id: str) -> Row:
    culprits = []
    for culprit in bisection.clues.culprits:
        question, comparison = culprit.probe.question, bisection.comparison_of(culprit.probe)
        head = {"commit": question.commit, **_figures(culprit.probe), "parent": question.reference}
        about = plain(bisection.commits.get(question.commit)) or {}
        operators = plain(comparison.operators) if comparison else None
        culprits.append(head | {"merged_by": culprit.merged_by, **about, "operators": operators})
    return {
        **{key: getattr(bisection, key) for key in ("status", "good", "bad", "find", "variant")},
        "reason": findings.reason(bisection, run_id),
        "culprits": culprits,
        "ranges": [
            {
                "after": suspect.after,
                "commits": suspect.commits,
                "cause": suspect.cause,
                **_figures(suspect.probe),
            }
            for suspect in bisection.clues.suspects
        ],
        "probes": [
            {
                **{key: getattr(record.probe.question, key) for key in ("commit", "reference", "purpose")},
                "outcome": record.probe.outcome,
                **_figures(record.probe),
                "reason": record.probe.reason,
                "spent_s": record.spent_s,
            }
            for record in bisection.probes
        ],
        "warnings": _warnings(bisection),
    }


def _subtitle(result: BisectResult, bisection: Bisection | None) -> str:
    parts = [result.device, result.fingerprint.get("device_name")]
    if bisection:
        parts[:0] = [f"bisection from {short(bisection.good)} to {short(bisection.bad)}", bisection.variant]
    return " · ".join(filter(None, [*parts, f"{result.started_at[:16].replace('T', ' ')} UTC"]))


def _warnings(bisection: Bisection) -> list[str]:
    """Return the warnings of the probes that the answer rests on."""
    probes = [bisection.clues.ends, *(culprit.probe for culprit in bisection.clues.culprits)]
    comparisons = [bisection.comparison_of(probe) for probe in probes if probe]
    return list(
        dict.fromkeys(text for comparison in comparisons if comparison for text in comparison.warnings)
    )


def _headline(result: BisectResult, bisection: Bisection | None) -> list[Block]:
    blocks: list[Block] = [*unfinished.notice(result)]
    if bisection is None:
        return blocks
    blocks.append(Text(findings.reason(bisection, result.run_id), _TONES[bisection.status], bisection.status))
    ends = bisection.clues.ends
    if ends and bisection.clues.regressed == "yes":
        blocks.append(Text(f"Against good, bad {findings.slowdown_text(ends)}."))
    doubts = [*_warnings(bisection), *(result.health or {}).get("warnings", ())]
    return [*blocks, *(Text(text, "warn") for text in doubts)]


def _advice(bisection: Bisection) -> Text:
    if commits := [short(culprit.probe.question.commit) for culprit in bisection.clues.culprits]:
        return next_step(f"Mend or revert {', '.join(commits)}. What it changed is below.")
    if bisection.status == "no_regression":
        return next_step(
            "The code is not the cause. `fusebench history` shows what else changed between runs."
        )
    return next_step("See under Probes which commits are in doubt or broken, and bisect that range again.")


def _culprit(bisection: Bisection, culprit: Culprit, brief: bool) -> Section:
    question, comparison = culprit.probe.question, bisection.comparison_of(culprit.probe)
    merged = f" It came in with the merge {short(culprit.merged_by)}." if culprit.merged_by else ""
    against = f"Against its parent {short(question.reference)} it {findings.slowdown_text(culprit.probe)}."
    blocks: list[Block] = [Text(against + merged)]
    if info := bisection.commits.get(question.commit):
        message = info.message.partition("\n")[0] if brief else info.message
        blocks.append(Text(f"{question.commit}\n{info.author}, {info.date}\n\n{message}", preformatted=True))
        files = info.files[:_BRIEF_FILES] if brief else info.files
        columns = [Column("File"), Column("Lines added", ",d"), Column("Lines deleted", ",d")]
        note = f"The {len(files):,} most changed of {info.file_count:,}." * (len(files) < info.file_count)
        rows: list[list[Cell]] = [[file.path, file.added, file.deleted] for file in files]
        blocks.append(Table("Changed files", columns, rows, note))
    if comparison and comparison.accuracy_detail and comparison.verdict == "wrong":
        blocks.append(benchmark_tables.accuracy([comparison]))
        if module := comparison.accuracy_detail.first_wrong_module:
            blocks.append(Text(f"It first differs in module '{module['module']}' ({module['type']})."))
    if comparison and comparison.explanation:
        # Advice on the model says nothing of what this commit did.
        explained = comparison.model_copy(update={"explanation": comparison.explanation | {"advice": []}})
        blocks += explanation_blocks(explained, brief)
    if comparison and comparison.explanation and comparison.explanation_report:
        blocks.append(
            Link(
                "The operators by input shapes",
                comparison.explanation_report,
                has_operators=True,
            )
        )
    return Section(f"Culprit {short(question.commit)}", blocks)


def _probes(bisection: Bisection, wide: bool) -> Table:
    columns = [Column("Commit"), Column("Against"), Column("Purpose"), Column("Outcome", toned=True)]
    columns += gain_columns("+.2f")
    columns += [Column("Processes", "d"), Column("Time (s)", ",.0f")] * wide
    rows: list[list[Cell]] = []
    for record in bisection.probes:
        question, taken = record.probe.question, record.comparison.measurement if record.comparison else None
        commit = Linked(short(question.commit), f"#{_anchor(record.probe)}")
        row = [commit, short(question.reference), question.purpose, record.probe.outcome]
        cost: list[Cell] = [taken.processes if taken else None, record.spent_s]
        rows.append([*row, *_figures(record.probe).values(), *cost * wide])
    return Table("Probes", columns, rows)


def _anchor(probe: Probe) -> str:
    question = probe.question
    return f"{safe_name(question.purpose)}-{short(question.commit)}-{short(question.reference)}"


def _each_probe(bisection: Bisection) -> list[Block]:
    blocks: list[Block] = []
    for record in bisection.probes:
        probe, found = record.probe, record.comparison
        info, text = bisection.commits.get(probe.question.commit), probe.reason
        if found and found.baseline_latency_s and found.variant_latency_s:
            times = f"{1e3 * found.variant_latency_s:,.3f} ms, against {1e3 * found.baseline_latency_s:,.3f}"
            text = " ".join(filter(None, [text or found.reason, f"A step takes {times}.", *found.warnings]))
        subject = f" ({info.message.splitlines()[0]})" if info and info.message else ""
        commit, reference = short(probe.question.commit), short(probe.question.reference)
        heading = f"{commit}{subject} against {reference}: {probe.outcome}"
        tone: Tone = "plain" if probe.outcome == "measured" else "warn"
        blocks.append(Text(text, tone, heading, preformatted="\n" in text, anchor=_anchor(probe)))
        if found and (path := found.log or (found.measurement and found.measurement.samples)):
            blocks.append(Link("Its log" if found.log else "Its samples", path))
    return blocks


def _chart(bisection: Bisection, which: int) -> Chart:
    """Draw one line of commits. Each reference has a colour, and stands at zero."""
    line, clues = bisection.clues.lines[which], bisection.clues
    places = {commit: at for at, commit in enumerate(line)}
    probes = [
        record.probe
        for record in bisection.probes
        if record.probe.question.commit in places
        and (record.probe.question.reference in places or (not which and record.probe == clues.ends))
    ]
    timed = bisection.find == "slower"
    usable = [
        probe for probe in probes if probe.outcome == "measured" or (probe.outcome == "wrong" and not timed)
    ]
    traces = []
    for at, reference in enumerate(dict.fromkeys(probe.question.reference for probe in usable)):
        own = [probe for probe in usable if probe.question.reference == reference]
        traces += _traces(reference, own, places, SERIES_COLOURS[at % len(SERIES_COLOURS)])
    if failed := [probe for probe in probes if probe not in usable and probe.outcome != "no_reference"]:
        marker = {"symbol": "x", "color": BASELINE_COLOUR, "size": 10}
        traces.append(_points("stepped round", failed, places, [0] * len(failed)) | {"marker": marker})
    named = [[culprit.probe.question.commit] for culprit in clues.culprits]
    ranges = [suspect.commits for suspect in clues.suspects if suspect.cause != "spread"]
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "line": {"width": 0}, "layer": "below"}
    shapes = [
        band
        | {"x0": places[part[0]] - 0.5, "x1": places[part[-1]] + 0.5, "fillcolor": colour, "opacity": 0.15}
        for parts, colour in ((named, LOSS_COLOUR), (ranges, BASELINE_COLOUR))
        for part in parts
        if part[0] in places and part[-1] in places
    ]
    outputs = {"tickvals": [0, 1], "ticktext": ["same output", "another output"], "range": [-0.3, 1.3]}
    layout = {
        "height": 360,
        "showlegend": True,
        "xaxis": {
            "title": {"text": f"commits after {short(line[0])}"},
            "range": [-1, len(line)],
            "zeroline": False,
        },
        "yaxis": {"title": {"text": "gain, % (up is faster)"}} if timed else outputs,
        "shapes": shapes,
    }
    title = f"Within a merge, up to {short(line[-1])}" if which else "Probes along the history"
    note = "An open circle is the reference of its colour. A red band is a culprit, a grey one a range."
    return Chart(title, traces, layout, note + " Bars are 95% intervals." * timed)


def _traces(reference: str, probes: Sequence[Probe], places: dict[str, int], colour: str) -> list[Row]:
    heights = [
        float(probe.outcome == "wrong") if probe.improvement_pct is None else probe.improvement_pct
        for probe in probes
    ]
    above, below = (
        [
            None if (end := getattr(probe, key)) is None else abs(y - end)
            for y, probe in zip(heights, probes, strict=True)
        ]
        for key in ("ci_high_pct", "ci_low_pct")
    )
    bars = {"array": above, "arrayminus": below, "color": colour, "thickness": 1.5}
    points = _points(f"against {short(reference)}", probes, places, heights)
    traces = [points | {"marker": {"color": colour, "size": 9}, "error_y": bars}]
    if reference in places:
        marker = {"symbol": "circle-open", "color": colour, "size": 14, "line": {"width": 2}}
        origin = {
            "x": [places[reference]],
            "y": [0],
            "hovertext": [short(reference)],
            "showlegend": False,
            "meta": {},
        }
        traces.append(points | origin | {"marker": marker})
    return traces


def _points(name: str, probes: Sequence[Probe], places: dict[str, int], heights: Sequence[float]) -> Row:
    texts = [
        f"{short(probe.question.commit)}<br>"
        + (
            probe.reason[:_MOST_REASON_CHARS]
            if probe.improvement_pct is None
            else findings.slowdown_text(probe)
        )
        for probe in probes
    ]
    x = [places[probe.question.commit] for probe in probes]
    return {
        "name": name,
        "mode": "markers",
        "x": x,
        "y": list(heights),
        "hoverinfo": "text",
        "hovertext": texts,
        "meta": {"links": [f"#{_anchor(probe)}" for probe in probes]},
    }
