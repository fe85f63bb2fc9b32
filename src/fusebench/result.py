"""The models of result.json: a part that all jobs share, and one for each job. An unknown value is null."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, get_args

from pydantic import BaseModel, ConfigDict

RunStatus = Literal["running", "finished", "failed", "interrupted", "crashed"]
"""A run that was killed outright stays `running` until `fusebench serve` finds it `crashed`."""
Verdict = Literal[
    "failed", "not_applied", "wrong", "equivalent", "faster", "slower", "inconclusive", "not_timed"
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
AccuracyStatus = Literal["passed", "failed", "not_checked"]
ACCURACY_SKIPPED = "The variant sets accuracy: skip."
Row = dict[str, Any]

SUMMARY_KEYS = (
    "variant",
    "verdict",
    "reason",
    "accuracy",
    "accuracy_reason",
    "evaluation",
    "improvement_pct",
    "ci_low_pct",
    "ci_high_pct",
    "deciding_metric",
    "metrics",
    "shapes",
    "requests",
    "operators",
    "warnings",
)


class _Stored(BaseModel):
    # In a fleet, a newer worker may have added keys.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Errors(_Stored):
    cosine: float | None = None
    max_abs_error: float | None = None
    relative_l2: float | None = None
    mismatch: str | None = None


class QualityScore(_Stored):
    function: str
    value: float | None
    """In the worst call. Null for NaN."""
    min: float | None
    max: float | None
    met: bool
    baseline: float | None = None


class AccuracyDetail(Errors):
    """Of the output that is wrong, or else the worst over all calls."""

    reason: str
    precision: str | None = None
    tolerance: float | None = None
    """The limit for `relative_l2`."""
    drift: float | None = None
    """How far rounding alone moves that output, if it was measured."""
    repeatability: float | None = None
    final: Errors | None = None
    """Of the whole job, such as the final latents."""
    final_tolerance: float | None = None
    first_wrong_module: dict[str, Any] | None = None
    calls: int | None = None
    """How many were compared, further inputs and the final output included."""
    identical: bool | None = None
    """All of them matched to the last bit."""
    call: str | None = None
    output: str | None = None
    """With `call`, where it is wrong."""
    not_compared: list[str] = []
    quality: list[QualityScore] = []


class Evaluation(_Stored):
    """Both sides' mean scores on the user's examples. The interval is of the drop."""

    baseline: float
    variant: float
    drop: float
    ci_low: float
    ci_high: float
    examples: int
    max_drop: float
    met: bool
    resolved: bool
    """The whole interval is on one side of `max_drop`."""


class Proof(_Stored):
    name: str
    modules_matched: int
    calls_per_step: int | None
    refused: list[str] = []
    shapes: str | None = None
    """Those that it was compiled for."""
    remark: str = ""
    """What a step showed of its work, such as how many guessed tokens were accepted."""


class Measurement(_Stored):
    layout: str
    processes: int
    turns: int
    spent_s: float
    uneven: bool
    samples: str
    """The raw samples' file, within the run folder."""
    process_gains_pct: list[float]
    restart_s: float | None = None
    """What the variant adds to the time until a new process has its first result, with warm caches."""
    recompilations: int = 0
    """How many calls of either side compiled, after the first step of their process."""


class Ceiling(_Stored):
    """The optimised modules' time in a profiled step, and so the most that could have been gained."""

    baseline_us: float
    variant_us: float | None
    most_gain_pct: float
    backward_us: float | None = None
    """The step's whole backward pass, which counts too: it cannot be told apart by module."""


class OperatorSaving(_Stored):
    """For a step. Positive is a saving."""

    op_type: str
    saving_us: float
    ci_low_us: float | None
    ci_high_us: float | None
    resolved: bool
    """It is larger than the noise, allowing for the number of operators."""


class MetricGain(_Stored):
    """The gain is a share of the baseline's value. Positive is better, and so is `faster`."""

    unit: str
    better: Literal["lower", "higher"]
    baseline: float
    variant: float
    improvement_pct: float | None
    """Null if the baseline's value is zero."""
    ci_low_pct: float | None
    ci_high_pct: float | None
    verdict: Verdict


class ShapeGain(_Stored):
    """The times are of one call, as the mean over the timed inputs of this shape."""

    shape: str
    inputs: int
    baseline_s: float
    variant_s: float
    improvement_pct: float
    ci_low_pct: float | None
    ci_high_pct: float | None
    verdict: Verdict
    unseen: bool = False
    """The search that chose the variant had no input of this shape."""


class RequestSummary(_Stored):
    """All the timed requests of one server."""

    sent: int
    failed: int
    failed_ci_low_pct: float
    failed_ci_high_pct: float
    short: int
    """Answers with fewer tokens than were asked for."""
    within_limits_pct: float | None
    keeps_limits: bool | None
    cached_pct: float | None
    """The prompts' tokens that came from the prefix cache, if the server says."""
    lag_p99_s: float
    """How late the client itself was."""
    figures: dict[str, float | None]
    """Each metric, over all rounds together."""
    zero_in_a_round: list[str] = []


