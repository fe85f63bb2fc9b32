"""What the counters of one launch say: pipes, arithmetic, memory, cache, conflicts, balance, bound."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fusebench.custom_kernels.bound import bound_by
from fusebench.custom_kernels.counters import BasicInfo, Core
from fusebench.custom_kernels.model import Balance, Bound, Figure, Launch, Pipe
from fusebench.custom_kernels.roofline import rooflines

PIPES = ("cube", "vec", "scalar", "mte1", "mte2", "mte3", "fixpipe")
# Counters come from replays of the kernel, so they may exceed its duration a little, but not this much.
_IMPOSSIBLE = 1.5
_UNEVEN_PCT = 10
_CONFLICT_PCT = 5


def summarize(name: str, info: BasicInfo, cores: Sequence[Core]) -> Launch:
    sound = [core for core in cores if _is_sound(core, info)]
    whole = len(sound) == len(cores) and info.cores is not None
    figures = list(_figures(sound, info.cores if whole else None))
    balance = _balance(sound)
    bound = _bound(sound)
    return Launch(
        name=name,
        index=0,
        source="device",
        info=info,
        duration_us=info.duration_us,
        bound=bound,
        pipes=_pipes(sound, info.duration_us),
        balance=balance,
        figures=figures,
        rooflines=rooflines(info, sound) if whole else [],
        cores=sound,
        warnings=list(_warnings(info, cores, sound)),
        advice=[*([bound.advice] if bound else []), *_advice(balance, figures)],
    )


def _is_sound(core: Core, info: BasicInfo) -> bool:
    time = core.time_us
    if time is None:
        return True
    if time < 0 or (info.duration_us and time > _IMPOSSIBLE * info.duration_us):
        return False
    limit = _IMPOSSIBLE * (info.duration_us or time)
    return all(0 <= busy <= limit for busy in _busy_us(core).values())


def _busy_us(core: Core) -> dict[str, float]:
    return {pipe: busy for pipe in PIPES if (busy := core.value(f"{pipe}_time(us)")) is not None}


def _by_kind(cores: Sequence[Core]) -> dict[str, list[Core]]:
    kinds = defaultdict(list)
    for core in cores:
        kinds[core.kind].append(core)
    return kinds


def _pipes(cores: Sequence[Core], duration_us: float | None) -> list[Pipe]:
    """Work out pipe use from times, since the files' ratios divide by the core's time or the task's."""
    pipes = []
    for kind, group in _by_kind(cores).items():
        for pipe in PIPES:
            timed = [(busy[pipe], core.time_us) for core in group if pipe in (busy := _busy_us(core))]
            if timed:
                mean = statistics.fmean(busy for busy, _ in timed)
                core_us = statistics.fmean(t or 0 for _, t in timed) if all(t for _, t in timed) else None
                most = max(busy for busy, _ in timed)
                pipes.append(Pipe(kind, pipe, mean, most, _pct(mean, core_us), _pct(mean, duration_us)))
    return pipes


def _pct(part: float, whole: float | None) -> float | None:
    return 100 * part / whole if whole else None


def _balance(cores: Sequence[Core]) -> list[Balance]:
    balance = []
    for kind, group in _by_kind(cores).items():
        times = {core.label: core.time_us for core in group if core.time_us is not None}
        if times:
            balance.append(Balance.of(kind, times))
    return balance


def _bound(cores: Sequence[Core]) -> Bound | None:
    busy = [(time, core.kind, pipe) for core in cores for pipe, time in _busy_us(core).items()]
    slowest = max((core.time_us or 0 for core in cores), default=0)
    if not busy or not slowest:
        return None
    time, kind, pipe = max(busy)
    return bound_by(kind, pipe, 100 * time / max(slowest, time))


