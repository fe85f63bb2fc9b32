"""The views of the history: the list of runs, and a model's trend page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from fusebench.history.changes import changes_between
from fusebench.history.records import Run
from fusebench.history.series import METRIC_NAMES, Metric, Point, Series, series_of
from fusebench.history.shifts import Shift
from fusebench.history.steps import MIN_AFTER, MIN_BEFORE
from fusebench.history.wording import cause_lines, change_text, move_text, operator_text, value_text
from fusebench.render.document import (
    BASELINE_COLOUR,
    GAIN_COLOUR,
    LOSS_COLOUR,
    SERIES_COLOURS,
    Block,
    Cell,
    Chart,
    Column,
    Document,
    Linked,
    Section,
    Table,
    Text,
    Tone,
    next_step,
)
from fusebench.reports.index import earned_gain, report_address

_TONES: dict[str, Tone] = {"open": "bad", "accepted": "plain", "recovered": "good", "improvement": "good"}
_AXES: dict[Metric, tuple[str, float]] = {
    "latency_s": ("ms", 1e3),
    "improvement_pct": ("%", 1),
    "peak_memory_bytes": ("MiB", 2**-20),
    "relative_l2": ("relative L2", 1),
}
_RANGES = dict(zip(_AXES, ("normal", "normal", "tozero", "tozero"), strict=True))
_MAX_SERIES = 12
_CHANGES_IN_CELL = 2
_SETUP_FACTS = (
    *(f"workload.{key}" for key in ("kind", "model", "factory", "params.")),
    *("engine", "model.", "capture.script", "capture.args"),
)


def listing(runs: Sequence[Run], shifts: Sequence[Shift], more: bool) -> Document:
    """List the runs and their shifts. `runs` are newest first."""
    blocks: list[Block] = [_runs_table(runs, wide=False)] if runs else [Text("No runs match.")]
    blocks += [Text("There are more: raise --limit.")] * more
    unlike = [
        f"{run.run_id}: {_changes_text(older, run, _CHANGES_IN_CELL * 2)}"
        for older, run in _neighbours(runs)
        if _is_unlike(older, run)
    ]
    sections = [Section("", blocks)]
    if unlike:
        sections.append(Section("* Unlike the run of that name below it", [Text(line) for line in unlike]))
    if shifts:
        sections.append(Section("Shifts", [shift_text(shift) for shift in reversed(shifts)]))
    return Document("", sections)


def shift_text(shift: Shift) -> Text:
    lines = [f"{shift.name} on {shift.device or 'an unknown device'}, since {shift.first.first_run_id}"]
    lines += [f"  {move_text(move)}" for move in shift.moves]
    lines += [f"  changed: {change_text(change)}" for change in shift.changes]
    lines += ["  Nothing that is recorded about the environment changed."] * (not shift.changes)
    lines += [f"  operator {operator_text(op)}" for op in shift.operators]
    lines += [f"  {line}" for line in cause_lines(shift)]
    if shift.status == "open":
        lines.append(f"  To accept it as the new normal: fusebench history --accept {shift.shift_id}")
    kind = "improvement" if shift.status == "improvement" else f"regression, {shift.status}"
    return Text("\n".join(lines), _TONES[shift.status], f"{shift.shift_id}: {kind}", preformatted=True)


def _neighbours(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Pair each measured run with the one of its name before it. Runs and pairs are newest first."""
    newer: dict[str, Run] = {}
    pairs = []
    for run in runs:
        if run.comparisons:
            pairs += [(run, newer[run.name])] if run.name in newer else []
            newer[run.name] = run
    return sorted(pairs, key=lambda pair: pair[1].started_at, reverse=True)


def _is_unlike(older: Run, run: Run) -> bool:
    """Say whether the environment changed. A new commit is what a trend is there to measure."""
    return any(
        change.what.partition(".")[0] not in ("commit", "source") for change in changes_between(older, run)
    )


