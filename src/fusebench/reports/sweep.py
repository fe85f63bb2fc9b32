"""The part of a suite's report that follows the gain along a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusebench.render.document import Chart, Text
from fusebench.suite.matrix import CellRecord
from fusebench.suite.sweeps import SweptPoint, curves, position, sign_changes

_LOG_RANGE = 8


def changes_of_sign(cells: Sequence[CellRecord]) -> list[dict[str, Any]]:
    return [
        {"curve": name, "after": before.at, "before": after.at, "to": "gain" if after.sign > 0 else "loss"}
        for name, points in curves(cells).items()
        for before, after in sign_changes(points)
    ]


def findings(cells: Sequence[CellRecord]) -> list[Text]:
    return [Text(_course(points), heading=name) for name, points in curves(cells).items()]


def _course(points: Sequence[SweptPoint]) -> str:
    def shown(point: SweptPoint) -> str:
        return f"{point.name} ({point.improvement_pct:+.1f}%)"

    if changes := sign_changes(points):
        return " ".join(
            f"The gain changes sign between {shown(first)} and {shown(other)}." for first, other in changes
        )
    certain = [point for point in points if point.sign]
    if not certain:
        return "At no point is the gain or the loss larger than the noise."
    way = "gains" if certain[0].sign > 0 else "loses"
    rest = "" if len(certain) == len(points) else " At the others it is within the noise."
    largest = max(certain, key=lambda point: abs(point.improvement_pct))
    return f"It {way} at {len(certain)} of {len(points)} points, and most at {shown(largest)}.{rest}"


def charts(cells: Sequence[CellRecord], links: Mapping[str, str]) -> list[Chart]:
    found = curves(cells)
    every = [point for points in found.values() for point in points]
    if not every:
        return []
    places = list(dict.fromkeys(str(position(point)) for point in every))
    values = [position(point) for point in every]
    axis: dict[str, Any] = {"title": {"text": next(iter(every[0].at))}, "type": "category"}
    if numeric := all(type(value) in (int, float) for value in values):
        wide = 0 < _LOG_RANGE * min(values) <= max(values)
        axis |= {
            "type": "log" if wide else "linear",
            "tickvals": list(map(float, places)),
            "ticktext": places,
        }
    traces = [
        {
            "name": name,
            "mode": "lines+markers",
            "x": [position(point) if numeric else str(position(point)) for point in points],
            "y": [point.improvement_pct for point in points],
            "text": [point.name for point in points],
            "hovertemplate": "%{text}<br>Gain: %{y:+.1f}%",
            "marker": {"size": 9},
            "meta": {"links": [links[point.cell.name] for point in points]},
            "error_y": {
                "array": [_gap(point.ci_high_pct, point) for point in points],
                "arrayminus": [_gap(point.ci_low_pct, point) for point in points],
            },
        }
        for name, points in found.items()
    ]
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
    shapes = [
        band | {"x0": position(before), "x1": position(after), "fillcolor": "rgba(217, 154, 43, 0.12)"}
        for points in found.values()
        for before, after in sign_changes(points)
        if numeric
    ]
    layout = {
        "xaxis": axis,
        "yaxis": {"title": {"text": "Gain, % (up is better)"}, "rangemode": "tozero"},
        "shapes": shapes,
        "showlegend": True,
    }
    note = "The gain changes sign within a shaded band." if shapes else ""
    return [Chart("Gain along the sweep, with its 95% interval", traces, layout, note)]


def _gap(end_pct: float | None, point: SweptPoint) -> float | None:
    return None if end_pct is None else abs(end_pct - point.improvement_pct)
