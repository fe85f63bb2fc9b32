"""The charts of a kernel's report. Each function returns none where the profile lacks what it needs."""

from collections.abc import Sequence
from typing import Any

from fusebench.custom_kernels.comparing import KernelPair
from fusebench.custom_kernels.device_summary import PIPES
from fusebench.custom_kernels.model import Launch
from fusebench.render.document import BASELINE_COLOUR, VARIANT_COLOUR, Chart

_HEAT = [[0, "#f1f5fb"], [0.5, "#7da7f5"], [1, "#12337d"]]
_UNIT_COLOURS = {"cube": VARIANT_COLOUR, "vector": "#e8890c", "core": VARIANT_COLOUR}
# From the farthest from the compute units to the nearest.
_LEVELS = ("main_mem", "gm_to", "ub_to_gm", "l1_", "l0a", "l0b", "l0c", "ub_")
_BLOCK_AXIS = {"type": "category", "title": {"text": "Block"}, "showgrid": False}


def _heat_map(title: str, launch: Launch, columns: Sequence[str], unit: str, note: str) -> list[Chart]:
    cores = [core for core in launch.cores if any(core.value(column) is not None for column in columns)]
    if not cores:
        return []
    trace: dict[str, Any] = {
        "type": "heatmap",
        "x": [core.label for core in cores],
        "y": [column.partition("(")[0].removesuffix("_time") for column in columns],
        "z": [[core.value(column) for core in cores] for column in columns],
        "zmin": 0,
        "colorscale": _HEAT,
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "colorbar": {"title": {"text": unit}, "thickness": 12},
        "hovertemplate": f"block %{{x}}<br>%{{y}}: %{{z:,.3f}} {unit}<extra></extra>",
    }
    if len(cores) <= 24 and all(value is not None for row in trace["z"] for value in row):
        trace["texttemplate"] = "%{z:,.2f}" if len(cores) <= 12 else "%{z:,.1f}"
    axis = {"autorange": "reversed", "showgrid": False}
    return [
        Chart(title, [trace], {"height": 130 + 28 * len(columns), "xaxis": _BLOCK_AXIS, "yaxis": axis}, note)
    ]


def pipe_shares(launch: Launch) -> list[Chart]:
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [use.mean_us for use in launch.pipes],
        "y": [f"{use.core_kind} {use.pipe}" for use in launch.pipes],
    }
    layout = {
        "height": 90 + 24 * len(launch.pipes),
        "xaxis": {"title": {"text": "Mean busy time (us)"}},
        "yaxis": {"type": "category", "autorange": "reversed"},
    }
    return [Chart("How busy each pipe is", [trace], layout)] if launch.pipes else []


def pipe_map(launch: Launch) -> list[Chart]:
    used = [pipe for pipe in PIPES if any(use.pipe == pipe for use in launch.pipes)]
    return _heat_map(
        "Busy time of each pipe, by block", launch, [f"{pipe}_time(us)" for pipe in used], "us", ""
    )


def bandwidth_map(launch: Launch) -> list[Chart]:
    def level(name: str) -> int:
        return next((at for at, start in enumerate(_LEVELS) if name.startswith(start)), len(_LEVELS))

    names = sorted(
        dict.fromkeys(figure.name for figure in launch.figures if figure.topic == "Bandwidth"), key=level
    )
    note = "From main memory at the top to the core's own buffers."
    return _heat_map("Memory bandwidth at each level, by block", launch, names, "GB/s", note)


def block_times(launch: Launch) -> list[Chart]:
    cores = [core for core in launch.cores if core.time_us is not None]
    if len(cores) < 2:
        return []
    trace = {
        "type": "bar",
        "x": [core.label for core in cores],
        "y": [core.time_us for core in cores],
        "marker": {"color": [_UNIT_COLOURS[core.kind] for core in cores]},
    }
    layout = {"height": 260, "xaxis": _BLOCK_AXIS, "yaxis": {"title": {"text": "us"}}}
    return [Chart("Time of each block", [trace], layout)]


def roofline(launch: Launch) -> list[Chart]:
    traces: list[dict[str, Any]] = []
    for unit in launch.rooflines:
        colour = {"color": _UNIT_COLOURS[unit.unit]}
        point = {"x": [unit.ops_per_byte], "y": [unit.achieved_gops], "name": f"{unit.unit}: this kernel"}
        traces.append({**point, "mode": "markers", "marker": {**colour, "size": 12}})
        peak, slope = unit.compute_roof_gops, unit.memory_roof_gb_s
        if peak and slope:
            left, right = min(peak / slope, unit.ops_per_byte) / 10, max(peak / slope, unit.ops_per_byte) * 10
            roof = {"x": [left, peak / slope, right], "y": [left * slope, peak, peak]}
            traces.append({**roof, "name": f"{unit.unit}: roof", "mode": "lines", "line": colour})
    layout = {
        "xaxis": {"type": "log", "dtick": 1, "title": {"text": "Operations a byte of global memory"}},
        "yaxis": {"type": "log", "dtick": 1, "title": {"text": "Gop/s"}},
    }
    note = (
        "The roofs are for the cores that this launch used: the flat one if the unit never idled, the "
        "sloping one if its busiest path to global memory ran at its peak."
    )
    return [Chart("Roofline", traces, layout, note)] if traces else []


def timeline(launch: Launch) -> list[Chart]:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "y": [f"{lane.core} {lane.pipe}"] * len(lane.slices),
            "base": [start for start, _, _ in lane.slices],
            "x": [length for _, length, _ in lane.slices],
            "hovertext": [
                f"{name}<br>Duration: {length:.3f} us<br>Start: {start:.3f} us"
                for start, length, name in lane.slices
            ],
            "hoverinfo": "text",
            "marker": {"line": {"width": 0.3, "color": "#1c2430"}},
        }
        for lane in launch.timeline
    ]
    layout = {
        "height": 110 + 30 * len(traces),
        "barmode": "overlay",
        "showlegend": False,
        "xaxis": {"title": {"text": "Simulated time (us)"}},
        "yaxis": {"autorange": "reversed"},
    }
    note = "The slowest cores, at most three, with waits included. Drag to zoom."
    return [Chart("Pipeline timeline", traces, layout, note)] if traces else []


def pipes_compared(pair: KernelPair) -> list[Chart]:
    pipes = [change for change in pair.differences if change.topic == "Pipes"]
    traces = [
        {
            "type": "bar",
            "name": side,
            "x": [change.what for change in pipes],
            "y": [getattr(change, side) for change in pipes],
            "marker": {"color": colour},
        }
        for side, colour in (("baseline", BASELINE_COLOUR), ("variant", VARIANT_COLOUR))
    ]
    return (
        [Chart("Mean busy time of each pipe", traces, {"yaxis": {"title": {"text": "us"}}})] if pipes else []
    )
