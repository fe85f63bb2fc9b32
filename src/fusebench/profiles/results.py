"""What an analysis and a comparison find, as stored in analysis.json and comparison.json."""

from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from fusebench.errors import InputError
from fusebench.files import atomic

FORMAT_VERSION = 1
ANALYSIS = "analysis.json"
COMPARISON = "comparison.json"
LARGEST_CALLS = 5000


class Total(Struct, frozen=True):
    name: str
    detail: str
    count: int
    total_us: float
    mean_us: float | None
    max_us: float | None
    share: float | None


class HostTotal(Struct, frozen=True):
    """A total includes the calls within; self times add up."""

    name: str
    count: int
    total_us: float
    self_us: float | None
    device_total_us: float | None
    device_self_us: float | None


class StepTime(Struct, frozen=True):
    """Computing, exposed communication and free add up to the total: from the first task to the last."""

    step: int | None
    total_us: float
    computing_us: float
    exposed_us: float
    free_us: float
    overlapped_us: float | None
    preparing_us: float | None
    wall_us: float | None = None
    """From the step's start to the next one's."""

    @property
    def whole_us(self) -> float:
        """Return the wall time, unless that is unknown or the device's work outlasts it."""
        return (
            self.total_us if self.wall_us is None else max(self.wall_us, self.computing_us + self.exposed_us)
        )

    @property
    def idle_us(self) -> float:
        """Return the part of `whole_us` without a kernel or a collective, waiting for data included."""
        return max(self.whole_us - self.computing_us - self.exposed_us, 0)


class Allocated(Struct, frozen=True):
    name: str
    count: int
    total_mb: float
    largest_mb: float


class Memory(Struct, frozen=True):
    peak_allocated_mb: float | None
    peak_reserved_mb: float | None
    peak_process_mb: float | None
    growth_mb_per_step: float | None
    trend: list[tuple[float, float | None, float | None]]
    """Milliseconds from the first record, allocated MB and reserved MB."""
    by_operator: list[Allocated]
    largest: list[tuple[str, float]]


class Traffic(Struct, frozen=True):
    """One type of collective: its waiting if `link` is empty, otherwise what it sent over that link."""

    name: str
    link: str
    wait_us: float | None
    transit_us: float | None
    size_mb: float | None
    gb_per_s: float | None
    idle_us: float | None = None
    total_us: float | None = None
    """Waiting, transit and idle add up to it."""


class Bandwidth(Struct, frozen=True):
    """A rank is None where its capture is missing, and only its place in a group is known."""

    source: str
    target: str
    source_rank: int | None
    target_rank: int | None
    transport: str
    size_mb: float
    transit_us: float
    gb_per_s: float
    of_usual_pct: float | None
    """Its speed against that of the links of its kind that carry like loads."""
    slow: bool


class LongCollective(Struct, frozen=True):
    """One call, on all the ranks that were captured. Nobody is late if they came together."""

    name: str
    step: int | None
    ranks: int
    duration_us: float
    wait_us: float
    late: str | None
    late_rank: int | None
    doing: str | None


class PathShare(Struct, frozen=True):
    kind: str
    name: str
    total_us: float


class PathLink(Struct, frozen=True):
    kind: str
    name: str
    start_us: float
    duration_us: float


class CriticalPath(Struct, frozen=True):
    """The first three cover all steps. The chain is that of the step whose path has the median length."""

    length_us: float
    parts_us: dict[str, float]
    largest: list[PathShare]
    step: int | None
    chain: list[PathLink]
    chain_links: int
    """More than `chain` has, if that was cut to the longest."""


class PipeUse(Struct, frozen=True):
    name: str
    total_us: float
    ratios: dict[str, float | None]


class SlowCall(Struct, frozen=True, array_like=True):
    name: str
    op_type: str
    shapes: str
    step: int | None
    start_us: float | None
    duration_us: float
    operator: str
    module: str


class Track(Struct, frozen=True):
    name: str
    names: list[str]
    starts_us: list[float]
    durations_us: list[float]
    kinds: list[str] = []
    shapes: list[str] = []


class TypicalStep(Struct, frozen=True):
    """The order of calls that most steps have, with each call's mean time over those steps."""

    names: list[str]
    shapes: list[str]
    durations_us: list[float]
    covers_steps: int


class RangeTotal(Struct, frozen=True):
    name: str
    count: int
    host_us: float
    kernel_us: float | None


class Bottleneck(Struct, frozen=True):
    kind: Literal["compute", "memory", "communication", "host"]
    evidence: str


class PhaseTime(Struct, frozen=True):
    """The mean step of one phase of a model server, such as prefill or decode."""

    name: str
    steps: list[int]
    batch: float
    wall_us: float | None
    computing_us: float | None
    exposed_us: float | None
    idle_us: float | None
    bottleneck: str | None


class Fusion(Struct, frozen=True):
    name: str
    sequence: list[str]
    count: int
    total_us: float
    gain_us: float
    change: str


class Advice(Struct, frozen=True):
    rule: str
    title: str
    evidence: str
    change: str
    at_stake_us: float | None = None
    max_gain_us: float | None = None
    max_gain_pct: float | None = None


class Sums(Struct, kw_only=True):
    """Those tables of a device that a comparison divides by the steps."""

    ops: list[Total] | None
    by_shape: list[Total]
    by_name: list[Total]
    by_core: list[Total]
    by_class: list[Total]
    collectives: list[Total] | None
    copies: list[Total]
    traffic: list[Traffic]
    operators: list[HostTotal]
    modules: list[HostTotal]
    api: list[HostTotal]


