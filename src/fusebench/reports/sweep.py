"""The part of a suite's report that follows the gain along a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusebench.config.sweep import point_name
from fusebench.render.document import LOSS_COLOUR, Chart, Text, Tone
from fusebench.suite.matrix import CellRecord
from fusebench.suite.sweeps import SweptPoint, curves, holes, position, sign_changes

_LOG_RANGE = 8
_FATES = {"wrong": "is wrong", "failed": "failed", "not_applied": "was not applied", "not run": "did not run"}


def changes_of_sign(cells: Sequence[CellRecord]) -> list[dict[str, Any]]:
    return [
        {"curve": name, "after": before.at, "before": after.at, "to": "gain" if after.sign > 0 else "loss"}
        for name, points in curves(cells).items()
        for before, after in sign_changes(points)
    ]


def findings(cells: Sequence[CellRecord]) -> list[Text]:
    found = curves(cells)
    return [_finding(name, found.get(name, []), lost) for name, lost in holes(cells).items()]


def _finding(name: str, points: Sequence[SweptPoint], lost: Sequence[CellRecord]) -> Text:
    sentences = [_course(points, len(points) + len(lost))] if points else []
    for fate in dict.fromkeys(map(_fate, lost)):
        places = "; ".join(point_name(cell.swept or {}) for cell in lost if _fate(cell) == fate)
        sentences.append(f"It {_FATES.get(fate, 'has no gain')} at {places}.")
    signs = {point.sign for point in points} - {0}
    tone: Tone = "warn" if lost or len(signs) > 1 else "good" if signs else "plain"
    if signs == {-1} or {"wrong", "failed"} & set(map(_fate, lost)):
        tone = "bad"
    return Text(" ".join(sentences), tone, name)


def _fate(cell: CellRecord) -> str:
    ran = cell.status in ("failed", "crashed")
    return str((cell.comparison or {}).get("verdict") or ("failed" if ran else "not run"))


def _course(points: Sequence[SweptPoint], count: int) -> str:
    def shown(point: SweptPoint) -> str:
        return f"{point.name} ({point.improvement_pct:+.1f}%)"

    if changes := sign_changes(points):
        return " ".join(
            f"The gain changes sign between {shown(first)} and {shown(other)}." for first, other in changes
        )
    certain = [point for point in points if point.sign]
    if not certain:
        return "At no point that was timed is the gain or the loss larger than the noise."
    way = "gains" if certain[0].sign > 0 else "loses"
    rest = f" At {len(points) - len(certain)} it is within the noise." * (len(certain) < len(points))
    largest = max(certain, key=lambda point: abs(point.improvement_pct))
    return f"It {way} at {len(certain)} of {count} points, and most at {shown(largest)}.{rest}"


def charts(cells: Sequence[CellRecord], links: Mapping[str, str]) -> list[Chart]:
    found = curves(cells)
    every = [point for points in found.values() for point in points]
    if not every:
        return []
    lost = holes(cells)
    values = list(dict.fromkeys(_place(cell) for cell in cells if cell.swept))
    places = list(map(str, values))
    axis: dict[str, Any] = {"title": {"text": next(iter(every[0].at))}, "type": "category"}
    if numeric := all(type(value) in (int, float) for value in values):
        wide = 0 < _LOG_RANGE * min(values) <= max(values)
        axis |= {
            "type": "log" if wide else "linear",
            "tickvals": list(map(float, places)),
            "ticktext": places,
        }
        values.sort()
    else:
        axis["categoryarray"] = places
    traces = [_line(name, points, lost[name], values, links) for name, points in found.items()]
    if missing := [(name, cell) for name, own in lost.items() for cell in own]:
        traces.append(
            {
                "name": "no result",
                "mode": "markers+text",
                "x": [_place(cell) for _, cell in missing],
                "y": [0] * len(missing),
                "text": [_fate(cell) for _, cell in missing],
                "textposition": "top center",
                "hovertext": [name for name, _ in missing],
                "hovertemplate": "%{hovertext}: %{text}<extra></extra>",
                "marker": {"symbol": "x", "size": 10, "color": LOSS_COLOUR},
                "cliponaxis": False,
                "meta": {"links": [links[cell.name] for _, cell in missing]},
            }
        )
    if not numeric:
        traces = [trace | {"x": list(map(str, trace["x"]))} for trace in traces]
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


def _place(cell: CellRecord) -> Any:
    """Return the value of the first parameter, as a number or as text."""
    value = next(iter((cell.swept or {}).values()))
    return value if type(value) in (int, float) else str(value)


def _line(
    name: str,
    points: Sequence[SweptPoint],
    lost: Sequence[CellRecord],
    order: Sequence[Any],
    links: Mapping[str, str],
) -> dict[str, Any]:
    """Draw one curve. It breaks at each cell that has no gain."""
    cells = sorted([*(point.cell for point in points), *lost], key=lambda cell: order.index(_place(cell)))
    by_name = {point.cell.name: point for point in points}
    own = [by_name.get(cell.name) for cell in cells]
    return {
        "name": name,
        "mode": "lines+markers",
        "x": list(map(_place, cells)),
        "y": [point and point.improvement_pct for point in own],
        "text": [point_name(cell.swept or {}) for cell in cells],
        "hovertemplate": "%{text}<br>Gain: %{y:+.1f}%",
        "marker": {"size": 9},
        "meta": {"links": [links[cell.name] for cell in cells]},
        "error_y": {
            "array": [point and _gap(point.ci_high_pct, point) for point in own],
            "arrayminus": [point and _gap(point.ci_low_pct, point) for point in own],
        },
    }


def _gap(end_pct: float | None, point: SweptPoint) -> float | None:
    return None if end_pct is None else abs(end_pct - point.improvement_pct)
