"""What a Profiler found: its own clock and memory readings, joined with the analysis of its recording."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fusebench.config.analyze import AdviceThresholds
from fusebench.profiler.footprint import CALL_RANGE, ModuleCalls
from fusebench.profiles.advice.ranking import add_advice
from fusebench.profiles.analysis import summarize_captures
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.json_summary import comparison_summary
from fusebench.profiles.readers.discovery import find_captures
from fusebench.profiles.results import Analysis, Bottleneck, DeviceProfile, ProfileComparison
from fusebench.profiles.summary import typical_step
from fusebench.profiles.tables import MB, UNKNOWN, Array, Profile, end_ns, known

_MOST = 0.5


@dataclass(frozen=True)
class MarkerInterval:
    """The time from one marker to the next."""

    label: str
    until: str
    start_s: float
    duration_s: float
    share: float
    rss_mb: float
    """At its end."""


@dataclass(frozen=True)
class Tensors:
    """Megabytes on the host or on the device. None is not known."""

    place: str
    weights_mb: float | None
    inputs_mb: float | None
    activations_mb: float | None
    outputs_mb: float | None
    peak_mb: float | None
    """The most that was allocated at once, above what the block started with."""


@dataclass
class SessionResult:
    name: str
    mode: str
    total_s: float
    cpu_s: float
    intervals: list[MarkerInterval]
    rss_mb: tuple[float, float, float]
    """At the start, at the peak and at the end."""
    analysis: Analysis | None = None
    tensors: list[Tensors] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def devices(self) -> list[DeviceProfile]:
        """Return the devices on which an operator ran."""
        return (
            [device for device in self.analysis.devices if device.ops or device.operators]
            if self.analysis
            else []
        )

    @property
    def bottleneck(self) -> Bottleneck | None:
        if self.devices:
            return self.devices[0].bottleneck
        if self.notes:
            return None
        busy = f"The process computed for {self.cpu_s / self.total_s:.0%} of the time."
        return Bottleneck("host", f"No torch operator ran. {busy}")

    @property
    def recommendations(self) -> list[str]:
        advice = [
            f"{tip.title}. {tip.evidence} {tip.change}" for device in self.devices for tip in device.advice
        ]
        if self.bottleneck and not self.devices:
            waits = self.cpu_s < _MOST * self.total_s
            advice.append(
                "The code mostly waits: look at its reads, writes, sleeps, locks and child processes."
                if waits
                else "The time goes to code outside torch: cProfile or py-spy will name the functions."
            )
        longest = max(self.intervals, key=lambda interval: interval.share)
        if len(self.intervals) > 2 and longest.share > _MOST:
            advice.append(
                f"Look between '{longest.label}' and '{longest.until}': {longest.share:.0%} of the time."
            )
        return advice


@dataclass(frozen=True)
class SessionComparison:
    baseline: SessionResult
    variant: SessionResult
    operators: ProfileComparison | None
    """None unless both ran operators."""

    @property
    def improvement_pct(self) -> float:
        return 100 * (self.baseline.total_s - self.variant.total_s) / self.baseline.total_s

    def summary(self) -> dict[str, Any]:
        ops = comparison_summary(self.operators)["ops"] if self.operators else []
        return {
            "baseline_s": self.baseline.total_s,
            "variant_s": self.variant.total_s,
            "improvement_pct": self.improvement_pct,
            "ops": [{key: value for key, value in op.items() if "per_step" not in key} for op in ops],
        }


def compare(baseline: SessionResult, variant: SessionResult) -> SessionComparison:
    if baseline.analysis and variant.analysis and baseline.devices and variant.devices:
        return SessionComparison(baseline, variant, compare_analyses(baseline.analysis, variant.analysis))
    return SessionComparison(baseline, variant, None)


def read_recording(folder: Path, calls: ModuleCalls | None, kind: str) -> tuple[Analysis, list[Tensors]]:
    """Analyse a recording, or raise InputError if it is empty. `calls` is given in memory mode."""
    rises: dict[str, tuple[float | None, float | None]] = {}

    def finish(profile: Profile, device: DeviceProfile, _: str) -> None:
        add_advice(profile, device, AdviceThresholds())
        device.typical_step = typical_step(profile)
        if calls:
            rises.setdefault(profile.platform, _rises(profile))

    analysis = summarize_captures(folder, find_captures(folder), (), finish)
    if not calls:
        return analysis, []
    sizes: list[Counter[str]] = [calls.weights, calls.inputs, calls.outputs]
    tensors = []
    for place in dict.fromkeys(["cpu", kind]):
        weights, inputs, outputs = (size[place] / MB if calls.count else None for size in sizes)
        activations, peak = rises.get(place, (None, None))
        tensors.append(
            Tensors("Host" if place == "cpu" else "Device", weights, inputs, activations, outputs, peak)
        )
    return analysis, tensors


def _rises(profile: Profile) -> tuple[float | None, float | None]:
    """Return the highest rise of allocated memory within any module call, and within the whole block."""
    # torch's own pool: PTA on an NPU, and without a name elsewhere.
    records, made = profile.memory[profile.memory.component.isin(["PTA", ""])], profile.allocations
    records = records.sort_values("start_ns", kind="stable")
    if profile.platform == "cpu":
        records, made = records[records.device == UNKNOWN], made[made.device == UNKNOWN]
    made = made.sort_values("start_ns", kind="stable")
    made = made[(made.start_ns != UNKNOWN) & (made.size_mb > 0)]
    if records.empty or made.empty:
        return None, None

    def rise(start: int, end: int) -> float:
        """Measure from just before the first allocation, as the allocator's own zero may be long past."""
        first = int(np.searchsorted(made.start_ns, start))
        if first == len(made) or made.start_ns.iloc[first] > end:
            return 0.0
        low, high = np.searchsorted(records.start_ns, [made.start_ns.iloc[first], end + 1])
        levels: Array = records.allocated_mb.to_numpy()[low:high]
        return float(levels.max() - levels[0] + made.size_mb.iloc[first]) if len(levels) else np.nan

    calls = profile.ranges[profile.ranges.name == CALL_RANGE]
    within = [
        rise(start, end) for start, end in zip(calls.start_ns.tolist(), end_ns(calls).tolist(), strict=True)
    ]
    return known(np.max(within)) if within else None, known(rise(0, int(records.start_ns.iloc[-1])))
