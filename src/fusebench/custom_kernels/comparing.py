"""Two versions of a kernel side by side."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusebench.custom_kernels.model import Launch
from fusebench.errors import InputError


@dataclass(frozen=True)
class Kernel:
    """The launches of one name."""

    launches: Sequence[Launch]

    @property
    def durations_us(self) -> list[float]:
        return sorted(launch.duration_us for launch in self.launches if launch.duration_us is not None)

    @property
    def duration_us(self) -> float | None:
        return statistics.median(self.durations_us) if self.durations_us else None

    @property
    def typical(self) -> Launch:
        """Return the launch of median duration, which is the one that is shown in detail."""
        timed = [launch for launch in self.launches if launch.duration_us is not None] or self.launches
        return sorted(timed, key=lambda launch: launch.duration_us or 0)[(len(timed) - 1) // 2]


@dataclass(frozen=True)
class CounterChange:
    topic: str
    what: str
    unit: str
    baseline: float | None
    variant: float | None
    delta: float | None


@dataclass(frozen=True)
class KernelPair:
    baseline_name: str | None
    variant_name: str | None
    baseline_us: float | None
    variant_us: float | None
    delta_us: float | None
    improvement_pct: float | None
    baseline_bound: str | None
    variant_bound: str | None
    differences: list[CounterChange]
    warnings: list[str]


def kernels_of(launches: Sequence[Launch]) -> list[Kernel]:
    """Group launches by kernel, longest first."""
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.source, launch.name].append(launch)
    return sorted(map(Kernel, groups.values()), key=lambda kernel: -(kernel.duration_us or 0))


def compare(baseline: Sequence[Launch], variant: Sequence[Launch], timed: bool = True) -> list[KernelPair]:
    """Pair the kernels of two sides. Without `timed`, a side ran with debug prints, and no gain is given."""
    shared = {launch.source for launch in baseline} & {launch.source for launch in variant}
    if not shared:
        raise InputError(
            f"The baseline is from the {baseline[0].source} and the variant from the {variant[0].source}. "
            "Their times cannot be compared: profile both in the same way."
        )
    source = min(shared)
    old, new = (
        kernels_of([launch for launch in side if launch.source == source]) for side in (baseline, variant)
    )
    pairs: list[tuple[Kernel | None, Kernel | None]] = []
    # By name; then without the hash of a build; and last, the only kernel of each side, whatever its name.
    only = len(old) == len(new) == 1
    for key in (str, lambda name: re.sub("_[0-9a-f]{32}", "", name), lambda name: "" if only else name):
        olds, news = ([key(kernel.typical.name) for kernel in side] for side in (old, new))
        unique = [name for name in olds if olds.count(name) == news.count(name) == 1]
        pairs += [(old[olds.index(name)], new[news.index(name)]) for name in unique]
        old = [kernel for kernel, name in zip(old, olds, strict=True) if name not in unique]
        new = [kernel for kernel, name in zip(new, news, strict=True) if name not in unique]
    pairs += [(kernel, None) for kernel in old] + [(None, kernel) for kernel in new]
    return [_pair(before, after, timed) for before, after in pairs]


def _pair(old: Kernel | None, new: Kernel | None, timed: bool) -> KernelPair:
    before, after = (kernel.duration_us if kernel else None for kernel in (old, new))
    delta = _minus(after, before) if timed else None
    launches = [kernel.typical if kernel else None for kernel in (old, new)]
    names = [launch.name if launch else None for launch in launches]
    bounds = [launch.bound.kind if launch and launch.bound else None for launch in launches]
    return KernelPair(
        baseline_name=names[0],
        variant_name=names[1],
        baseline_us=before,
        variant_us=after,
        delta_us=delta,
        improvement_pct=-100 * delta / before + 0.0 if delta is not None and before else None,
        baseline_bound=bounds[0],
        variant_bound=bounds[1],
        differences=_differences(old.typical, new.typical) if old and new else [],
        warnings=list(_warnings(old, new)) if old and new else [],
    )


def _minus(after: float | None, before: float | None) -> float | None:
    return None if after is None or before is None else after - before


def _measures(launch: Launch) -> dict[tuple[str, str, str], float]:
    measures = {("Pipes", f"{pipe.core_kind} {pipe.pipe}", "us"): pipe.mean_us for pipe in launch.pipes}
    for balance in launch.balance:
        measures["Blocks", f"{balance.core_kind} cores", ""] = balance.cores
        measures["Blocks", f"slowest {balance.core_kind} core", "us"] = balance.max_us
    measures |= {
        (figure.topic, f"{figure.core_kind} {figure.name}", figure.unit): figure.mean
        for figure in launch.figures
    }
    cycles: Counter[tuple[str, str, str]] = Counter()
    for spot in launch.instructions:
        cycles["Instructions", f"{spot.pipe} {spot.what}", "cycles"] += spot.cycles
    return measures | dict(cycles.most_common())


def _differences(old: Launch, new: Launch) -> list[CounterChange]:
    before, after = _measures(old), _measures(new)
    differences = []
    for key in before | after:
        # An instruction that a side's table does not list never ran there. A counter may just be uncollected.
        absent = 0 if key[2] == "cycles" and old.instructions and new.instructions else None
        was, now = before.get(key, absent), after.get(key, absent)
        differences.append(CounterChange(*key, was, now, _minus(now, was)))
    return differences


def _warnings(old: Kernel, new: Kernel) -> Iterator[str]:
    before, after = old.typical, new.typical
    for side, launch in (("Baseline", before), ("Variant", after)):
        yield from (f"{side}: {warning}" for warning in launch.warnings)
    for what, key in (("clock (MHz)", "frequency_mhz"), ("device", "device_id"), ("Block Dim", "block_dim")):
        was, now = getattr(before.info, key), getattr(after.info, key)
        if None not in (was, now) and was != now:
            yield f"The {what} differs: {was:g} against {now:g}."
    olds, news = old.durations_us, new.durations_us
    if before.source == "device" and olds and news:
        if min(len(olds), len(news)) == 1:
            yield "A side has one launch, so the noise is unknown. Raise launch_count to see it."
        elif olds[0] <= news[-1] and news[0] <= olds[-1]:
            yield "The two sides' launches overlap in duration, so the difference may be noise."