def _commit(run: Run) -> str:
    """Return the commit that a run is about. For a bisection it is the culprit, and not the bad end."""
    if run.flow != "bisect":
        return (run.commit or "")[:12]
    return ", ".join(f"culprit {commit[:12]}" for commit in run.facts.get("bisect.culprits", "").split())


def _changes_text(older: Run, run: Run, limit: int | None = None) -> str:
    changes = [change_text(change) for change in changes_between(older, run)]
    rest = [f"and {len(changes) - limit} more"] if limit and changes[limit:] else []
    return "; ".join([*changes[:limit], *rest])


def _runs_table(runs: Sequence[Run], wide: bool, links: Mapping[str, str] = {}) -> Table:
    unlike = {run.run_id for older, run in _neighbours(runs) if _is_unlike(older, run)}
    columns = [Column("Run"), Column("Variant"), Column("Verdict", toned=True), Column("Gain (%)", "+.1f")]
    columns += [Column("Baseline (ms)", ",.3f"), Column("Variant (ms)", ",.3f")]
    columns += [Column("Host"), Column("Commit")] * wide
    rows: list[list[Cell]] = []
    for run in runs:
        label: str = Linked(run.run_id + " *" * (run.run_id in unlike), links.get(run.run_id, ""))
        place = [run.host, _commit(run)] * wide
        if not run.comparisons or run.status != "finished":
            ending = run.facts.get("bisect.status", run.status) if run.status == "finished" else run.status
            rows.append([label, "(bisect)" * (run.flow == "bisect"), ending, "", "", "", *place])
            label = label if wide else ""
        for item in run.comparisons:
            times = [time and time * 1e3 for time in (item.baseline_latency_s, item.variant_latency_s)]
            gain_pct = earned_gain(item.verdict, item.improvement_pct)
            rows.append([label, item.variant, item.verdict, gain_pct, *times, *place])
            label = label if wide else ""
    return Table(
        "", columns, rows, "* Its environment is unlike the previous run's." * (wide and bool(unlike))
    )


def _linked_shift(shift: Shift, links: Mapping[str, str], folder: Path) -> Text:
    found = [Linked("The first run with it", links.get(shift.first.first_run_id, ""))]
    if done := shift.bisected:
        found.append(Linked("Its bisection", report_address(Path(done.run_dir), folder, done.report_url)))
    return replace(shift_text(shift), links=found)


def _advice(ranked: Sequence[Shift]) -> Text:
    if not (ranked and ranked[0].status == "open"):
        return next_step("No regression is open. `fusebench history --check` fails a CI job once one is.")
    shift_id = ranked[0].shift_id
    return next_step(f"Mend the cause of {shift_id}, or accept it: `fusebench history --accept {shift_id}`.")


def trend(name: str, runs: Sequence[Run], shifts: Sequence[Shift], folder: Path = Path()) -> Document:
    """Make a page for `folder`, with a section for each setup, since unlike setups share no axis."""
    links = {run.run_id: report_address(Path(run.run_dir), folder, run.report_url) for run in runs}
    setups = defaultdict(list)
    for run in reversed(runs):
        if series_of([run]):
            setups[run.setup].append(run)
    groups = sorted(setups.values(), key=lambda group: group[-1].started_at, reverse=True)
    ranked = sorted(shifts, key=lambda shift: (shift.status == "open", shift.first.started_at), reverse=True)
    quiet = f"None. Finding one takes at least {MIN_BEFORE} runs before it and {MIN_AFTER} after."
    told = [_linked_shift(shift, links, folder) for shift in ranked] or [Text(quiet)]
    sections = [Section("Shifts", [told[0], _advice(ranked), *told[1:]])]
    for group in groups:
        own = [shift for shift in shifts if shift.setup == group[0].setup]
        sections.append(Section(_setup_title(group[-1], groups), list(_setup_blocks(group, own, links))))
    sections.append(Section("Runs", [_runs_table(runs, wide=True, links=links)]))
    span = f"{runs[-1].started_at[:10]} to {runs[0].started_at[:10]}"
    return Document(name, sections, f"Trend of {len(runs):,} runs, {span}. Times are in UTC.")


