"""The charts of a profile and of a comparison."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from fusebench.profiles.names import shortened
from fusebench.profiles.results import DeviceProfile, Track
from fusebench.render.document import BASELINE_COLOUR, GAIN_COLOUR, LOSS_COLOUR, VARIANT_COLOUR, Chart
from fusebench.render.units import plural

Labelled = Sequence[tuple[str, DeviceProfile]]
_PARTS = (
    ("Computing", "computing_us", VARIANT_COLOUR),
    ("Exposed communication", "exposed_us", "#e8890c"),
    ("Idle", "idle_us", "#b8c2d1"),
)
_LANE_COLOURS = {"Kernels": VARIANT_COLOUR, "Collectives": "#e8890c", "Copies": "#0e9aa7"}
_PATH_COLOURS = {
    "kernel": VARIANT_COLOUR,
    "collective": "#e8890c",
    "copy": "#0e9aa7",
    "host": BASELINE_COLOUR,
    "launch": LOSS_COLOUR,
    "gap": LOSS_COLOUR,
}
BLUES = [[0, "#f4f7fd"], [1, "#1d4ed8"]]
_MAX_STEP_BARS = 24
_PIPE_ROWS = 15
_LARGEST = 8
_AT_THE_RIGHT = {"xref": "paper", "x": 1, "xanchor": "left", "showarrow": False, "font": {"size": 11}}


def _rows_axis(labels: Sequence[str]) -> dict[str, Any]:
    """Make an axis that places rows by number, since two names may be alike. The page shortens them."""
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": [label.removeprefix("void ") for label in labels],
        "autorange": "reversed",
    }


def breakdown(devices: Labelled) -> list[Chart]:
    bars = [
        (label if time.step is None else f"{label}, step {time.step}", time)
        for label, device in devices
        for time in device.step_times
        if not device.started_early
    ]
    if not bars:
        return []
    many = len(bars) > _MAX_STEP_BARS
    labels = [label for label, _ in bars]
    traces = [
        {
            "type": "bar",
            "name": name,
            "marker": {"color": colour},
            "orientation": "v" if many else "h",
            "x" if many else "y": labels,
            "y" if many else "x": [getattr(time, part) for _, time in bars],
        }
        for name, part, colour in _PARTS
    ]
    places, times = {"type": "category", "autorange": True if many else "reversed"}, {"title": {"text": "us"}}
    layout = {
        "barmode": "stack",
        "legend": {"traceorder": "normal"},
        "height": 380 if many else 130 + 34 * len(bars),
        "xaxis": places if many else times,
        "yaxis": times if many else places,
    }
    return [Chart("Where each step went", traces, layout)]


def largest_operators(label: str, device: DeviceProfile) -> list[Chart]:
    ops = device.ops or []
    rows = [(op.name, op.total_us) for op in ops[:_LARGEST]]
    rows += (
        [(plural(len(rest), "other"), sum(op.total_us for op in rest))] if (rest := ops[_LARGEST:]) else []
    )
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [total_us for _, total_us in rows],
        "y": list(range(len(rows))),
        "hovertext": [name for name, _ in rows],
        "hovertemplate": "%{hovertext}<br>Total: %{x:,.1f} us<extra></extra>",
    }
    layout = {
        "height": 90 + 24 * len(rows),
        "xaxis": {"title": {"text": "us, over all steps"}},
        "yaxis": _rows_axis([name for name, _ in rows]),
    }
    return [Chart(f"The largest operators: {label}", [trace], layout)] if rows else []


def heat_map(label: str, device: DeviceProfile) -> list[Chart]:
    if not device.heat:
        return []
    by_step = len(device.heat[0][1]) == len(device.steps) and len(device.steps) > 1
    trace = {
        "type": "heatmap",
        "x": [str(step) for step in device.steps] if by_step else list(range(1, len(device.heat[0][1]) + 1)),
        "z": [row for _, row in device.heat],
        "colorscale": BLUES,
        "zmin": 0,
        "colorbar": {"title": {"text": "us"}},
        "hovertemplate": "%{y}<br>" + ("Step" if by_step else "Slice") + " %{x}: %{z:,.1f} us<extra></extra>",
    }
    layout = {
        "height": 130 + 22 * len(device.heat),
        "xaxis": {
            "title": {"text": "Step" if by_step else "The capture, in equal slices of time"},
            "type": "category",
        },
        "yaxis": _rows_axis([name for name, _ in device.heat]),
    }
    return [Chart(f"Operator heat map: {label}", [trace], layout)]


def pipe_map(label: str, device: DeviceProfile) -> list[Chart]:
    rows = device.pipes_by_type[:_PIPE_ROWS]
    if not rows:
        return []
    trace = {
        "type": "heatmap",
        "x": list(rows[0].ratios),
        "z": [list(row.ratios.values()) for row in rows],
        "zmin": 0,
        "zmax": 1,
        "colorscale": BLUES,
        "texttemplate": "%{z:.0%}",
        "colorbar": {"tickformat": ".0%"},
        "hovertemplate": "%{y}, %{x}: %{z:.1%}<extra></extra>",
    }
    layout = {"height": 130 + 24 * len(rows), "yaxis": _rows_axis([row.name for row in rows])}
    return [
        Chart(
            f"Pipe utilisation: {label}", [trace], layout, "Pipes run side by side, so a row can pass 100%."
        )
    ]


def memory_trend(devices: Labelled) -> list[Chart]:
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": f"{label}: {name}",
            "line": {"shape": "hv", "dash": dash},
            "x": [point[0] for point in device.memory.trend],
            "y": [point[at] for point in device.memory.trend],
        }
        for label, device in devices
        for at, name, dash in ((1, "allocated", "solid"), (2, "reserved", "dot"))
        if device.memory and any(point[at] is not None for point in device.memory.trend)
    ]
    layout = {"xaxis": {"title": {"text": "ms"}}, "yaxis": {"title": {"text": "MB"}, "rangemode": "tozero"}}
    return [Chart("Memory trend", traces, {**layout, "showlegend": True})] if traces else []


def _slices(lane: Track) -> dict[str, Any]:
    """Style a lane's slices. A piece of the critical path has the colour of the lane that it comes from."""
    colour = [_PATH_COLOURS[kind] for kind in lane.kinds] or _LANE_COLOURS.get(lane.name, BASELINE_COLOUR)
    if lane.kinds:
        details = [f"<br>On the path as: {kind}" for kind in lane.kinds]
    else:
        details = [f"<br>Shapes: {shapes}" * bool(shapes) for shapes in lane.shapes or [""] * len(lane.names)]
        # Every other one is paler, or neighbours would look like one.
        colour = [f"{colour}{'a0' * (at % 2)}" for at in range(len(lane.names))]
    return {
        "hovertext": list(map(shortened, lane.names)),
        "customdata": list(zip(lane.durations_us, details, strict=True)),
        "hovertemplate": (
            "%{hovertext}<br>Duration: %{customdata[0]:,.1f} us<br>Start: %{base:,.1f} us"
            "%{customdata[1]}<extra></extra>"
        ),
        "marker": {"color": colour, "line": {"width": 0.4, "color": colour}},
        "unselected": {"marker": {"opacity": 0.2}},
        "meta": {"calls": not lane.kinds},
    }


