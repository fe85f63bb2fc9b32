"""How the device fared during a run."""

from typing import Any

from fusebench.render.document import LOSS_COLOUR, VARIANT_COLOUR, Block, Chart, Column, Table, Text

_MEASURES = {
    "utilization_pct": ("Utilisation", "%"),
    "others_pct": ("Used by other work", "%"),
    "memory_used_mb": ("Memory", "MB"),
    "temperature_c": ("Temperature", "°C"),
    "power_w": ("Power", "W"),
    "other_processes": ("Other processes", "count"),
}
_NOT_OURS = ("others_pct", "other_processes")
_PANEL_PX = 120


def health_blocks(health: dict[str, Any] | None) -> list[Block]:
    """Show the device's peaks and samples. A page shows the warnings beside its verdict."""
    if not health:
        return []
    peaks = health.get("peaks")
    if not peaks:
        return [Text("The device's health was not sampled.")]
    shared = {
        True: "Shared with other work.",
        False: "Not shared.",
        None: "Whether it was shared is not known.",
    }
    if health["shared"] is False and health.get("others_pct") is not None:
        shared[False] = (
            f"Over the whole run other work used {health['others_pct']:.0f}%, too little to matter."
        )
    hot = {True: "Ran hot.", False: "Did not run hot.", None: "No temperature was reported."}
    shown = [key for key in _MEASURES if key in peaks]
    total_mb = health["memory_total_mb"]
    table = Table(
        f"Peaks on {health['device']}",
        [Column(f"{_title(key)}, at most", ",.0f") for key in shown],
        [[peaks[key] for key in shown]],
        f"{shared[health['shared']]} {hot[health['hot']]} From {health['sample_count']:,} samples"
        + (f"; the memory holds {total_mb:,.0f} MB." if total_mb else "."),
    )
    return [table, *([_chart(health, shown)] if len(health["samples"]) > 2 else [])]


def _title(key: str) -> str:
    name, unit = _MEASURES[key]
    return name if unit == "count" else f"{name} ({unit})"


def _chart(health: dict[str, Any], shown: list[str]) -> Chart:
    """Draw one panel for each unit, over a shared time axis."""
    units = list(dict.fromkeys(_MEASURES[key][1] for key in shown))
    layout: dict[str, Any] = {
        "grid": {"rows": len(units), "columns": 1, "ygap": 0.2},
        "height": _PANEL_PX * len(units) + 100,
        "hovermode": "x",
        "showlegend": False,
        "xaxis": {"title": {"text": "Seconds into the run"}},
    }
    traces = []
    for key in shown:
        panel = units.index(_MEASURES[key][1]) + 1
        suffix = str(panel) if panel > 1 else ""
        axis = {"title": {"text": _title(key), "font": {"size": 11}}, "rangemode": "tozero"}
        layout.setdefault(f"yaxis{suffix}", axis | ({"dtick": 1} if key == "other_processes" else {}))
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": _MEASURES[key][0],
                "x": [sample["time_s"] for sample in health["samples"]],
                "y": [sample.get(key) for sample in health["samples"]],
                "yaxis": f"y{suffix}",
                "line": {"color": LOSS_COLOUR if key in _NOT_OURS else VARIANT_COLOUR},
            }
        )
    note = "Red is work that was not this run's." if set(_NOT_OURS) & set(shown) else ""
    return Chart(f"{health['device']} during the run", traces, layout, note)