def _figures(cores: Sequence[Core], expected: int | None) -> Iterator[Figure]:
    for kind, group in _by_kind(cores).items():
        columns = dict.fromkeys(
            (file, column) for core in group for file, values in core.counters.items() for column in values
        )
        for file, column in columns:
            topic = topic_of(file, column)
            if topic is None:
                continue
            having = [core for core in group if column in core.counters.get(file, {})]
            scale = 100 if column.endswith(("_ratio", "_miss_rate")) else 1
            values = [scale * core.counters[file][column] for core in having]
            unit = "%" if scale == 100 else _unit(column)
            weights = [_accesses(core, column) for core in having] if topic == "L2 cache" else []
            weighted = unit == "%" and any(weights)
            mean = float(np.average(values, weights=weights)) if weighted else statistics.fmean(values)
            all_there = len([core for core in cores if file in core.counters]) == expected
            adds_up = all_there and len(having) == len(group) and unit in ("", "KB")
            total = math.fsum(values) if adds_up else None
            yield Figure(topic, kind, column, unit, len(values), mean, min(values), max(values), total)


def topic_of(file: str, column: str) -> str | None:
    """Return the topic of a counter, or None for what the pipes' table already says."""
    if column in ("time(us)", "total_cycles"):
        return None
    if "(gb/s)" in column:
        return "Active bandwidth" if "active_bw" in column else "Bandwidth"
    if file == "PipeUtilization":
        repeated = re.fullmatch(rf"({'|'.join(PIPES)})_(time\(us\)|ratio)", column)
        return None if repeated else "Scalar unit"
    if file.startswith("Memory"):
        return None if column.endswith("_ratio") else "Data moved"
    return {"ArithmeticUtilization": "Arithmetic", "L2Cache": "L2 cache"}.get(file, "Conflicts")


def _unit(column: str) -> str:
    units = {"(gb/s)": "GB/s", "(kb)": "KB", "(%)": "%", "(us)": "us"}
    return next((unit for mark, unit in units.items() if mark in column), "")


def _accesses(core: Core, rate: str) -> float:
    """Count a core's accesses to the cache, which is its weight in a hit rate over several cores."""
    direction = next((word for word in ("read", "write") if word in rate), "")
    counts = core.counters["L2Cache"].items()
    return sum(n for name, n in counts if direction in name and re.search("_(hit|miss|miss_allocate)$", name))


def _warnings(info: BasicInfo, cores: Sequence[Core], sound: Sequence[Core]) -> Iterator[str]:
    if info.duration_us is None:
        yield "The kernel's duration is unknown: OpBasicInfo is missing or does not give it."
    if not cores:
        yield "There are no counters. Collect again with the metrics at Default."
    if len(sound) < len(cores):
        yield f"{len(cores) - len(sound)} of the cores report impossible times, and are left out."
    for file in dict.fromkeys(file for core in cores for file in core.counters):
        rows = sum(file in core.counters for core in cores)
        if info.cores and rows < info.cores:
            yield f"{file} has {rows} of the {info.cores} cores. Its figures cover those alone."
    if info.frequency_mhz and info.rated_frequency_mhz and info.frequency_mhz < info.rated_frequency_mhz:
        yield (
            f"The chip ran at {info.frequency_mhz:g} MHz, under its rated {info.rated_frequency_mhz:g}. "
            "Raise warm_up."
        )


def _advice(balance: Sequence[Balance], figures: Sequence[Figure]) -> Iterator[str]:
    longest = max(balance, key=lambda balance: balance.max_us, default=None)
    if longest and (longest.imbalance_pct or 0) >= _UNEVEN_PCT:
        yield (
            f"The {longest.core_kind} blocks are uneven: {longest.min_us:,.2f} to {longest.max_us:,.2f} us. "
            f"Tiling them evenly could save up to {longest.imbalance_pct:.0f}%."
        )
    for figure in figures:
        if (
            figure.name in ("vec_bank_cflt_ratio", "vec_bankgroup_cflt_ratio")
            and figure.mean >= _CONFLICT_PCT
        ):
            yield (
                f"Bank conflicts in UB block {figure.mean:.1f}% of the cycles ({figure.name}). "
                "Offset the operands' addresses, or change their strides."
            )
