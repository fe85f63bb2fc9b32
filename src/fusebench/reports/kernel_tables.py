"""The tables of a kernel's report."""

from collections.abc import Sequence
from typing import Any

from fusebench.custom_kernels.comparing import CounterChange, KernelPair
from fusebench.custom_kernels.model import Figure, HotSpot, Launch
from fusebench.render.document import Cell, Column, Table, cut_note, table_of

_US, _PCT, _COUNT, _VALUE = ",.3f", ".1f", ",d", ",.3f"
_FIGURE_COLUMNS = [
    Column("Core"),
    Column("Counter"),
    Column("Unit"),
    *(Column(title, _VALUE) for title in ("Mean", "Min", "Max", "Total")),
    Column("Cores", _COUNT),
]
_TOPIC_NOTES = {
    "Arithmetic": "In a mix kernel the ratios are shares of the task's time; otherwise, of the core's own.",
    "Bandwidth": "Per core, as msprof op gives it: its GB is 2^30 bytes.",
    "Active bandwidth": "While the pipe was working.",
    "Data moved": "A usage rate is the share of that path's peak.",
    "L2 cache": "The mean hit rate is weighted by each core's accesses.",
    "Conflicts": "Shares of the cycles in which the unit was blocked.",
    "Scalar unit": "",
}


def kernels(summaries: Sequence[dict[str, Any]], rows: int | None) -> Table:
    columns = [Column("Kernel"), Column("Kind"), Column("Launches", _COUNT), Column("Blocks", _COUNT)]
    columns += [Column("Duration (us)", _US, bar=len(summaries) > 1), Column("Bound"), Column("Busiest pipe")]
    columns.append(Column("Busy (%)", _PCT))
    cells = [
        [
            kernel["name"],
            kernel["kind"] or ("simulated" if kernel["source"] == "simulator" else None),
            *(kernel[key] for key in ("launches", "block_dim", "duration_us")),
            *((kernel["bound"] or {}).get(key) for key in ("kind", "pipe", "busy_pct")),
        ]
        for kernel in summaries[:rows]
    ]
    median = "The duration is the median of the launches. " * any(
        kernel["launches"] > 1 for kernel in summaries
    )
    return Table("Kernels", columns, cells, median + cut_note(summaries, rows))


def launches(every: Sequence[Launch]) -> Table:
    columns = {
        "name": Column("Kernel"),
        "index": Column("Launch", "d"),
        "source": Column("Source"),
        "info.device_id": Column("Device", "d"),
        "duration_us": Column("Duration (us)", _US),
        "info.block_dim": Column("Block Dim", "d"),
        "info.frequency_mhz": Column("Clock (MHz)", ",.0f"),
    }
    return table_of("Launches", every, columns)


def pipes(launch: Launch) -> Table:
    columns = [Column("Core"), Column("Pipe"), Column("Mean (us)", _US), Column("Max (us)", _US)]
    columns += [Column("Of the core's time (%)", _PCT), Column("Of the task (%)", _PCT, bar=True)]
    rows: list[list[Cell]] = [
        [use.core_kind, use.pipe, use.mean_us, use.max_us, use.of_core_pct, use.of_task_pct]
        for use in launch.pipes
    ]
    return Table("Pipes", columns, rows, "Pipes and cores work side by side, so these do not add up.")


def balance(launch: Launch) -> Table:
    columns = [Column("Core"), Column("Cores", _COUNT)]
    columns += [Column(f"{title} (us)", _US) for title in ("Fastest", "Mean", "Slowest")]
    columns += [Column("Slowest block"), Column("Imbalance (%)", _PCT)]
    rows: list[list[Cell]] = [
        [
            spread.core_kind,
            spread.cores,
            spread.min_us,
            spread.mean_us,
            spread.max_us,
            spread.slowest,
            spread.imbalance_pct,
        ]
        for spread in launch.balance
    ]
    return Table("Balance between blocks", columns, rows, "Imbalance is (slowest - mean) / slowest.")


def _figure(figure: Figure) -> list[Cell]:
    return [
        figure.core_kind,
        figure.name,
        figure.unit,
        figure.mean,
        figure.min,
        figure.max,
        figure.total,
        figure.cores,
    ]


def figures(launch: Launch) -> list[Table]:
    return [
        Table(
            topic,
            _FIGURE_COLUMNS,
            [_figure(figure) for figure in launch.figures if figure.topic == topic],
            note,
        )
        for topic, note in _TOPIC_NOTES.items()
    ]


def all_figures(launch: Launch) -> Table:
    rows = [[figure.topic, *_figure(figure)] for figure in launch.figures]
    return Table("Counters", [Column("Topic"), *_FIGURE_COLUMNS], rows)


def blocks(launch: Launch) -> Table:
    columns = [Column("Block", "d"), Column("Sub-block"), Column("File"), Column("Counter")]
    rows: list[list[Cell]] = [
        [core.block, core.sub_block, file, name, value]
        for core in launch.cores
        for file, counters in core.counters.items()
        for name, value in counters.items()
    ]
    return Table("Blocks", [*columns, Column("Value", ",.6f")], rows, "As the CSV files have them.")


