"""A sweep over a server's load: latency against throughput, and the highest load that keeps the limits."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from fusebench.config.sweep import point_name
from fusebench.render.document import Chart, Text
from fusebench.result import RequestSummary
from fusebench.suite.matrix import CellRecord

_LOADS = ("concurrency", "rate_per_s")
_LATENCIES = {"ttft": "Time to the first token", "tpot": "Time per later token"}


class _Point(NamedTuple):
    key: str
    load: float
    requests: RequestSummary | None
    """None if the side failed there, gave wrong answers or was not run."""


def _curves(cells: Sequence[CellRecord]) -> dict[str, list[_Point]]:
    """Give each side its points, by rising load. Each variant has timed the baseline; the worst counts."""
    found: dict[str, dict[float, _Point]] = {}
    several = [key for key in ("model", "dtype", "size") if len({getattr(cell, key) for cell in cells}) > 1]
    for cell in cells:
        swept, result = cell.swept or {}, cell.comparison or {}
        if not (key := next((key for key in _LOADS if swept.get(key)), None)):
            continue
        for role, side in (("baseline", "baseline"), ("variant", cell.variant)):
            stored = (result.get("requests") or {}).get(role)
            is_sound = stored and (role == "baseline" or result["verdict"] != "wrong")
            point = _Point(key, swept[key], RequestSummary(**stored) if stored and is_sound else None)
            points = found.setdefault(
                " ".join(filter(None, [*(getattr(cell, k) for k in several), side])), {}
            )
            known = points.get(point.load, point).requests
            if not known or point.load not in points or (point.requests and not point.requests.keeps_limits):
                points[point.load] = point
    curves = {name: [points[load] for load in sorted(points)] for name, points in found.items()}
    return curves if any(point.requests for points in curves.values() for point in points) else {}


def highest_loads(cells: Sequence[CellRecord]) -> list[dict[str, Any]]:
    """A load counts only if all lower ones kept the limits too. It is None if the lowest did not."""
    curves = _curves(cells)
    measured = [point.requests for points in curves.values() for point in points if point.requests]
    if all(requests.keeps_limits is None for requests in measured):
        return []
    rows = []
    for name, points in curves.items():
        kept = list(takewhile(lambda point: point.requests and point.requests.keeps_limits, points))
        highest = {kept[-1].key: kept[-1].load} if kept else None
        rows.append({"curve": name, "at": highest, "is_highest_tried": len(kept) == len(points)})
    return rows


def findings(cells: Sequence[CellRecord]) -> list[Text]:
    def sentence(at: dict[str, float] | None, is_highest_tried: bool) -> str:
        if not at:
            return "It is not shown to keep the limits at the lowest load."
        return f"It keeps the limits up to {point_name(at)}{', the highest tried' * is_highest_tried}."

    return [
        Text(sentence(row["at"], row["is_highest_tried"]), heading=row["curve"])
        for row in highest_loads(cells)
    ]


def charts(cells: Sequence[CellRecord]) -> list[Chart]:
    curves = _curves(cells)
    return [_chart(curves, name, title) for name, title in _LATENCIES.items()] if curves else []


def _chart(curves: dict[str, list[_Point]], latency: str, title: str) -> Chart:
    """Draw the furthest tail that every point supports."""
    figures = [point.requests.figures for points in curves.values() for point in points if point.requests]
    percent = next((p for p in (99, 90) if all(own.get(f"{latency}_p{p}_s") for own in figures)), 50)
    metric, traces = f"{latency}_p{percent}_s", []
    for name, points in curves.items():
        drawn = [(point, point.requests) for point in points if point.requests]
        symbols = ["x" if requests.keeps_limits is False else "circle" for _, requests in drawn]
        values_s = [requests.figures.get(metric) for _, requests in drawn]
        traces.append(
            {
                "name": name,
                "mode": "lines+markers",
                "x": [requests.figures["tokens_per_s"] for _, requests in drawn],
                "y": [value and 1e3 * value for value in values_s],
                "text": [point_name({point.key: point.load}) for point, _ in drawn],
                "marker": {"size": 9, "symbol": symbols},
                "hovertemplate": "%{text}<br>%{x:,.1f} tokens a second<br>%{y:,.1f} ms",
            }
        )
    layout = {
        "xaxis": {"title": {"text": "Tokens a second"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": f"p{percent}, ms"}, "rangemode": "tozero"},
        "showlegend": True,
    }
    return Chart(
        f"{title} against throughput", traces, layout, "Each point is a load. A cross misses the limits."
    )