class Straggler(_Stored):
    side: Literal["baseline", "variant"]
    rank: int
    late_s: float
    """In a step."""


class Comparison(_Stored):
    variant: str
    verdict: Verdict
    reason: str
    accuracy: AccuracyStatus = "not_checked"
    improvement_pct: float | None = None
    ci_low_pct: float | None = None
    ci_high_pct: float | None = None
    deciding_metric: str = "latency_s"
    """The verdict and the three figures above are about it. For a rate they are the time saved on an item."""
    shapes: list[ShapeGain] = []
    """With traffic, the gain on each of its shapes."""
    metrics: dict[str, MetricGain | None] = {}
    """Null for a tail that the samples cannot support."""
    requests: dict[str, RequestSummary] = {}
    """Of servers: the `baseline`'s and the `variant`'s."""
    baseline_latency_s: float | None = None
    variant_latency_s: float | None = None
    baseline_peak_memory_bytes: int | None = None
    variant_peak_memory_bytes: int | None = None
    proofs: list[Proof] = []
    measurement: Measurement | None = None
    accuracy_detail: AccuracyDetail | None = None
    evaluation: Evaluation | None = None
    ceiling: Ceiling | None = None
    operators: list[OperatorSaving] | None = None
    explanation: dict[str, Any] | None = None
    explanation_report: str | None = None
    media: list[str] = []
    losses: dict[str, list[float]] = {}
    """Of a step that trains: the `baseline`'s and the `variant`'s, in the calls that were checked."""
    stragglers: list[Straggler] = []
    warnings: list[str] = []
    failed_stage: str | None = None
    log: str | None = None
    log_tail: str | None = None

    @property
    def accuracy_reason(self) -> str | None:
        return self.accuracy_detail.reason if self.accuracy_detail else None


class Skipped(_Stored):
    name: str
    reason: str


class SearchTime(_Stored):
    budget_s: float
    spent_s: float
    allow: str
    not_reached: list[str] = []
    """What was allowed, and was left untried for want of time."""


class TrialRecord(_Stored):
    """A candidate of a search. Its figures chose the best, so they are no proof."""

    number: int
    name: str
    optimizations: list[Row]
    env: dict[str, str]
    params: Row = {}
    outcome: str
    """A verdict, or `not_checked`, `not_allowed`, `timed_out` or `unfinished`."""
    reason: str
    looks: int
    cost_s: float
    improvement_pct: float | None = None
    margin_pct: float | None = None
    relative_l2: float | None = None
    quality: list[QualityScore] = []
    evaluation: Evaluation | None = None
    """On the half of the examples that the search sees."""
    peak_memory_bytes: int | None = None
    proofs: list[Proof] = []
    log: str | None = None


class Contribution(_Stored):
    """The time that one part saves, as a share of the step without it."""

    part: str
    kept: bool
    improvement_pct: float | None = None
    ci_low_pct: float | None = None
    ci_high_pct: float | None = None
    reason: str = ""


class FewerSteps(_Stored):
    """The job without its lossy parts, cut to the number of steps that saves as much time."""

    steps: int
    accuracy: AccuracyStatus
    reason: str
    quality: list[QualityScore] = []


class Best(Comparison):
    """The exported recipe against the baseline."""

    name: str
    optimizations: list[Row]
    env: dict[str, str]
    params: Row = {}
    """The workload's parameters that it changes."""
    command: list[str] | None = None
    """Of a command or a server: the whole line, with its placeholders."""
    speedup: float
    startup_s: float
    """What a first process spends on applying and compiling it, with empty caches."""
    restart_s: float | None = None
    """The same for a later process, whose caches are warm."""
    break_even_steps: int | None
    """Null if the metric that decides has gained and a step's time has not."""
    contributions: list[Contribution]
    fewer_steps: FewerSteps | None = None


class Roofline(_Stored):
    """What the device can do in one precision."""

    operations_per_s: float
    bytes_per_s: float
    weight_bytes: float
    """The size of one weight."""
    step_s: float
    """The least time for the baseline's products."""


class Floor(_Stored):
    """The work of the matrix products and convolutions in the baseline's step."""

    operations: int
    weights_read: int
    precisions: dict[str, Roofline]
    baseline_s: float
    """Roughly, from the search."""
    baseline_precision: str


class WorkloadInfo(_Stored):
    kind: str
    model: str | None = None
    ranks: int | None = None
    params: dict[str, Any] = {}
    notes: list[str] = []
    media: list[str] = []


class ProgramGain(_Stored):
    """A time in the program itself, without and with its recipes."""

    verdict: Verdict
    baseline_s: float
    variant_s: float
    improvement_pct: float
    ci_low_pct: float | None
    ci_high_pct: float | None


