"""The charts of a benchmark's page."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypedDict

from fusebench.render.document import (
    BASELINE_COLOUR,
    BASELINE_DOTS,
    GAIN_COLOUR,
    LOSS_COLOUR,
    VARIANT_COLOUR,
    VERDICT_TONES,
    Chart,
)
from fusebench.result import Comparison

_TONE_COLOURS = {"good": GAIN_COLOUR, "bad": LOSS_COLOUR}


class StoredRound(TypedDict):
    baseline_s: list[float]
    variant_s: list[float]
    at_s: list[float]
    spent_s: float


def gains(comparisons: Sequence[Comparison], min_effect_pct: float) -> Chart:
    traces = []
    measured = [comparison for comparison in comparisons if comparison.measurement]
    for comparison in measured:
        assert comparison.measurement
        colour = _TONE_COLOURS.get(VERDICT_TONES.get(comparison.verdict, ""), BASELINE_COLOUR)
        each = comparison.measurement.process_gains_pct
        for label, x, style in (
            (
                "End of the 95% interval",
                [comparison.ci_low_pct, comparison.ci_high_pct],
                {"mode": "lines", "line": {"color": colour, "width": 4}},
            ),
            (
                "Gain in one process",
                each,
                {"mode": "markers", "marker": {"color": "#1c2430", "symbol": "line-ns-open", "size": 18}},
            ),
            (
                "Gain",
                [comparison.improvement_pct],
                {"mode": "markers", "marker": {"color": colour, "size": 14}},
            ),
        ):
            tooltip = f"%{{y}}<br>{label}: %{{x:+.2f}}%<extra></extra>"
            traces.append({"x": x, "y": [comparison.variant] * len(x), "hovertemplate": tooltip, **style})
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "x0": -min_effect_pct, "x1": min_effect_pct}
    layout = {
        "height": 110 + 50 * len(measured),
        "showlegend": False,
        "xaxis": {
            "title": {"text": "gain, % (right is better)"},
            "hoverformat": "+.2f",
        },
        "yaxis": {"type": "category", "autorange": "reversed"},
        "shapes": [band | {"fillcolor": "#eef2f7", "line": {"width": 0}, "layer": "below"}],
    }
    note = f"Ticks are single processes. Changes inside the grey band, ±{min_effect_pct:g}%, do not count."
    return Chart("Gain and its 95% interval", traces, layout, note)


def samples(variant: str, rounds: Sequence[StoredRound], note: str) -> Chart:
    starts = [0.0, *accumulate(taken["spent_s"] for taken in rounds)]
    x = [round(start + at, 3) for start, taken in zip(starts, rounds, strict=False) for at in taken["at_s"]]
    sides = (
        ("baseline", BASELINE_DOTS, [s for taken in rounds for s in taken["baseline_s"]]),
        (variant, VARIANT_COLOUR, [s for taken in rounds for s in taken["variant_s"]]),
    )
    traces = [
        {
            "name": name,
            "x": x,
            "y": [float(f"{1000 * s:.5g}") for s in seconds],
            "mode": "markers",
            "marker": {"color": colour, "size": 5, "opacity": 0.7},
        }
        for name, colour, seconds in sides
    ]
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "#b6c0ce", "dash": "dot"}}
    layout = {
        "xaxis": {"title": {"text": "seconds of taking turns; a dotted line is a fresh process"}},
        "yaxis": {"title": {"text": "ms a step"}},
        "shapes": [line | {"x0": start, "x1": start} for start in starts[1:-1]],
    }
    return Chart("Samples over time", traces, layout, note)