def timeline(devices: Labelled) -> list[Chart]:
    lanes = [(f"{label}: {lane.name}", lane) for label, device in devices for lane in device.timeline]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "base": lane.starts_us,
            "x": lane.durations_us,
            "y": [at] * len(lane.names),
            "width": 0.7,
            **_slices(lane),
        }
        for at, (_, lane) in enumerate(lanes)
    ]
    layout = {
        "barmode": "overlay",
        "showlegend": False,
        "height": 110 + 38 * len(lanes),
        "xaxis": {"title": {"text": "us from the first call"}},
        "yaxis": {**_rows_axis([label for label, _ in lanes]), "fixedrange": True, "zeroline": False},
    }
    cut = " Cut to the longest calls: the Perfetto file has more." * any(
        device.timeline_cut for _, device in devices
    )
    key = " On the critical path, launches and gaps are red." * any(lane.kinds for _, lane in lanes)
    return (
        [
            Chart(
                "Timeline",
                traces,
                layout,
                f"Drag to zoom (by touch, press Zoom first), double-click to reset.{key}{cut}",
            )
        ]
        if traces
        else []
    )


def waterfall(parts: Sequence[Sequence[Any]], unit: str) -> list[Chart]:
    """Chart the parts of a difference. The totals would dwarf them, so they are only in the note."""
    if len(parts) < 3:
        return []
    (_, before), *deltas, (_, after) = parts
    changes = [(name, -delta) for name, delta in deltas]
    reach = [0, *accumulate(delta for _, delta in changes)]
    room = (max(reach) - min(reach)) * 0.03 or 1
    figures = [f"{saved:+,.1f}" for saved in (*(delta for _, delta in changes), reach[-1])]
    trace = {
        "type": "waterfall",
        "orientation": "h",
        "measure": ["relative"] * len(changes) + ["total"],
        "y": list(range(len(changes) + 1)),
        "x": [delta for _, delta in changes] + [0],
        "hovertext": [
            f"{name}<br>Saving: {saved:+,.1f} {unit}" for name, saved in (*changes, ("In all", reach[-1]))
        ],
        "hoverinfo": "text",
        "increasing": {"marker": {"color": GAIN_COLOUR}},
        "decreasing": {"marker": {"color": LOSS_COLOUR}},
        "totals": {"marker": {"color": VARIANT_COLOUR}},
        "connector": {"line": {"color": "#b8c2d1", "width": 1}},
    }
    layout = {
        "height": 130 + 26 * len(changes),
        # In a column of their own, since beside a bar a figure runs off the page or over the names.
        "annotations": [_AT_THE_RIGHT | {"text": text, "y": at} for at, text in enumerate(figures)],
        "margin": {"r": 8 + 7 * max(map(len, figures))},
        "xaxis": {
            "title": {"text": f"Saving, {unit} (right is better)"},
            "range": [min(reach) - room, max(reach) + room],
        },
        "yaxis": _rows_axis([*(name for name, _ in changes), "Whole difference"]),
    }
    note = f"From {before:,.1f} to {after:,.1f} {unit}. The parts add up to the difference."
    return [Chart("Before and after", [trace], layout, note)]