class ProgramLayer(_Stored):
    name: str
    """With `*` for each index. The figures are sums over those layers."""
    class_name: str
    calls: int
    total_s: float


class ProgramModel(_Stored):
    """An outermost model of a watched program."""

    name: str
    class_name: str
    identity: Row
    """How it is recognised in another run."""
    expression: str | None
    place: str | None
    """The file and line of its first call, where `expression` names it."""
    entries: list[str]
    called_by: str | None
    device: str
    parameters: int
    calls: int
    total_s: float
    share_pct: float
    layers: list[ProgramLayer] = []
    notes: list[str] = []
    not_tuned: str | None = None
    """Why it is left alone."""
    run: str | None = None
    """The folder of its tuning, within this run's."""
    fault: str | None = None
    recipe: str | None = None
    gain: ProgramGain | None = None
    """Of its calls."""
    startup_s: float | None = None
    """For applying its recipe and warming it up."""

    @property
    def label(self) -> str:
        return f"{self.expression} ({self.class_name})" if self.expression else self.class_name

    @property
    def entered_by(self) -> str:
        return " and ".join(self.entries) + (f" from {self.called_by}" if self.called_by else "")


class WatchedProgram(_Stored):
    command: list[str] = []
    total_s: float
    importing_s: float
    loading_s: float
    other_s: float
    lines: dict[str, float]
    """The costliest lines of the program's own code, with their seconds."""
    models: list[ProgramModel]
    gain: ProgramGain | None = None
    """Of its wall time, over `pairs` runs on each side."""
    pairs: int = 0
    first_run_s: float | None = None
    """With the recipes, before anything was compiled for them."""
    warnings: list[str] = []
    fault: str | None = None
    """Why it has no `gain`, although it has recipes."""

    @property
    def most_gain_pct(self) -> float:
        return sum(model.share_pct for model in self.models if not model.not_tuned)


class Result(BaseModel):
    """Every job's result has these keys. A file holds only those that its run has set."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    schema_version: int
    fusebench_version: str
    run_id: str
    flow: str
    name: str
    host: str
    status: RunStatus
    error: str | None = None
    started_at: str
    finished_at: str | None = None
    flow_run_id: str | None = None
    report_url: str | None = None
    device: str | None = None
    fingerprint: dict[str, str | None] = {}
    health: Row | None = None
    notes: list[str] = []
    warnings: list[str] = []
    comparisons: list[Comparison] = []


class SharedFields(TypedDict, total=False):
    """These are the keys of `Result` that a run sets as it goes."""

    flow_run_id: str
    report_url: str | None
    device: str | None
    fingerprint: Mapping[str, str | None]
    health: Row | None
    notes: list[str]
    warnings: list[str]
    comparisons: list[Comparison]


class BenchmarkResult(Result):
    min_effect_pct: float | None = None
    workload: WorkloadInfo | None = None
    source: Row | None = None


class TuneResult(BenchmarkResult):
    search: SearchTime | None = None
    floor: Floor | None = None
    trials: list[TrialRecord] = []
    skipped: list[Skipped] = []
    best: Best | None = None
    recipe: str | None = None
    """Its folder, within the run's."""
    quick_start: Best | None = None
    """The best that starts quickly, where `best` does not."""
    quick_start_recipe: str | None = None
    conclusion: str | None = None
    """Why there is no best."""
    program: WatchedProgram | None = None
    """For an unchanged program. Each of its models has a tuning of its own, and the keys above are empty."""


class BisectResult(BenchmarkResult):
    bisect: Row | None = None
    """Its answer. The probes are in bisect.json."""


class AutofuseResult(Result):
    engine: str = ""
    operators: list[Row] | None = None
    whole_model: Row | None = None
    totals: Row | None = None
    exported_workbook: str | None = None


class AnalyzeResult(Result):
    complete: bool | None = None
    step_wall_us: float | None = None
    slow_rank: Row | None = None
    links: list[Row] = []
    long_collectives: list[Row] = []
    devices: list[Row] = []


class CompareResult(Result):
    complete: bool | None = None
    step_wall_us: Row | None = None
    step_spread: Row | None = None
    ranks: list[Any] = []
    baseline_steps: int | None = None
    variant_steps: int | None = None
    per_step: bool | None = None
    overall: list[Row] = []
    replacements: list[Row] = []
    ops: list[Row] = []


class ProfileResult(AnalyzeResult):
    command: list[str] | None = None
    cwd: str | None = None
    log: str | None = None
    profiler: str | None = None
    usage: Row | None = None
    capture_notes: list[str] = []
    program: WatchedProgram | None = None


class KernelResult(Result):
    kernels: list[Row] | None = None
    pairs: list[Row] | None = None
    prints: Row | None = None
    timing_valid: bool | None = None


class AccuracyResult(Result):
    layers: Row | None = None


class SuiteResult(Result):
    cells: list[Row] = []
