"""The charts of a search's page."""

from collections.abc import Sequence

from fusebench.render.document import BASELINE_COLOUR, GAIN_COLOUR, LOSS_COLOUR, VARIANT_COLOUR, Chart
from fusebench.result import Best, TrialRecord

# Where an output that is exactly the baseline's is drawn on a logarithmic axis.
_EXACT = 1e-9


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


def speed_and_error(trials: Sequence[TrialRecord]) -> Chart | None:
    timed = [trial for trial in trials if trial.improvement_pct is not None]
    if not timed:
        return None
    colours = {"faster": GAIN_COLOUR, "slower": LOSS_COLOUR}
    trace = {
        "mode": "markers+text",
        "x": [max(trial.relative_l2 or 0, _EXACT) for trial in timed],
        "y": [trial.improvement_pct for trial in timed],
        "error_y": {"array": [trial.margin_pct for trial in timed], "color": "#b6c0ce", "width": 0},
        "text": [str(trial.number) for trial in timed],
        "textposition": "middle right",
        "hovertext": [trial.name for trial in timed],
        "meta": {"links": [f"#trial-{trial.number}" for trial in timed]},
        "marker": {"color": [colours.get(trial.outcome, BASELINE_COLOUR) for trial in timed], "size": 10},
        "hovertemplate": "%{hovertext}<br>gain %{y:+.1f}%<br>relative L2 error %{x:.1e}<extra></extra>",
    }
    layout = {
        "showlegend": False,
        "xaxis": {"type": "log", "exponentformat": "e", "title": {"text": "relative L2 error of the output"}},
        "yaxis": {"title": {"text": "gain, % of the baseline's step"}},
    }
    note = (
        "A click on a point leads to its trial. An exact output is drawn at 1e-9. A wrong one is not timed."
    )
    return Chart("Speed against error", [trace], layout, note)
