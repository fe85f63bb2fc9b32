"""A fused subgraph drawn from left to right, as a chart."""

from collections.abc import Sequence
from typing import Any

from fusebench.render.document import Chart

MAX_NODES = 120
_FILLS = {"input": "#eef2f7", "operator": "#dbe7fe", "output": "#e3f6e8"}
_ROW_PX, _COLUMN_PX = 58, 96
# Longer chains go on below, since boxes would overlap.
_COLUMNS = 11

Nodes = Sequence[dict[str, Any]]


def subgraph_chart(nodes: Nodes) -> Chart:
    shown = nodes[:MAX_NODES]
    places = _places(shown)
    note = f"The first {MAX_NODES} of {len(nodes)} nodes." if len(shown) < len(nodes) else ""
    edges = [
        (places[name], places[node["name"]])
        for node in shown
        for name in dict.fromkeys(node["producers"])
        if name in places
    ]
    rows = max(row for _, row in places.values()) + 1
    columns = max(column for column, _ in places.values()) + 1
    hidden = {"visible": False, "fixedrange": True}
    layout = {
        "height": max(120, 30 + _ROW_PX * rows),
        "margin": {"l": 0, "r": 0, "t": 15, "b": 5},
        "showlegend": False,
        "modebar": {"remove": ["toImage", "sendChartToCloud", "select", "lasso"]},
        "xaxis": hidden | {"range": [-0.6, max(columns, 6) - 0.4]},
        "yaxis": hidden | {"range": [rows - 0.5, -0.5]},
        "annotations": [_box(node, places[node["name"]]) for node in shown],
    }
    return Chart("", [_edges(edges)], layout, note, least_width_px=_COLUMN_PX * max(columns, 6))


def _places(nodes: Nodes) -> dict[str, tuple[int, int]]:
    """Give each node a column and a row: right of what it reads, or, for an input, left of its reader."""
    depth = dict.fromkeys((node["name"] for node in nodes), 0)
    # Files need not list nodes in order. The bound on the sweeps also ends a cycle.
    for _ in nodes:
        before = dict(depth)
        for node in nodes:
            deepest = max((depth.get(name, -1) for name in node["producers"]), default=-1)
            depth[node["name"]] = min(deepest + 1, len(nodes))
        if depth == before:
            break
    for node in nodes:
        readers = [depth[other["name"]] for other in nodes if node["name"] in other["producers"]]
        if not node["producers"] and readers:
            depth[node["name"]] = max(min(readers) - 1, 0)
    places: dict[str, tuple[int, int]] = {}
    top = 0
    for band in sorted({level // _COLUMNS for level in depth.values()}):
        heights = [0] * _COLUMNS
        for node in sorted(nodes, key=lambda node: node["role"] != "operator"):
            if depth[node["name"]] // _COLUMNS == band:
                column = depth[node["name"]] % _COLUMNS
                places[node["name"]] = (column, top + heights[column])
                heights[column] += 1
        top += max(heights)
    return places


def _edges(edges: Sequence[tuple[tuple[int, int], tuple[int, int]]]) -> dict[str, Any]:
    """Draw each edge with an arrowhead at its middle, bent where it would run behind other boxes."""
    xs: list[float | None] = []
    ys: list[float | None] = []
    for (x0, y0), (x1, y1) in edges:
        bend = -0.42 if y0 == y1 and x1 - x0 > 1 else 0
        xs += [x0, (x0 + x1) / 2, x1, None]
        ys += [y0, (y0 + y1) / 2 + bend, y1, None]
    colour = "#8793a5"
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "x": xs,
        "y": ys,
        "hoverinfo": "skip",
        "line": {"color": colour, "width": 1.2, "shape": "spline"},
        "marker": {
            "symbol": "arrow",
            "angleref": "previous",
            "color": colour,
            "size": [0, 13, 0, 0] * len(edges),
        },
    }


def _box(node: dict[str, Any], place: tuple[int, int]) -> dict[str, Any]:
    dtype, bracket, shape = node["tensor"].partition("[")
    label = (
        f"{node['role'].removesuffix('put')} {dtype}<br>{bracket}{shape}" if node["tensor"] else node["type"]
    )
    return {
        "x": place[0],
        "y": place[1],
        "text": label,
        "hovertext": node["name"],
        "showarrow": False,
        "font": {"size": 12 if node["role"] == "operator" else 10},
        "bgcolor": _FILLS[node["role"]],
        "bordercolor": "#8793a5",
        "borderpad": 4,
    }
