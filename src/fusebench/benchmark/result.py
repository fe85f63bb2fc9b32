"""The benchmark's part of result.json. A value that is not known is null."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from fusebench.accuracy.gate import Status
from fusebench.measure.verdict import Verdict

SUMMARY_KEYS = ("variant", "verdict", "reason", "accuracy", "improvement_pct", "ci_low_pct", "ci_high_pct")


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Errors(_Stored):
    cosine: float | None = None
    max_abs_error: float | None = None
    relative_l2: float | None = None
    mismatch: str | None = None


class AccuracyDetail(Errors):
    """Of one model call."""

    reason: str
    precision: str | None = None
    tolerance: float | None = None
    repeatability: float | None = None
    final: Errors | None = None
    """Of the whole job, such as the final latents."""
    first_wrong_module: dict[str, Any] | None = None


class Proof(_Stored):
    name: str
    modules_matched: int
    calls_per_step: int | None
    refused: list[str] = []


class Measurement(_Stored):
    layout: str
    processes: int
    turns: int
    spent_s: float
    uneven: bool
    samples: str
    """The raw samples' file, within the run folder."""
    process_gains_pct: list[float]


class Ceiling(_Stored):
    """The optimised modules' time in a profiled step, and so the most that could have been gained."""

    baseline_us: float
    variant_us: float | None
    most_gain_pct: float


class Comparison(_Stored):
    variant: str
    verdict: Verdict
    reason: str
    accuracy: Status = "not_checked"
    improvement_pct: float | None = None
    ci_low_pct: float | None = None
    ci_high_pct: float | None = None
    baseline_latency_s: float | None = None
    variant_latency_s: float | None = None
    baseline_peak_memory_bytes: int | None = None
    variant_peak_memory_bytes: int | None = None
    proofs: list[Proof] = []
    measurement: Measurement | None = None
    accuracy_detail: AccuracyDetail | None = None
    ceiling: Ceiling | None = None
    explanation: dict[str, Any] | None = None
    explanation_report: str | None = None
    media: list[str] = []
    warnings: list[str] = []
    log: str | None = None
    log_tail: str | None = None


class WorkloadInfo(_Stored):
    kind: str
    model: str | None = None
    params: dict[str, Any] = {}
    notes: list[str] = []
    media: list[str] = []


class BenchmarkResult(_Stored):
    run_id: str
    name: str
    status: str
    error: str | None = None
    started_at: str
    device: str | None = None
    min_effect_pct: float | None = None
    fingerprint: dict[str, str | None] = {}
    workload: WorkloadInfo | None = None
    source: dict[str, Any] | None = None
    health: dict[str, Any] | None = None
    warnings: list[str] = []
    comparisons: list[Comparison] = []
