"""One launch under `msprof op simulator`: hot instructions and source lines, and the pipes' timeline."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from fusebench.custom_kernels.bound import bound_by
from fusebench.custom_kernels.model import Balance, HotSpot, Launch, Pipe, PipeLane
from fusebench.custom_kernels.rows import read_rows
from fusebench.errors import InputError
from fusebench.files import natural_key, read_text

MAX_TRACE_BYTES = 1 << 30
_DRAWN_CORES = 3
_DRAWN_SLICES = 1500
_PIPES = {"CUBE": "cube", "VECTOR": "vec", "SCALAR": "scalar", "FIXP": "fixpipe", "FIXPIPE": "fixpipe"}
_PIPES |= {f"MTE{number}": f"mte{number}" for number in (1, 2, 3)}
_SYNCHRONISING = re.compile(r"BAR|(SET|WAIT)_(FLAG|EVENT|CROSS|INTRA).*", re.IGNORECASE)
_TOOLKIT = re.compile(r"/(tikcpp|tikcfw|ascendc|asc/(impl|include)|ccec_compiler|bisheng_compiler)/")

_Slices = list[tuple[float, float, str]]
_Cores = dict[str, dict[str, _Slices]]


class _Event(msgspec.Struct):
    ph: str = ""
    name: str = ""
    pid: str | int = ""
    tid: str | int = ""
    ts: float | None = None
    dur: float | None = None


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]


def read_simulation(name: str, tables: Mapping[tuple[str, str], Path], traces: Sequence[Path]) -> Launch:
    """Read a launch. `tables` maps a core and `instr` or `code` to a file. `traces` hold each core once."""
    instructions = _summed(spot for key, path in tables.items() if key[1] == "instr" for spot in _instr(path))
    lines = _summed(spot for key, path in tables.items() if key[1] == "code" for spot in _code(path))
    warnings = [] if lines else ["There are no source lines. Build the kernel with -g to get them."]
    launch = Launch(name, 0, "simulator", instructions=instructions, lines=lines, warnings=warnings)
    try:
        cores = _read_traces(traces)
    except InputError as error:
        return replace(launch, warnings=[*warnings, f"There is no timeline: {error}"])
    if not cores:
        return replace(launch, warnings=[*warnings, "There is no timeline: trace.json is missing or empty."])
    spans = {core: _span(lanes) for core, lanes in cores.items()}
    times = {core: end - start for core, (start, end) in spans.items()}
    drawn = sorted(sorted(times, key=times.__getitem__)[-_DRAWN_CORES:], key=natural_key)
    timeline = [
        PipeLane(core, pipe, _thinned(slices, times[core]))
        for core in drawn
        for pipe, slices in cores[core].items()
    ]
    launch = replace(launch, timeline=timeline, trace_file=str(traces[0]))
    events = sum(len(slices) for lanes in cores.values() for slices in lanes.values())
    calls = sum(spot.calls for spot in instructions)
    if events < calls / 2:
        partial = f"The trace has {events:,} of at least {calls:,} instructions, so no time is taken from it."
        return replace(launch, warnings=[*warnings, partial])
    return _timed(launch, cores, times, max(end for _, end in spans.values()) - min(spans.values())[0])


def _timed(launch: Launch, cores: _Cores, times: Mapping[str, float], duration_us: float) -> Launch:
    kinds = defaultdict(list)
    for core in sorted(cores, key=natural_key):
        kinds["cube" if "cube" in core else "vector" if "vec" in core else "core"].append(core)
    pipes = []
    for kind, group in kinds.items():
        core_us = statistics.fmean(times[core] for core in group)
        for lane, pipe in _PIPES.items():
            if core_us and any(lane in cores[core] for core in group):
                busy = [_busy_us(cores[core].get(lane, [])) for core in group]
                mean = statistics.fmean(busy)
                pipes.append(
                    Pipe(kind, pipe, mean, max(busy), 100 * mean / core_us, 100 * mean / duration_us)
                )
    top = max(pipes, key=lambda pipe: pipe.max_us, default=None)
    bound = bound_by(top.core_kind, top.pipe, 100 * top.max_us / max(times.values())) if top else None
    return replace(
        launch,
        duration_us=duration_us,
        pipes=pipes,
        balance=[Balance.of(kind, {core: times[core] for core in group}) for kind, group in kinds.items()],
        bound=bound,
        advice=[bound.advice] if bound else [],
    )


def _instr(path: Path) -> Iterator[HotSpot]:
    for row in read_rows(path, ("instr", "pipe", "call_count", "cycles")):
        yield HotSpot(
            what=row.texts.get("instr") or "",
            calls=row.count("call_count"),
            cycles=row.count("cycles"),
            time_us=row.numbers.get("running_time(us)"),
            pipe=row.texts.get("pipe"),
            address=_address(row.texts.get("addr", "")),
            detail=row.texts.get("detail"),
        )


def _address(cell: str) -> str | None:
    """Write an address in hex, as the trace does. A spreadsheet may have grouped its decimal digits."""
    digits = re.sub(r"[.,]0{1,2}$|[\s.,](?=[0-9]{3})", "", cell)
    return hex(int(digits)) if re.fullmatch("[0-9]{1,20}", digits) else cell or None


def _code(path: Path) -> Iterator[HotSpot]:
    for row in read_rows(path, ("code", "call_count", "cycles")):
        line, time_us = row.texts.get("code") or "", row.numbers.get("running_time(us)")
        in_toolkit = bool(_TOOLKIT.search(line))
        yield HotSpot(line, row.count("call_count"), row.count("cycles"), time_us, in_toolkit=in_toolkit)


def _summed(spots: Iterator[HotSpot]) -> list[HotSpot]:
    total: dict[tuple[str | None, ...], HotSpot] = {}
    for spot in spots:
        key = spot.what, spot.address, spot.pipe
        if old := total.get(key):
            time_us = None if old.time_us is None or spot.time_us is None else old.time_us + spot.time_us
            spot = replace(
                old, calls=old.calls + spot.calls, cycles=old.cycles + spot.cycles, time_us=time_us
            )
        total[key] = spot
    return sorted(total.values(), key=lambda spot: -spot.cycles)


def _read_traces(paths: Sequence[Path]) -> _Cores:
    cores: _Cores = defaultdict(lambda: defaultdict(list))
    for path in paths:
        try:
            events = msgspec.json.decode(read_text(path, MAX_TRACE_BYTES), type=_Trace, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path} is cut short or not a trace ({error}).") from None
        begun: dict[tuple[object, ...], list[float]] = defaultdict(list)
        for event in sorted(events.trace_events, key=lambda event: event.ts or 0):
            # Other processes hold counters, such as the memory paths' throughput.
            if event.ts is None or not str(event.pid).startswith("core"):
                continue
            lane, key = str(event.tid).upper(), (event.pid, event.tid, event.name)
            if event.ph == "X":
                cores[str(event.pid)][lane].append((event.ts, max(event.dur or 0, 0), event.name))
            elif event.ph == "B":
                begun[key].append(event.ts)
            elif event.ph == "E" and begun[key]:
                start = begun[key].pop()
                cores[str(event.pid)][lane].append((start, event.ts - start, event.name))
    return {core: {lane: sorted(slices) for lane, slices in lanes.items()} for core, lanes in cores.items()}


def _span(lanes: Mapping[str, _Slices]) -> tuple[float, float]:
    ends = (start + length for slices in lanes.values() for start, length, _ in slices)
    return min(slices[0][0] for slices in lanes.values()), max(ends)


def _busy_us(slices: _Slices) -> float:
    """Return the union of the instructions, which overlap while they queue. Waiting is not work."""
    busy, reached = 0.0, float("-inf")
    for start, length, name in slices:
        if not _SYNCHRONISING.fullmatch(name) and start + length > reached:
            busy += start + length - max(start, reached)
            reached = start + length
    return busy


def _thinned(slices: _Slices, span_us: float) -> _Slices:
    """Merge the slices that start within one sliver of the span, so that few enough remain to draw."""
    if len(slices) <= _DRAWN_SLICES:
        return slices
    slivers = defaultdict(list)
    for piece in slices:
        slivers[int((piece[0] - slices[0][0]) / (span_us or 1) * _DRAWN_SLICES)].append(piece)
    merged = []
    for group in slivers.values():
        name = Counter(name for _, _, name in group).most_common(1)[0][0]
        length = max(start + length for start, length, _ in group) - group[0][0]
        merged.append((group[0][0], length, f"{name} and {len(group) - 1} more" if group[1:] else name))
    return merged
