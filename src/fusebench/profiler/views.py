"""The views of a `Profiler`, for a terminal and for a notebook."""

import msgspec

from fusebench.profiler.findings import SessionComparison, SessionResult
from fusebench.profiles.names import shortened
from fusebench.profiles.results import DeviceProfile
from fusebench.render.document import Block, Column, Document, Section, Table, Text, cut_note
from fusebench.reports.profile_tables import BRIEF_ROWS, US, remarks, replacements_table

_MB = ",.2f"
_MARKER_ROWS = 30


def report(found: SessionResult) -> Document:
    summary: list[Block] = [Text(_seconds(found.total_s), heading="Total time")]
    if bottleneck := found.bottleneck:
        summary.append(Text(bottleneck.evidence, heading=f"Bottleneck: {bottleneck.kind}"))
    tables = [*_markers(found), *_operators(found, BRIEF_ROWS), *_memory(found, BRIEF_ROWS // 2)]
    sections = [Section("", [*summary, *_remarks(found)]), *(Section("", [table]) for table in tables)]
    if advice := found.recommendations:
        listed = "\n".join(f"{at}. {text}" for at, text in enumerate(advice, 1))
        sections.append(Section("Recommendations", [Text(listed)]))
    return Document(found.name, sections, f"{found.mode} mode")


def operator_summary(found: SessionResult, top: int) -> Document:
    blocks: list[Block] = [*_operators(found, top), *_remarks(found)]
    return Document(found.name, [Section("", blocks or [Text("No torch operator ran.")])])


def memory_summary(found: SessionResult, top: int) -> Document:
    sections = [Section("", [table]) for table in _memory(found, top)]
    if found.mode != "memory":
        sections.append(Section("", [Text('Tensors are recorded only with mode="memory".')]))
    return Document(found.name, sections)


def comparison(difference: SessionComparison) -> Document:
    baseline, variant = difference.baseline, difference.variant
    gain = difference.improvement_pct
    change = f"{abs(gain):.1f}% {'less' if gain >= 0 else 'more'}"
    blocks: list[Block] = [
        Text(
            f"{_seconds(baseline.total_s)}, then {_seconds(variant.total_s)}: {change}.", heading="Total time"
        ),
        Text("One profiled run a side shows where time moved. For a verdict, use `fusebench run`."),
    ]
    if baseline.mode != variant.mode:
        blocks.append(Text(f"The modes ({baseline.mode}, {variant.mode}) differ in their overhead.", "warn"))
    sections = [Section("", blocks)]
    if compared := difference.operators:
        blocks += remarks(compared.gaps, compared.notes)
        columns = [
            Column("Operator"),
            *(Column(title, "g") for title in ("Calls before", "Calls after")),
            *(Column(title, US) for title in ("Before (us)", "After (us)")),
            Column("Delta (us)", "+,.1f", bar=True),
        ]
        rows = [
            [shortened(op.name), op.baseline_count, op.variant_count, op.baseline, op.variant, op.delta]
            for op in compared.op_totals
        ]
        sections.append(
            Section("", [Table("Operators", columns, rows[:BRIEF_ROWS], cut_note(rows, BRIEF_ROWS))])
        )
        if replaced := msgspec.to_builtins(compared.replacements[:3]):
            sections.append(Section("", [replacements_table(replaced, "us")]))
    return Document(f"{variant.name} against {baseline.name}", sections)


def _seconds(seconds: float) -> str:
    return f"{seconds:,.3f} s" if seconds >= 1 else f"{1000 * seconds:.3f} ms"


def _remarks(found: SessionResult) -> list[Block]:
    own: list[Block] = [Text(note, "warn") for note in found.notes]
    return own + (remarks(found.analysis.gaps, found.analysis.notes) if found.analysis else [])


def _where(title: str, found: SessionResult, device: DeviceProfile) -> str:
    return title if len(found.devices) == 1 else f"{title}: {device.label}"


def _markers(found: SessionResult) -> list[Table]:
    if len(found.intervals) < 2:
        return []
    columns = [
        Column("From"),
        Column("To"),
        Column("At (ms)", ",.3f"),
        Column("Took (ms)", ",.3f", bar=True),
        Column("Share", ".1%"),
        Column("Then held (MB)", ",.1f"),
    ]
    rows = [
        (
            interval.label,
            interval.until,
            1000 * interval.start_s,
            1000 * interval.duration_s,
            interval.share,
            interval.rss_mb,
        )
        for interval in found.intervals[:_MARKER_ROWS]
    ]
    return [Table("Markers", columns, rows, cut_note(found.intervals, _MARKER_ROWS))]


def _operators(found: SessionResult, top: int) -> list[Table]:
    columns = [
        Column("Operator"),
        Column("Calls", ",d"),
        Column("Total (us)", US, bar=True),
        Column("Mean (us)", US),
        Column("Share", ".1%"),
    ]
    return [
        Table(
            _where(
                "Operators by self time" if device.kind == "host" else "Kernels by device time", found, device
            ),
            columns,
            [[shortened(op.name), op.count, op.total_us, op.mean_us, op.share] for op in device.ops[:top]],
            cut_note(device.ops, top),
        )
        for device in found.devices
        if device.ops
    ]


def _memory(found: SessionResult, top: int) -> list[Table]:
    columns = [Column(title, ",.1f") for title in ("At the start", "Peak", "At the end")]
    tables = [Table("Host memory of the process (MB)", columns, [found.rss_mb])]
    if found.tensors:
        titles = ("Weights", "Inputs", "Activations", "Outputs", "Peak of new tensors")
        rows = [
            [
                sizes.place,
                sizes.weights_mb,
                sizes.inputs_mb,
                sizes.activations_mb,
                sizes.outputs_mb,
                sizes.peak_mb,
            ]
            for sizes in found.tensors
        ]
        note = "Activations are the most that one module call allocated at once, its output included."
        tables.append(
            Table("Tensors (MB)", [Column("Where"), *(Column(title, _MB) for title in titles)], rows, note)
        )
    for device in found.devices:
        if not (memory := device.memory):
            continue
        if device.kind != "host":
            peaks = [Column("Peak allocated", _MB), Column("Peak reserved", _MB)]
            title = _where("Device memory (MB)", found, device)
            tables.append(Table(title, peaks, [[memory.peak_allocated_mb, memory.peak_reserved_mb]]))
        columns = [
            Column("Operator"),
            Column("Count", ",d"),
            Column("In all", _MB, bar=True),
            Column("Largest", _MB),
        ]
        rows = [
            [shortened(row.name), row.count, row.total_mb, row.largest_mb] for row in memory.by_operator[:top]
        ]
        tables.append(
            Table(_where("Allocations (MB)", found, device), columns, rows, cut_note(memory.by_operator, top))
        )
    return tables
