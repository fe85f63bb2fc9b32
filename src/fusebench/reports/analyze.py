"""The views of one profile."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fusebench import runs
from fusebench.profiles import results
from fusebench.profiles.json_summary import analysis_summary as summary
from fusebench.profiles.results import Advice, Analysis, DeviceProfile, HostTotal, Total
from fusebench.render.document import (
    Block,
    Cell,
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
from fusebench.render.units import plural
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import profile_charts as charts
from fusebench.reports import profile_ranks as ranks
from fusebench.reports import profile_tables as shared
from fusebench.reports import unfinished
from fusebench.reports.outcome import Outcome
from fusebench.reports.profile_path import path_tables
from fusebench.reports.profile_tables import US

__all__ = ["document", "outcome", "sheets", "summary", "write_reports"]

_DEVICES_ON_PAGE = 4
_BRIEF_ADVICE = 3
_LISTED_STEPS = 8
_COUNT = Column("Calls", ",d")
_PARTS = {
    "wall_us": "Wall time",
    "computing_us": "Computing",
    "exposed_us": "Exposed communication",
    "idle_us": "Idle",
    "total_us": "First task to last",
    "free_us": "Free between tasks",
    "overlapped_us": "Overlapped communication",
    "preparing_us": "Preparing",
}


def _totals(title: str, rows: Sequence[Total] | None, name: str, detail: str = "", note: str = "") -> Table:
    columns = {
        "name": Column(name, operator=name in ("Operator", "Collective")),
        **({"detail": Column(detail)} if detail else {}),
        "count": _COUNT,
        "total_us": Column("Total (us)", US, bar=True),
        "share": Column("Share", ".1%"),
        "mean_us": Column("Mean (us)", US),
        "max_us": Column("Longest (us)", US),
    }
    return table_of(title, rows or (), columns, note)


def _host(title: str, rows: Sequence[HostTotal], name: str) -> Table:
    columns = {
        "name": Column(name, operator=name == "Operator"),
        "count": _COUNT,
        "self_us": Column("Host self (us)", US, bar=True),
        "total_us": Column("Host total (us)", US),
        "device_self_us": Column("Device self (us)", US),
        "device_total_us": Column("Device total (us)", US),
    }
    return table_of(title, rows, columns, "A total includes the calls within; only self times add up.")


def _steps_text(device: DeviceProfile, count: int) -> str:
    return plural(count, f"{device.phase} step" if device.phase else "step")


def _phases(device: DeviceProfile) -> Table:
    parts = ("wall_us", "computing_us", "exposed_us", "idle_us")
    columns = [
        Column("Phase"),
        Column("Steps", ",d"),
        Column("Requests", US),
        *(Column(f"{_PARTS[part]} (us)", US) for part in parts),
        Column("Bottleneck"),
        Column("Step numbers"),
    ]
    rows: list[list[Cell]] = [
        [
            phase.name,
            len(phase.steps),
            phase.batch,
            *(getattr(phase, part) for part in parts),
            phase.bottleneck,
            ", ".join(map(str, phase.steps[:_LISTED_STEPS])) + ", …" * (len(phase.steps) > _LISTED_STEPS),
        ]
        for phase in device.phases
    ]
    return Table("Steps by phase", columns, rows, "The mean step of each phase.")


def _breakdown(device: DeviceProfile) -> Table:
    time, count = device.all_steps, device.step_count or 1
    assert time
    parts = {
        "Computing": time.computing_us,
        "Exposed communication": time.exposed_us if device.kind != "host" or time.exposed_us else None,
        "Idle": time.idle_us,
        "Whole step": time.whole_us,
        "Overlapped communication": time.overlapped_us if device.kind != "host" else None,
        "From the first task to the last": time.total_us if time.wall_us and device.kind != "host" else None,
    }
    rows = [(name, us / count) for name, us in parts.items() if us is not None]
    steps = (
        f"The mean of {_steps_text(device, count)}."
        if device.step_count
        else "Over the capture, which marks no steps."
    )
    note = f"{steps} The rows above the whole step add up to it."
    return Table("Where the time went", [Column("Part"), Column("Time (us)", US, bar=True)], rows, note)


def _tables(device: DeviceProfile, threshold_us: float | None) -> dict[str, Table]:
    memory = device.memory
    pipes = device.pipes_by_core + device.pipes_by_type
    pipe_columns = [Column(pipe, ".0%") for pipe in (pipes[0].ratios if pipes else ())]
    ops_title = "Operators by self time" if device.kind == "host" else f"Operators by {device.op_key}"
    advice = {
        "title": Column("Finding"),
        "at_stake_us": Column("At stake (us)", US, bar=True),
        "max_gain_us": Column("Most gained (us)", US),
        "max_gain_pct": Column("Of the time (%)", ".1f"),
        "evidence": Column("Evidence"),
        "change": Column("What to change"),
    }
    traffic = {
        "name": Column("Collective"),
        "link": Column("Link"),
        "wait_us": Column("Waiting (us)", US),
        "transit_us": Column("Transit (us)", US),
        "idle_us": Column("Idle (us)", US),
        "total_us": Column("Total (us)", US),
        "size_mb": Column("Size (MB)", US),
        "gb_per_s": Column("GB/s", US),
    }
    peaks = {
        "peak_allocated_mb": Column("Peak allocated (MB)", US),
        "peak_reserved_mb": Column("Peak reserved (MB)", US),
        "peak_process_mb": Column("Peak of the process (MB)", US),
        "growth_mb_per_step": Column("Growth a step (MB)", "+,.1f"),
    }
    allocated = {
        "name": shared.OPERATOR,
        "count": Column("Allocations", ",d"),
        "total_mb": Column("Total (MB)", US, bar=True),
        "largest_mb": Column("Largest (MB)", US),
    }
    ranges = {
        "name": Column("Range"),
        "count": _COUNT,
        "host_us": Column("Host (us)", US),
        "kernel_us": Column("Kernels launched (us)", US),
    }
    step_columns = {
        "step": Column("Step", "d"),
        **{part: Column(f"{name} (us)", US) for part, name in _PARTS.items()},
    }
    return {
        "advice": table_of(
            "Advice",
            device.advice,
            advice,
            "Gains are upper bounds on the critical path, and do not overlap.",
        ),
        "phases": _phases(device),
        "steps": table_of(
            "Steps",
            device.step_times,
            step_columns,
            "Free is the vendor's figure, from the first task to the last. Idle covers the whole wall time.",
        ),
        **path_tables(device.critical_path),
        "ops": _totals(ops_title, device.ops, "Operator"),
        "classes": _totals("By class", device.by_class, "Class"),
        "cores": _totals("By core", device.by_core, "Core"),
        "shapes": _totals("By type and shape", device.by_shape, "Operator", "Input shapes"),
        "slow": _totals(
            "Over the threshold",
            device.over_threshold,
            "Operator",
            "Input shapes",
            f"Calls of {threshold_us or 0:,g} us or more.",
        ),
        "fusions": Table(
            "Worth fusing",
            [
                Column("What"),
                Column("Sequence"),
                Column("Times", ",d"),
                Column("Total (us)", US),
                Column("Most gained (us)", US, bar=True),
            ],
            [
                (row.name, shared.sequence_text(row.sequence), row.count, row.total_us, row.gain_us)
                for row in device.fusions
            ],
            "The gain is a sequence's time less that of its longest call.",
        ),
        "pipes": Table(
            "Pipe utilisation",
            [Column("Core or operator"), Column("Time (us)", US), *pipe_columns],
            [(row.name, row.total_us, *row.ratios.values()) for row in pipes],
            "Weighted by duration, over the kernels that have counters.",
        ),
        "collectives": _totals("Collectives", device.collectives, "Collective"),
        "traffic": table_of(
            "Waiting and transit",
            device.traffic,
            traffic,
            "Waiting, transit and idle add up to the total. Links send side by side, and SDMA restates "
            "those within a host, such as HCCS.",
        ),
        "copies": _totals("Copies", device.copies, "Copy"),
        "operators": _host("Host operators", device.operators, "Operator"),
        "modules": _host("Modules", device.modules, "Module"),
        "api": table_of(
            "Runtime API",
            device.api,
            {
                "name": Column("Call"),
                "count": _COUNT,
                "self_us": Column("Self (us)", US),
                "total_us": Column("Total (us)", US, bar=True),
            },
        ),
        "ranges": table_of("Ranges", device.ranges, ranges),
        "peaks": table_of("Memory", [memory] if memory else [], peaks),
        "allocated": table_of("Allocations by operator", memory.by_operator if memory else [], allocated),
        "largest": Table(
            "Largest allocations",
            [Column("Operator"), Column("Size (MB)", US, bar=True)],
            memory.largest if memory else [],
        ),
    }


def _overview(analysis: Analysis) -> Table:
    parts = ("computing_us", "exposed_us", "idle_us")
    columns = [
        Column("Where"),
        Column("Steps", "d"),
        Column("Wall time a step (us)", US),
        Column("Kernels", ",d"),
        Column("Kernel time (us)", US),
        *(Column(f"{_PARTS[part]} (us)", US) for part in parts),
        Column("Bottleneck"),
    ]
    rows: list[list[Cell]] = [
        [
            device.label,
            device.step_count,
            device.step_wall_us,
            device.kernel_count,
            device.kernel_total_us,
            *(getattr(device.all_steps, part, None) for part in parts),
            device.bottleneck.kind if device.bottleneck else None,
        ]
        for device in analysis.devices
    ]
    return Table("Summary", columns, rows, "Other times are sums over the steps.")


def _headline(analysis: Analysis) -> list[Block]:
    if (wall_us := analysis.step_wall_us) is None:
        return []
    slowest = next(device for device in analysis.devices if device.step_wall_us == wall_us)
    where = f" on the slowest, {slowest.label}" * (len(analysis.devices) > 1)
    steps = _steps_text(slowest, len(slowest.walls_us))
    text = f"{wall_us:,.1f} us by the wall clock{where}: the mean of {steps}."
    return [Text(text, heading="Step time")]


def advice_text(advice: Advice) -> Text:
    gain = "" if advice.max_gain_us is None else f" At most {advice.max_gain_us:,.0f} us to gain"
    gain += "." * bool(gain) if advice.max_gain_pct is None else f" ({advice.max_gain_pct:.1f}% of the time)."
    return Text(f"{advice.evidence}{gain}\n{advice.change}", heading=advice.title, is_advice=True)


def _device_sections(analysis: Analysis, device: DeviceProfile, brief: bool) -> list[Section]:
    tables, label = _tables(device, analysis.threshold_us), device.label

    def shown(*keys: str) -> list[Block]:
        count = shared.BRIEF_ROWS if brief else None
        return [shared.first_rows(tables[key], count) for key in keys if tables[key].rows]

    top: list[Block] = []
    if device.bottleneck:
        top.append(Text(device.bottleneck.evidence, heading=f"Bottleneck: {device.bottleneck.kind}"))
    times = [*([_breakdown(device)] if device.all_steps else []), *shown("phases")]
    if brief:
        main = shown("ops", "collectives", "peaks") or shown("operators", "api", "allocated")
        parts: dict[str, Sequence[Block]] = {
            label: [*top, *times, *main],
            "Advice": [advice_text(advice) for advice in device.advice[:_BRIEF_ADVICE]],
        }
        return [Section(title, blocks) for title, blocks in parts.items() if blocks]
    timed = [advice_text(advice) for advice in device.advice if advice.at_stake_us is not None]
    rest = [advice for advice in device.advice if advice.at_stake_us is None]
    untimed = table_of(
        "Without a figure", rest, {"evidence": Column("Finding"), "change": Column("What to change")}
    )
    calls = [shared.largest_calls([(label, device)]).without("Where")] if device.largest_calls else []
    fusions = shown("fusions")
    parts = {
        "Step": [*times, *charts.breakdown([(label, device)])]
        if len(analysis.devices) == 1
        else [*top, *times],
        "Critical path": shown("path", "on_path"),
        "Advice": [*timed, *[untimed] * bool(rest), *fusions],
        "Operators": [
            *shown("ops"),
            *charts.heat_map(label, device),
            *shown("shapes", "slow", "classes", "cores"),
            *charts.pipe_map(label, device),
        ],
        "Communication": shown("collectives", "traffic", "copies"),
        "Host": shown(*["operators"] * (device.kind != "host"), "modules", "api", "ranges"),
        "Memory": [*shown("peaks"), *charts.memory_trend([(label, device)]), *shown("allocated")],
        "Timeline": [*charts.timeline([(label, device)]), *calls, *shared.trace_links([(label, device)])],
    }
    group = label * (len(analysis.devices) > 1)
    suffix = f": {group}" * bool(group)
    return [Section(title + suffix, blocks, group) for title, blocks in parts.items() if blocks]


def _picture(analysis: Analysis) -> list[Block]:
    labelled = [(device.label, device) for device in analysis.devices]
    if len(labelled) > 1 and (steps := charts.breakdown(labelled)):
        return [*_first_advice(analysis), *steps]
    label, device = next((entry for entry in labelled if entry[1].ops), labelled[0])
    found = device.bottleneck
    cause = [Text(found.evidence, heading=f"Bottleneck: {found.kind}")] if found else []
    return [*cause, *_first_advice(analysis), *charts.largest_operators(label, device)]


def _first_advice(analysis: Analysis) -> list[Text]:
    if analysis.slow_rank:
        return [next_step(f"Begin with {analysis.slow_rank.label}, since the others wait for it.")]
    advice = [
        advice for device in analysis.devices if not device.started_early for advice in device.advice[:1]
    ]
    if first := max(advice, key=lambda advice: advice.max_gain_us or 0, default=None):
        return [next_step(f"{first.title}. {first.change}")]
    return [next_step("No rule found anything to change. Begin with the largest operators.")]


def _between_ranks(analysis: Analysis) -> list[Block]:
    late, links = filled([ranks.collectives_table(analysis)]), filled([ranks.links_table(analysis)])
    return [*late, *ranks.bandwidth_maps(analysis), *links]


def document(analysis: Analysis, brief: bool = False) -> Document:
    """Lay out the report. Of many ranks, only the slow one and the first few are shown in detail."""
    slow, many = analysis.slow_rank, len(analysis.devices) > 1
    top = [*_headline(analysis), *shared.remarks(analysis.gaps, [])]
    if slow:
        top.append(Text(slow.evidence, "warn", f"Slow: {slow.label}"))
    if not brief:
        top += _picture(analysis)
    top += [*ranks.findings(analysis), *map(Text, analysis.notes)]
    if many:
        top.append(_overview(analysis))
    ordered = sorted(
        analysis.devices,
        key=lambda device: (device.ops is None, device.started_early, not slow or device.label != slow.label),
    )
    detailed = ordered[: 1 if brief else _DEVICES_ON_PAGE]
    if not brief:
        if len(detailed) < len(ordered):
            top.append(
                Text(
                    f"{len(detailed)} of {len(ordered)} are shown below. "
                    "The workbook has all; ranks (--rank) picks one."
                )
            )
        top.append(Link("Workbook", runs.XLSX))
    sections = [Section("" if brief else "Summary", top)] if top else []
    if not brief and (between := _between_ranks(analysis)):
        sections.append(Section("Between ranks", between))
    sections += [section for device in detailed for section in _device_sections(analysis, device, brief)]
    return Document("Profile analysis", sections, analysis.source)


def sheets(analysis: Analysis) -> list[Table]:
    """List the sheets from summary to detail. Each has all ranks, told apart by its first column."""
    each = [(device.label, _tables(device, analysis.threshold_us)) for device in analysis.devices]
    merged = []
    for key in each[0][1]:
        present = [(label, tables[key]) for label, tables in each if tables[key].rows]
        if present and len(each) > 1:
            rows = [(label, *row) for label, table in present for row in table.rows]
            merged.append(
                replace(present[0][1], columns=[Column("Where"), *present[0][1].columns], rows=rows)
            )
        elif present:
            merged.append(present[0][1])
    slow = [f"Slow: {analysis.slow_rank.label}. {analysis.slow_rank.evidence}"] if analysis.slow_rank else []
    calls = shared.largest_calls([(device.label, device) for device in analysis.devices])
    notes = shared.remarks_sheet(analysis.gaps, slow + analysis.notes)
    rest = ranks.collectives_table(analysis), ranks.links_table(analysis), calls
    return [_overview(analysis), *notes, *merged, *filled(rest)]


def outcome(run_dir: Path) -> Outcome:
    if not (analysis := results.load(Analysis, run_dir / results.ANALYSIS)):
        return unfinished.outcome(run_dir)
    brief = shared.with_location(document(analysis, brief=True), run_dir)
    return Outcome({"run_dir": str(run_dir), **summary(analysis)}, brief)


def write_reports(run_dir: Path) -> None:
    if analysis := results.load(Analysis, run_dir / results.ANALYSIS):
        write_html(document(analysis), run_dir / runs.HTML)
        write_xlsx(sheets(analysis), run_dir / runs.XLSX)