def _setup_title(run: Run, groups: Sequence[Sequence[Run]]) -> str:
    telling = [
        f"{key.rpartition('.')[2]} {value}"
        for key, value in run.facts.items()
        if key.startswith(_SETUP_FACTS) and any(group[-1].facts.get(key) != value for group in groups)
    ]
    # A suite's cells each have a name.
    names = [run.name] * any(group[-1].name != run.name for group in groups)
    names += [run.flow] * any(group[-1].flow != run.flow for group in groups)
    return ", ".join([*names, run.device or "Unknown device", *telling])


def _setup_blocks(runs: Sequence[Run], shifts: Sequence[Shift], links: Mapping[str, str]) -> Iterator[Block]:
    changed = {run.run_id: text for older, run in pairwise(runs) if (text := _changes_text(older, run))}
    unlike = {run.run_id for older, run in pairwise(runs) if _is_unlike(older, run)}
    series = series_of(runs)
    subjects = list(dict.fromkeys(curve.subject for curve in series if curve.subject != "baseline"))
    colours = {subject: SERIES_COLOURS[at % len(SERIES_COLOURS)] for at, subject in enumerate(subjects)}
    moved = {move.series for shift in shifts for move in shift.moves}
    for metric, title in METRIC_NAMES.items():
        chosen = sorted(
            (curve for curve in series if curve.metric == metric), key=lambda curve: curve not in moved
        )
        if not chosen:
            continue
        traces = [
            _trace(curve, series[curve], colours, changed, unlike)
            | {"meta": {"links": [links[point.run.run_id] for point in series[curve]]}}
            for curve in chosen[:_MAX_SERIES]
        ]
        unit = _AXES[metric][0]
        layout = {
            "height": 300,
            "showlegend": True,
            "xaxis": {"type": "date"},
            "yaxis": {"title": {"text": unit}, "exponentformat": "e", "rangemode": _RANGES[metric]},
            "shapes": _marks(metric, shifts, runs[0].started_at),
        }
        note = (
            "A click opens a run. A diamond is a run whose environment changed. A dashed line starts a shift."
        )
        cut = f" {_MAX_SERIES} of {len(chosen)} series are drawn." * (len(chosen) > _MAX_SERIES)
        yield Chart(title.capitalize(), traces, layout, note * (metric == "latency_s") + cut)
    if changed:
        rows = [[Linked(run_id, links[run_id]), text] for run_id, text in reversed(changed.items())]
        yield Table("What changed from the run before", [Column("Run"), Column("Changes")], rows)


def _trace(
    series: Series,
    points: Sequence[Point],
    colours: dict[str, str],
    changed: dict[str, str],
    unlike: set[str],
) -> dict[str, Any]:
    marked = [point.run.run_id in unlike for point in points]
    return {
        "name": series.subject,
        "mode": "lines+markers",
        "x": [point.run.started_at[:23] for point in points],
        "y": [point.value * _AXES[series.metric][1] for point in points],
        "line": {"color": colours.get(series.subject, BASELINE_COLOUR), "width": 1.5},
        "marker": {
            "symbol": ["diamond" if mark else "circle" for mark in marked],
            "size": [11 if mark else 6 for mark in marked],
            "opacity": 1,
        },
        "hoverinfo": "text",
        "hovertext": [
            f"{series.label}: {value_text(series.metric, point.value)}<br>{point.run.run_id}<br>"
            + changed.get(point.run.run_id, "")[:300].replace("; ", "<br>")
            for point in points
        ],
    }


def _marks(metric: Metric, shifts: Sequence[Shift], since: str) -> list[dict[str, Any]]:
    moves = [move for shift in shifts for move in shift.moves if move.series.metric == metric]
    return [
        {
            "type": "line",
            **dict.fromkeys(("x0", "x1"), move.started_at[:23]),
            **{"yref": "paper", "y0": 0, "y1": 1},
            "line": {"color": LOSS_COLOUR if move.worse else GAIN_COLOUR, "width": 1.5, "dash": "dash"},
        }
        for move in moves
        if move.started_at >= since
    ]
