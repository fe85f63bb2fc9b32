"""What a trial says about shapes: the gain on each, those that lose, and compiling again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter

from fusebench.benchmark.calls import Calls
from fusebench.measure.statistics import Estimate
from fusebench.measure.verdict import speed_verdict
from fusebench.result import ShapeGain
from fusebench.worker.protocol import Recompilation
from fusebench.worker.readings import SHAPE

_NAMED = 5


def shape_gains(
    gains: Mapping[str, Estimate], calls: Calls, least_pct: float, wrong: bool
) -> list[ShapeGain]:
    """Return the gain on each shape that both sides had, the quickest shape first."""
    found = [
        ShapeGain(
            shape=shape,
            inputs=count,
            baseline_s=gain.baseline_s / count,
            variant_s=gain.variant_s / count,
            improvement_pct=gain.improvement_pct,
            ci_low_pct=gain.ci_low_pct,
            ci_high_pct=gain.ci_high_pct,
            verdict="wrong" if wrong else speed_verdict(gain, least_pct),
            unseen=shape in calls.unseen_shapes,
        )
        for shape, count in Counter(calls.traffic).items()
        if (gain := gains.get(SHAPE + shape))
    ]
    return sorted(found, key=lambda shape: shape.baseline_s)


def losses_among(shapes: Sequence[ShapeGain]) -> list[str]:
    """Return a sentence that names the shapes that are slower, unless that is the verdict itself."""
    losing = sorted((gain for gain in shapes if gain.verdict == "slower"), key=attrgetter("improvement_pct"))
    if not losing or len(shapes) == 1:
        return []
    named = _some([f"{shape.shape} takes {-shape.improvement_pct:.1f}% more time" for shape in losing])
    return [f"It is slower on {len(losing)} of {len(shapes)} shapes: {named}."]


def recompiling(side: str, calls: Sequence[Recompilation]) -> str:
    """Say how often a side compiled after its first step, and why."""
    shapes = list(dict.fromkeys(call["shape"] for call in calls if call["shape"]))
    cause = next((call["cause"] for call in calls if call["cause"]), None)
    return (
        f"{side} compiled again during the timing, in {len(calls)} turn{'s' * (len(calls) > 1)} "
        f"that took {sum(call['seconds'] for call in calls):.1f} s"
        + (f", on {_some(shapes)}" if shapes else "")
        + (f". The first cause: {cause}." if cause else ".")
    )


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:_NAMED]) + (f"; and {len(names) - _NAMED} more" if names[_NAMED:] else "")
