"""What an interval says about speed."""

from typing import Literal

from fusebench.measure.statistics import Estimate
from fusebench.result import Verdict
from fusebench.worker.readings import LATENCY, is_rate


def speed_verdict(gain: Estimate, min_effect_pct: float) -> Verdict:
    low, high = gain.ci_low_pct, gain.ci_high_pct
    if low is None or high is None:
        return "inconclusive"
    if -min_effect_pct <= low and high <= min_effect_pct:
        return "equivalent"
    if low > 0 and gain.improvement_pct >= min_effect_pct:
        return "faster"
    if high < 0 and gain.improvement_pct <= -min_effect_pct:
        return "slower"
    return "inconclusive"


def slowdown_answer(
    ci_low_pct: float | None, ci_high_pct: float | None, limit_pct: float
) -> Literal["within", "over", "unsure"]:
    """Tell on which side of a limit the interval of a gain puts the slowdown."""
    if ci_low_pct is None or ci_high_pct is None:
        return "unsure"
    return "within" if ci_low_pct >= -limit_pct else "over" if ci_high_pct < -limit_pct else "unsure"


def speed_reason(gain: Estimate, min_effect_pct: float, remedy: str, metric: str = LATENCY) -> str:
    """Put the verdict into words. `remedy` says what would settle an inconclusive one, if that was asked."""
    if gain.ci_low_pct is None or gain.ci_high_pct is None:
        return f"There is no interval. {remedy}"
    interval = f"95% interval of the gain {gain.ci_low_pct:+.1f}% to {gain.ci_high_pct:+.1f}%"
    cause = "The budget ran out" if remedy else "Measuring ended once the limit on the slowdown was settled"
    changed, of = (
        f"{_change(gain.improvement_pct, metric)} ({interval}).",
        f" of {metric}" * (metric != LATENCY),
    )
    return {
        "faster": changed,
        "slower": changed,
        "equivalent": f"Any change{of} is within {min_effect_pct:g}% ({interval}).",
    }.get(speed_verdict(gain, min_effect_pct)) or f"{cause} ({interval}). {remedy}".strip()


def rate_gain_pct(saved_pct: float) -> float:
    """Return by how much a rate rises when each item takes this much less time."""
    return 100 * saved_pct / (100 - saved_pct)


def _change(gain_pct: float, metric: str) -> str:
    better = gain_pct > 0
    time = f"takes {abs(gain_pct):.1f}% {'less' if better else 'more'} time"
    if metric == LATENCY:
        return f"A step {time}"
    if is_rate(metric):
        rate = f"{abs(rate_gain_pct(gain_pct)):.1f}% {'higher' if better else 'lower'}"
        return f"{metric} is {rate}, so each of them {time}"
    return f"{metric} is {abs(gain_pct):.1f}% {'lower' if better else 'higher'}"