class DeviceProfile(Sums, kw_only=True):
    """One device of one rank, or the host if the profile has no device. Times cover all selected steps."""

    kind: Literal["npu", "cuda", "host"]
    rank: int | None
    device_id: int | None
    chip: str | None
    setup: dict[str, str] = {}
    source: str
    folder: str | None = None
    """Where its Parquet files and its trace are, from the run folder."""
    steps: list[int]
    step_count: int | None
    marked_step_us: float | None
    """The mean length of the host's step marks."""
    op_key: Literal["type", "name"] | None
    ops_whole: bool
    kernel_count: int | None
    kernel_total_us: float | None
    step_times: list[StepTime]
    all_steps: StepTime | None
    host_whole: bool
    ranges: list[RangeTotal]
    memory: Memory | None
    pipes_by_core: list[PipeUse]
    pipes_by_type: list[PipeUse]
    bottleneck: Bottleneck | None
    call_count: int
    largest_calls: list[SlowCall]
    timeline: list[Track]
    timeline_cut: bool
    heat: list[tuple[str, list[float]]]
    """For the largest operators: their time in each step, or in equal slices of a single step."""
    typical_step: TypicalStep | None = None
    over_threshold: list[Total] = []
    fusions: list[Fusion] = []
    advice: list[Advice] = []
    step_wall_us: float | None = None
    walls_us: list[float] = []
    """Of the steps that have one. They are known even where the device's times are not."""
    critical_path: CriticalPath | None = None
    in_steps: Sums | None = None
    """Without the work that belongs to no counted step, if there is any."""
    phases: list[PhaseTime] = []
    """Of a model server. All other figures for a step are those of the first."""
    head_start_us: float = 0
    """How long it waited in its first step only because it began that step before another rank."""
    started_early: bool = False
    """Its only step is lengthened by that wait, so it has no wall time and no bottleneck."""

    @property
    def phase(self) -> str | None:
        return self.phases[0].name if self.phases else None

    @property
    def label(self) -> str:
        parts = [f"rank {self.rank}"] * (self.rank is not None)
        parts += [f"device {self.device_id}"] * (self.device_id is not None)
        return ", ".join(parts) or {"host": "host", "npu": "NPU", "cuda": "GPU"}[self.kind]


class SlowRank(Struct, frozen=True):
    label: str
    rank: int | None
    device_id: int | None
    evidence: str


class Analysis(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: str
    devices: list[DeviceProfile]
    gaps: list[str]
    """What is missing or damaged. Any makes the analysis incomplete."""
    notes: list[str]
    slow_rank: SlowRank | None = None
    threshold_us: float | None = None
    links: list[Bandwidth] = []
    long_collectives: list[LongCollective] = []
    job_ranks: int | None = None
    """The least number of ranks that the job had, if the captures tell."""

    @property
    def step_wall_us(self) -> float | None:
        """Return the mean wall time of a step on the slowest rank."""
        return max(
            (device.step_wall_us for device in self.devices if device.step_wall_us is not None), default=None
        )


class Change(Struct, frozen=True):
    """One row on both sides. `delta` is variant less baseline; a side that is not known is None."""

    name: str
    detail: str
    baseline_count: float | None
    variant_count: float | None
    baseline: float | None
    variant: float | None
    delta: float | None
    change_pct: float | None

    @property
    def saving(self) -> float | None:
        return None if self.delta is None else 0.0 - self.delta

    @property
    def gain_pct(self) -> float | None:
        return None if self.change_pct is None else 0.0 - self.change_pct

    @property
    def baseline_mean(self) -> float | None:
        return (
            self.baseline / self.baseline_count if self.baseline is not None and self.baseline_count else None
        )

    @property
    def variant_mean(self) -> float | None:
        return self.variant / self.variant_count if self.variant is not None and self.variant_count else None


class Replacement(Struct, frozen=True):
    """Calls of the baseline and those in their place. Figures are per step where steps are known."""

    before: list[str]
    after: list[str]
    times: float
    before_us: float
    after_us: float
    new_conversions_us: float
    saving_us: float
    """Net of new casts and format conversions."""
    where: list[str] = []
    """Of several ranks, those that have it. Figures are summed over them."""


class Spread(Struct, frozen=True):
    """The wall times of the slowest rank's steps. The last four need three steps."""

    where: str
    steps: int
    mean_us: float
    min_us: float | None = None
    median_us: float | None = None
    max_us: float | None = None
    stdev_us: float | None = None


class ProfileComparison(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    baseline: Analysis
    variant: Analysis
    ranks: list[int | None]
    baseline_steps: int | None
    variant_steps: int | None
    per_step: bool
    op_totals: list[Change]
    """Over the whole of each capture. Everything below is per step if `per_step`."""
    tables: dict[str, list[Change]]
    waterfall: list[tuple[str, float]]
    """The baseline's total, each part of the difference, and the variant's total."""
    replacements: list[Replacement]
    aligned_calls: list[Change]
    aligned_call_count: int
    walls: tuple[Spread | None, Spread | None] = (None, None)
    phases: list[Change] = []
    """The wall time of a step in each phase of a model server. Counts are of steps."""
    not_compared: str | None = None
    """Why the captures do not show which side is faster."""
    gaps: list[str]
    notes: list[str]


StoredT = TypeVar("StoredT", Analysis, ProfileComparison)


class _Versioned(Struct):
    format_version: int


def save(result: Analysis | ProfileComparison, path: Path) -> None:
    with atomic(path) as partial:
        partial.write_bytes(msgspec.json.encode(result))


def load(kind: type[StoredT], path: Path) -> StoredT | None:
    if not path.is_file():
        return None
    data = path.read_bytes()
    try:
        if msgspec.json.decode(data, type=_Versioned).format_version > FORMAT_VERSION:
            raise InputError(f"{path}: written by a newer fusebench. Upgrade to read it.")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error}). Analyse the profile again.") from None
