"""A search's speed against its quality: a chart, and the candidates that a user might prefer to the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusebench.render.document import BASELINE_COLOUR, GAIN_COLOUR, LOSS_COLOUR, Chart, Column, Linked, Table
from fusebench.result import TrialRecord

# Where an output that is exactly the baseline's is drawn on a logarithmic axis.
_EXACT = 1e-9
# An exact picture has an infinite PSNR.
_LARGEST_SCORE = 1e30
# Errors this close together are the same rounding.
_ALIKE = 1.5


@dataclass(frozen=True)
class _Measure:
    name: str
    of: Callable[[TrialRecord], float | None]
    limit: float | None = None
    higher_is_better: bool = False
    is_error: bool = False

    def is_better(self, value: float, other: float) -> bool:
        if self.is_error:
            return max(value, 1e-5) * _ALIKE < other
        return value > other if self.higher_is_better else value < other


def _measure(trials: Sequence[TrialRecord]) -> _Measure:
    """Choose the user's own measure, or else a score with a limit, or else the output's error."""
    if evaluation := next((trial.evaluation for trial in trials if trial.evaluation), None):
        name = "drop of the score on your examples"
        return _Measure(
            name, lambda trial: trial.evaluation.drop if trial.evaluation else None, evaluation.max_drop
        )
    scores = [score for trial in trials for score in trial.quality]
    if not (limited := [score for score in scores if (score.min, score.max) != (None, None)]):
        name = "relative L2 error of the output"
        return _Measure(name, lambda trial: trial.relative_l2, is_error=True)
    first = limited[0]
    limits = {
        score.max if first.min is None else score.min for score in scores if score.function == first.function
    }

    def of(trial: TrialRecord) -> float | None:
        return next((score.value for score in trial.quality if score.function == first.function), None)

    # A default limit follows each trial's precision.
    return _Measure(first.function, of, limits.pop() if len(limits) == 1 else None, first.min is not None)


def _points(trials: Sequence[TrialRecord], measure: _Measure) -> list[tuple[TrialRecord, float, float]]:
    """Return each timed trial that was measured, with its speed-up and its quality, the fastest first."""
    found = ((trial, trial.improvement_pct, measure.of(trial)) for trial in trials)
    points = [
        (trial, 100 / (100 - gain), value)
        for trial, gain, value in found
        if gain is not None and value is not None
    ]
    return sorted(points, key=lambda point: -point[1])


def chart(trials: Sequence[TrialRecord]) -> Chart | None:
    measure = _measure(trials)
    if not (points := _points(trials, measure)):
        return None
    timed, speedups, values = zip(*points, strict=True)
    finite = [value for value in values if abs(value) < _LARGEST_SCORE]
    lowest, highest = _EXACT if measure.is_error else min(finite, default=0), max([_EXACT, *finite])
    colours = {"faster": GAIN_COLOUR, "slower": LOSS_COLOUR}
    trace = {
        "mode": "markers+text",
        "x": [min(max(value, lowest), highest) for value in values],
        "y": speedups,
        "error_y": {
            "array": [speedup**2 * (trial.margin_pct or 0) / 100 for trial, speedup, _ in points],
            "color": "#b6c0ce",
            "width": 0,
        },
        "text": [str(trial.number) for trial in timed],
        "textposition": "middle right",
        "hovertext": [trial.name for trial in timed],
        "meta": {"links": [f"#trial-{trial.number}" for trial in timed]},
        "marker": {"color": [colours.get(trial.outcome, BASELINE_COLOUR) for trial in timed], "size": 10},
        "hovertemplate": "%{hovertext}<br>%{y:.2f}x as fast<br>%{x:.3g}<extra></extra>",
    }
    scale = {"type": "log", "exponentformat": "e"} if measure.is_error else {}
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": LOSS_COLOUR, "dash": "dash"}}
    layout = {
        "showlegend": False,
        "xaxis": {**scale, "title": {"text": measure.name}},
        "yaxis": {"title": {"text": "speed, as a multiple of the baseline's"}},
        "shapes": [] if measure.limit is None else [line | {"x0": measure.limit, "x1": measure.limit}],
    }
    notes = [
        "A click on a point leads to its trial. A wrong one is not timed.",
        *["An exact output is drawn at 1e-9."] * measure.is_error,
        *["An exact output is drawn at the best score of the others."] * (len(finite) < len(values)),
        *["The dashed line is the limit."] * (measure.limit is not None),
    ]
    return Chart(
        f"Speed against {'error' if measure.is_error else 'quality'}", [trace], layout, " ".join(notes)
    )


def alternatives(trials: Sequence[TrialRecord]) -> list[Table]:
    """List the faster trials that no other beats in both speed and quality, if there is such a choice."""
    measure, front = _measure(trials), list[tuple[TrialRecord, float, float]]()
    for point in _points(trials, measure):
        if point[0].outcome == "faster" and (not front or measure.is_better(point[2], front[-1][2])):
            front.append(point)
    if len(front) < 2:
        return []
    columns = [
        Column("Optimisations"),
        Column("Speed-up", ".2f"),
        Column(measure.name[0].upper() + measure.name[1:], ".3g"),
    ]
    rows = [
        [
            Linked(trial.name, f"#trial-{trial.number}"),
            speedup,
            value if abs(value) < _LARGEST_SCORE else None,
        ]
        for trial, speedup, value in front
    ]
    note = (
        "Each is the fastest trial of its quality. The figures are the search's, so they are rough and not "
        "confirmed. For a recipe of one, tune again with a tighter limit, or with tune.allow or tune.skip."
    )
    return [Table("The choice between speed and quality", columns, rows, note)]
