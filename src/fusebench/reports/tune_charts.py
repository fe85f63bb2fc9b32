"""The charts of a search's page."""

from collections.abc import Sequence

from fusebench.render.document import BASELINE_COLOUR, GAIN_COLOUR, VARIANT_COLOUR, Chart
from fusebench.result import Best, TrialRecord


def path(trials: Sequence[TrialRecord], best: Best | None) -> Chart | None:
    """Draw the trials that took the lead, and then the confirmation."""
    rows, lead_pct = [("baseline", 100.0, BASELINE_COLOUR)], 0.0
    for trial in trials:
        if trial.outcome == "faster" and (trial.improvement_pct or 0) > lead_pct:
            lead_pct = trial.improvement_pct or 0
            rows.append((f"{trial.number}: {trial.name}", 100 - lead_pct, VARIANT_COLOUR))
    if not best:
        return None
    rows.append((f"confirmed: {best.name}", 100 - (best.improvement_pct or 0), GAIN_COLOUR))
    names, times, colours = zip(*rows, strict=True)
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": times,
        "y": [f"{time:.0f}%" + "\u200b" * at for at, time in enumerate(times)],
        "text": names,
        "textposition": "auto",
        "insidetextanchor": "start",
        "marker": {"color": colours},
        "hovertemplate": "%{text}<br>%{x:.1f}% of the baseline's step<extra></extra>",
    }
    layout = {
        "height": 110 + 40 * len(rows),
        "xaxis": {"title": {"text": "time of a step, % of the baseline's (shorter is faster)"}},
        "yaxis": {"type": "category", "autorange": "reversed"},
    }
    return Chart("From the baseline to the best", [trace], layout, "Each trial that took the lead.")