def rooflines(launch: Launch) -> Table:
    columns = [Column("Unit"), Column("Operations", _COUNT), Column("Bytes", _COUNT)]
    titles = ("Operations a byte", "Achieved (Gop/s)", "Compute roof (Gop/s)", "Memory roof (GB/s)")
    rows: list[list[Cell]] = [list(vars(roof).values()) for roof in launch.rooflines]
    note = "Bytes are those between the cores and global memory. Here a GB is 10^9 bytes."
    return Table("Roofline figures", [*columns, *(Column(title, _VALUE) for title in titles)], rows, note)


def instructions(spots: Sequence[HotSpot], detail: bool = True) -> Table:
    columns = [Column("Instruction"), Column("Address"), Column("Pipe"), Column("Calls", _COUNT)]
    columns += [Column("Cycles", _COUNT, bar=True), Column("Time (us)", ",.2f"), *[Column("Detail")] * detail]
    rows: list[list[Cell]] = [
        [
            spot.what,
            spot.address,
            spot.pipe,
            spot.calls,
            spot.cycles,
            spot.time_us,
            *[spot.detail or ""] * detail,
        ]
        for spot in spots
    ]
    note = "Summed over the cores. Instructions overlap, so their cycles do not add up to the duration."
    return Table("Hot instructions", columns, rows, note)


def lines(spots: Sequence[HotSpot]) -> Table:
    columns = [Column("Source line"), Column("Whose"), Column("Instructions", _COUNT)]
    columns += [Column("Cycles", _COUNT, bar=True), Column("Time (us)", ",.2f")]
    rows: list[list[Cell]] = [
        [spot.what, "toolkit" if spot.in_toolkit else "yours", spot.calls, spot.cycles, spot.time_us]
        for spot in spots
    ]
    return Table("Hot source lines", columns, rows, "A line includes what it calls, so rows do not add up.")


def pairs(compared: Sequence[KernelPair]) -> Table:
    columns = [Column("Baseline"), Column("Variant"), Column("Before (us)", _US), Column("After (us)", _US)]
    columns += [Column("Saving (us)", "+,.3f"), Column("Gain (%)", "+.1f")]
    columns += [Column("Bound before"), Column("Bound after")]
    rows: list[list[Cell]] = [
        [
            *(pair.baseline_name, pair.variant_name, pair.baseline_us, pair.variant_us),
            None if pair.delta_us is None else 0.0 - pair.delta_us,
            *(pair.improvement_pct, pair.baseline_bound, pair.variant_bound),
        ]
        for pair in compared
    ]
    return Table(
        "Comparison", columns, rows, "Medians of the launches. There is no interval, and no verdict."
    )


def differences(listed: Sequence[CounterChange]) -> Table:
    columns = [Column("Topic"), Column("What"), Column("Unit"), Column("Baseline", _VALUE)]
    columns += [Column("Variant", _VALUE), Column("Variant less baseline", _VALUE)]
    rows = [list(vars(change).values()) for change in listed]
    return Table("Differences", columns, rows, "Pipes and counters are means over the cores.")


def texts(entries: Sequence[dict[str, Any]], rows: int | None) -> Table:
    columns = [Column("Core"), Column("File"), Column("Lines", _COUNT), Column("First line")]
    cells = [[entry[key] for key in ("core", "file", "lines", "first_line")] for entry in entries[:rows]]
    return Table("Printed text", columns, cells, cut_note(entries, rows))


def tensors(entries: Sequence[dict[str, Any]], rows: int | None) -> Table:
    columns = [Column("File"), Column("Type"), Column("Position"), Column("Shape")]
    columns += [Column("Min", ".6g"), Column("Max", ".6g"), Column("NaN or Inf", _COUNT)]
    keys = ("file", "data_type", "position", "shape", "min", "max", "nan_or_inf")
    cells = [[str(entry[key]) if key == "shape" else entry[key] for key in keys] for entry in entries[:rows]]
    return Table("Dumped tensors", columns, cells, cut_note(entries, rows))


def notes(general: Sequence[str | None], every: Sequence[Launch]) -> Table:
    rows: list[list[Cell]] = [["", note] for note in general if note]
    own = dict.fromkeys(
        (launch.name, note) for launch in every for note in [*launch.warnings, *launch.advice]
    )
    return Table("Notes", [Column("Kernel"), Column("Note")], rows + [list(row) for row in own])


def stacked(title: str, parts: Sequence[tuple[str, int | None, Table]]) -> Table:
    """Make one sheet from the same table of several launches."""
    if not parts:
        return Table(title, [], [])
    numbered = parts[0][1] is not None
    columns = [Column("Kernel"), *[Column("Launch", "d")] * numbered, *parts[0][2].columns]
    rows = [[name, *[index] * numbered, *row] for name, index, table in parts for row in table.rows]
    return Table(title, columns, rows, parts[0][2].note)
