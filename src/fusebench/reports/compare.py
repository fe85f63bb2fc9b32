"""The views of a comparison of two profiles."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from fusebench import runs
from fusebench.profiles import results
from fusebench.profiles.json_summary import comparison_summary
from fusebench.profiles.results import Change, DeviceProfile, ProfileComparison
from fusebench.render.document import (
    Block,
    Column,
    Document,
    Link,
    Section,
    Table,
    Text,
    filled,
    next_step,
    table_of,
)
from fusebench.render.html import write_html
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import profile_charts as charts
from fusebench.reports import profile_tables as shared
from fusebench.reports import unfinished
from fusebench.reports.analyze import advice_text
from fusebench.reports.outcome import Outcome

# Each table's title, and those of its name and detail columns.
_TITLES = {
    "overall": ("Overall", "Part", ""),
    "path": ("Critical path", "Part", ""),
    "classes": ("Computing by class", "Class", ""),
    "ops": ("Operators by type", "Operator", ""),
    "kernel_names": ("Kernels by name", "Kernel", ""),
    "shapes": ("By type and shape", "Operator", "Input shapes"),
    "cores": ("By core", "Core", ""),
    "operators_device": ("Framework ops, device total", "Operator", ""),
    "operators_host": ("Framework ops, host self", "Operator", ""),
    "modules_device": ("Modules, device total", "Module", ""),
    "modules_device_self": ("Modules, device self", "Module", ""),
    "modules_host": ("Modules, host total", "Module", ""),
    "collectives": ("Communication", "Collective", ""),
    "traffic": ("Waiting and transit", "Collective", "Part"),
    "copies": ("Copies", "Copy", ""),
    "memory_peaks": ("Peak memory", "Memory", "Where"),
    "allocations": ("Allocations by operator", "Operator", ""),
    "api": ("Runtime API, total", "Call", ""),
    "api_self": ("Runtime API, self", "Call", ""),
}
_PAGE = {
    "Operators": ("ops", "kernel_names", "shapes"),
    "Framework": ("operators_device", "operators_host", "modules_device", "modules_host", "api"),
    "Communication": ("collectives", "traffic", "copies"),
}
_NO_TIMES = "A side has neither step times nor a whole table of kernels."
_ONE_CAPTURE = " One capture a side shows where time moved, not whether it would again."
_NEXT = next_step("For a verdict, time both sides in turns and check their outputs with `fusebench run`.")


def _unit(comparison: ProfileComparison, key: str = "") -> str:
    if key == "memory_peaks":
        return "MB"
    return ("MB" if key == "allocations" else "us") + " a step" * comparison.per_step


def _changes(titles: tuple[str, str, str], rows: list[Change], note: str, means: bool = False) -> Table:
    title, name, detail = titles
    count_format = shared.count_format(
        count for row in rows for count in (row.baseline_count, row.variant_count)
    )
    columns = {
        "name": Column(name, operator=name in ("Operator", "Kernel", "Collective")),
        "detail": Column(detail),
        "baseline_count": Column("Calls before", count_format),
        "variant_count": Column("Calls after", count_format),
        "baseline": Column("Baseline", shared.US),
        "variant": Column("Variant", shared.US),
        "saving": Column("Saving", "+,.1f", bar=True),
        "gain_pct": Column("Gain %", "+,.1f"),
    }
    if means:
        columns["baseline_mean"] = Column("A call before", shared.US)
        columns["variant_mean"] = Column("A call after", shared.US)
    if not any(row.detail for row in rows):
        del columns["detail"]
    if all(row.baseline_count is None and row.variant_count is None for row in rows):
        del columns["baseline_count"], columns["variant_count"]
    return table_of(title, rows, columns, note)


def _tables(comparison: ProfileComparison) -> dict[str, Table]:
    tables = {
        key: _changes(
            titles,
            comparison.tables[key],
            f"In {_unit(comparison, key)}.",
            # Captures without steps may hold different amounts of work.
            means=key == "ops" and not comparison.per_step,
        )
        for key, titles in _TITLES.items()
        if key in comparison.tables
    }
    if comparison.phases:
        phases = _changes(
            ("Steps by phase", "Phase", "Requests"), comparison.phases, "Wall time, in us a step."
        )
        columns = [replace(column, title=column.title.replace("Calls", "Steps")) for column in phases.columns]
        tables["phases"] = replace(phases, columns=columns)
    if "overall" in tables:
        note = (
            f"In {_unit(comparison)}. Computing, exposed communication and free add up to the step, "
            "which runs from its first task to its last."
        )
        tables["overall"] = replace(tables["overall"], note=note)
    return tables


def _replacements(comparison: ProfileComparison) -> Table:
    return shared.replacements_table(msgspec.to_builtins(comparison.replacements), _unit(comparison))


def _devices(comparison: ProfileComparison, each: int | None = None) -> list[tuple[str, DeviceProfile]]:
    return [
        (role if len(side.devices) == 1 else f"{role} {device.label}", device)
        for role, side in (("baseline", comparison.baseline), ("variant", comparison.variant))
        for device in side.devices[:each]
    ]


def _headline(comparison: ProfileComparison) -> list[Block]:
    before, after = comparison.walls
    if before and after and before.mean_us:
        gain = 1 - after.mean_us / before.mean_us
        how = f"{abs(gain):.1%} {'less' if gain > 0 else 'more'}" if round(gain, 3) else "the same"
        text = f"{before.mean_us:,.1f} us before and {after.mean_us:,.1f} us after, by the wall clock: {how}."
        spread = before.min_us and after.min_us
        phase = comparison.baseline.devices[0].phase
        return [
            Text(text + _ONE_CAPTURE * (not spread), heading=f"Step time: {phase}" if phase else "Step time")
        ]
    if not comparison.waterfall:
        return [
            Text(comparison.not_compared or _NO_TIMES, "warn", "These captures do not show which is faster")
        ]
    what = "From the first task to the last" if "overall" in comparison.tables else "Operator time"
    text = (
        f"{comparison.waterfall[0][1]:,.1f} before, "
        f"{comparison.waterfall[-1][1]:,.1f} after ({_unit(comparison)})."
    )
    return [Text(text + _ONE_CAPTURE, heading=what)]


def document(comparison: ProfileComparison, brief: bool = False) -> Document:
    tables = _tables(comparison)

    def shown(*keys: str) -> list[Block]:
        count = shared.BRIEF_ROWS if brief else None
        return [shared.first_rows(tables[key], count) for key in keys if key in tables]

    replaced = _replacements(comparison)
    became = filled([replace(replaced, rows=replaced.rows[: 5 if brief else None])])
    picture: list[Block] = (
        [] if brief else [_NEXT, *charts.waterfall(comparison.waterfall, _unit(comparison))]
    )
    top = [*_headline(comparison), *shared.remarks(comparison.gaps, []), *picture]
    top += [
        *(Text(note) for note in comparison.notes if note != comparison.not_compared),
        *shown("phases", "overall"),
    ]
    steps = " and ".join(
        str(count or "unmarked") for count in (comparison.baseline_steps, comparison.variant_steps)
    )
    subtitle = f"{comparison.baseline.source} against {comparison.variant.source}; steps: {steps}"
    if brief:
        alike = any(row.delta is not None for row in comparison.tables.get("ops", []))
        main = shown("ops") if alike else shown("classes", "operators_device") or shown("ops")
        return Document("Profile comparison", [Section("", [*top, *main, *became])], subtitle)
    first, every = _devices(comparison, 1), _devices(comparison)
    calls = shared.largest_calls(every)
    overview: list[Block] = [*became, *charts.breakdown(every)]
    sections: dict[str, Sequence[Block]] = {
        "Summary": [*top, *overview, *shown("path", "classes")],
        **{title: shown(*keys) for title, keys in _PAGE.items()},
        "Memory": [*shown("memory_peaks"), *charts.memory_trend(first), *shown("allocations")],
        "Heat and pipes": [
            chart for draw in (charts.heat_map, charts.pipe_map) for side in first for chart in draw(*side)
        ],
        "Advice for the variant": [advice_text(advice) for advice in comparison.variant.devices[0].advice],
        "Timeline": [
            *charts.timeline(first),
            *filled([calls]),
            *shared.trace_links(every),
            Link("Workbook", runs.XLSX),
        ],
    }
    return Document(
        "Profile comparison",
        [Section(title, blocks) for title, blocks in sections.items() if blocks],
        subtitle,
    )


def sheets(comparison: ProfileComparison) -> list[Table]:
    tables = list(_tables(comparison).values())
    cut = comparison.aligned_call_count > len(comparison.aligned_calls)
    note = "The calls of a typical step in order, in us." + (
        f" Cut to the {len(comparison.aligned_calls):,} largest of {comparison.aligned_call_count:,}." * cut
    )
    ends = comparison.waterfall
    parts = Table(
        "Waterfall",
        [Column("Part"), Column(f"Time or saving, {_unit(comparison)}", shared.US)],
        [*ends[:1], *((name, 0.0 - delta) for name, delta in ends[1:-1]), *ends[1:][-1:]],
        "The first row less the savings below it is the last.",
    )
    every = [
        *tables[:1],
        *shared.remarks_sheet(comparison.gaps, comparison.notes),
        parts,
        _replacements(comparison),
        *tables[1:],
        _changes(
            ("Call by call" + " (cut)" * cut, "Operator", "Input shapes"), comparison.aligned_calls, note
        ),
        shared.largest_calls(_devices(comparison)),
    ]
    return filled(every)


def outcome(run_dir: Path) -> Outcome:
    if not (comparison := results.load(ProfileComparison, run_dir / results.COMPARISON)):
        return unfinished.outcome(run_dir)
    summary = {"run_dir": str(run_dir), **comparison_summary(comparison)}
    return Outcome(summary, shared.with_location(document(comparison, brief=True), run_dir))


def write_reports(run_dir: Path) -> None:
    if comparison := results.load(ProfileComparison, run_dir / results.COMPARISON):
        write_html(document(comparison), run_dir / runs.HTML)
        write_xlsx(sheets(comparison), run_dir / runs.XLSX)
