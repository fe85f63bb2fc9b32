"""Kineto's and Ascend's traces as tables."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.readers.ascend_text import number_after, task_kind
from fusebench.profiles.readers.pairs import join_pairs
from fusebench.profiles.readers.trace_events import Args, Event, TraceFile
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    KERNEL,
    MB,
    UNKNOWN,
    Allocations,
    Array,
    Clock,
    MemoryRecords,
    Profile,
    Schema,
    Spans,
    Steps,
    Table,
    Tasks,
    categorical,
    first_filled,
    look_up,
    mapped,
    nanoseconds,
    pick,
    starts_with,
    texts,
)
from fusebench.render.units import plural

# Where the slices of each category go. The capitalised ones are those of torch 1.x.
_CATEGORIES = {
    "cpu_op": "operator",
    "Operator": "operator",
    "user_annotation": "annotation",
    "python_function": "python",
    "cuda_runtime": "runtime",
    "cuda_driver": "runtime",
    "xpu_runtime": "runtime",
    "privateuse1_runtime": "runtime",
    "Runtime": "runtime",
    "kernel": "gpu",
    "Kernel": "gpu",
    "gpu_memcpy": "gpu_copy",
    "gpu_memset": "gpu_copy",
    "Memcpy": "gpu_copy",
    "Memset": "gpu_copy",
    "Iteration Time": "iteration",
    "GC": "pause",
    None: "ascend",
    "": "ascend",
}
_OVERLAP_ANALYSIS = frozenset({"Computing", "Communication", "Communication(Not Overlapped)", "Free"})
_NO_ARGS = Args()
_SAME_START_NS = 500
# The lanes of torch.autograd.profiler, whose events have no category.
_LEGACY_HOST, _LEGACY_DEVICES = "CPU functions", ("CUDA functions", "NPU functions")
# Up to this many lost events, or this share of them, cost only themselves. More, and the times are withheld.
_FEW_EVENTS, _FEW_SHARE = 2, 0.01
_GPU_SYNCHRONISE = "<built-in function _cuda_synchronize>"
# Calls that only a GPU makes, and calls that only a CPU makes or that fusebench adds to its own captures.
_GPU_WORK = re.compile(
    r"^(cu|hip|ur|ze)\w*Launch|^aten::(_?cudnn|miopen)_|^aten::_(flash|efficient)_attention_|^nccl:"
)
_CPU_WORK = re.compile(
    r"mkl|onednn|_for_cpu|cpp_fused|^aten::(resolve_conj|_?slow_conv|thnn_conv)|^fusebench::"
)
_DEVICE_PARTS = ("gpu", "gpu_copy", "npu", "ascend")


def rank_in(text: str) -> int | None:
    found = re.search(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,9})', text)
    return int(found[1]) if found else None


class Trace:
    """Reads the files of one capture into `profile`, all but the tasks, which a CSV may tell better."""

    def __init__(self, paths: Sequence[Path], profile: Profile) -> None:
        self._parts: dict[str, list[Any]] = defaultdict(list)
        self._lanes: dict[int, str] = {}
        self._halves: list[Event] = []
        self._lost: Counter[str] = Counter()
        self._unusable = 0
        self._synchronised = False
        self.unread: set[str] = set()
        """The categories of the slices that were passed over."""
        self.whole = True
        for path in paths:
            file = TraceFile(path)
            for events in file:
                self._add(events)
            if file.fault:
                self.whole = False
                profile.gaps.append(file.fault)
            if file.malformed:
                self._lose(list(file.malformed.elements()))
                profile.gaps.append(
                    f"{path.name}: skipped {plural(file.malformed.total(), 'malformed event')}."
                )
            if profile.rank is None:
                profile.rank = rank_in(file.surroundings)
            profile.setup.update(re.findall(r'"(cuda_\w+_version)"\s*:\s*"?([\w.]+)', file.surroundings))
            if size := re.search(
                r'"distributedInfo"[^{}]*\{[^{}]*?"world_size"\s*:\s*(\d{1,9})', file.surroundings
            ):
                profile.world_size = int(size[1])
            if chip := re.search(r'"deviceProperties"[^\]]*?"name"\s*:\s*"([^"]*)"', file.surroundings):
                profile.chip = chip[1]
        joined, lone = join_pairs(self._halves)
        self._add(joined)
        if lone:
            self._lose([half.cat or "" for half in lone])
            profile.gaps.append(f"Left out {plural(len(lone), 'begin or end event')} without the other half.")
        if self._unusable:
            profile.gaps.append(f"Left out {plural(self._unusable, 'trace event')} with no valid time.")
        self._judge_losses(profile)
        self._fill(profile)

    def _lose(self, categories: list[str]) -> None:
        self._lost.update(_CATEGORIES.get(category, "") for category in categories)

    def _judge_losses(self, profile: Profile) -> None:
        has_device = bool(self._parts["gpu"] or self._parts["npu"])
        parts = _DEVICE_PARTS if has_device else (*_DEVICE_PARTS, "operator")
        lost = sum(self._lost[part] for part in parts)
        kept = sum(len(batch["name"]) for part in parts for batch in self._parts[part])
        if lost > max(_FEW_EVENTS, _FEW_SHARE * kept):
            self.whole = False
        elif lost:
            profile.notes.append(
                f"{plural(lost, 'lost event')} may have been work, which then counts as idle."
            )
        if unread := sorted(name for name in self.unread if name.startswith(("mtia_ccp", *_LEGACY_DEVICES))):
            profile.gaps.append(
                f"Device events of the kind '{unread[0]}' are not read: only the host's operators are known."
            )
            self.whole, profile.device_unread = False, True

    def _add(self, events: list[Event]) -> None:
        groups: dict[str, list[Event]] = defaultdict(list)
        for event in events:
            phase = event.ph
            if phase == "X":
                groups[_CATEGORIES.get(event.cat, "")].append(event)
            elif phase == "C":
                if event.name == "AI Core Freq":
                    groups["clock"].append(event)
            elif phase in ("B", "E"):
                self._halves.append(event)
            elif event.cat == "async_npu" or event.name == "torch_to_npu":
                groups[phase].append(event)
            elif event.name == "[memory]":
                groups["memory"].append(event)
            elif event.name == "process_name":
                self._lanes[_id(event.pid)] = str(_args(event).name)
        self.unread.update(str(event.cat) for event in groups[""])
        groups["operator"] += self._add_ascend(groups["ascend"])
        self._add_host(groups)
        self._add_cuda(groups)
        self._add_counters(groups["memory"], groups["clock"])
        for phase in "sf":
            flows = groups[phase]
            columns = _ids([e.id for e in flows]), nanoseconds([e.ts for e in flows])
            self._parts[phase].append(np.stack([*columns, _ids([e.tid for e in flows])]))

    def _add_host(self, groups: dict[str, list[Event]]) -> None:
        modules = [event for event in groups["python"] if event.name.startswith(names.MODULE_MARK)]
        self._synchronised |= any(event.name == _GPU_SYNCHRONISE for event in groups["python"])
        shapes = [_shapes(bytes(_args(event).shapes)) for event in groups["operator"]]
        dtypes = [_dtypes(bytes(_args(event).dtypes)) for event in groups["operator"]]
        self._keep("operator", Spans, groups["operator"], shapes=shapes, dtypes=dtypes)
        self._keep("annotation", Spans, groups["annotation"])
        self._keep("module", Spans, modules)
        self._keep("iteration", Spans, groups["iteration"])
        self._keep("pause", Spans, groups["pause"])

    def _add_ascend(self, events: list[Event]) -> list[Event]:
        """Keep Ascend's events. Return the framework's operators, which lack a category in a legacy trace."""
        calls, tasks = [], []
        others: list[Event] = []
        operators: list[Event] = []
        for event in events:
            args = _args(event)
            if args.task_type is not None:
                if (kind := _cached_kind(event.name, str(args.task_type))) is not None:
                    tasks.append((event, kind, str(args.task_type)))
            elif event.pid == _LEGACY_HOST:
                operators.append(event)
            elif "@" in event.name:
                calls.append(event)
            elif args.link_task is None and event.name not in _OVERLAP_ANALYSIS:
                if event.pid in _LEGACY_DEVICES:
                    self.unread.add(str(event.pid))
                else:
                    (operators if event.name.startswith("aten::") else others).append(event)
        self._keep("cann", Spans, calls)
        kinds, cores = [task[1] for task in tasks], texts(task[2] for task in tasks)
        # Until the lanes' names are known, `device` holds the lane.
        slices = [task[0] for task in tasks]
        self._keep("npu", Tasks, slices, kind=kinds, core=cores, device=_ids([e.pid for e in slices]))
        self._keep("other", Tasks, others, device=_ids([e.pid for e in others]))
        return operators

    def _add_cuda(self, groups: dict[str, list[Event]]) -> None:
        calls = groups["runtime"]
        self._keep("runtime", Spans, calls)
        launches = _ids([_args(e).correlation for e in calls]), nanoseconds([e.ts for e in calls])
        self._parts["launch"].append(np.stack([*launches, _ids([e.tid for e in calls])]))
        events = groups["gpu"] + groups["gpu_copy"]
        kinds = [
            COLLECTIVE if _args(e).collective and "at::native" not in e.name else KERNEL
            for e in groups["gpu"]
        ]
        self._keep(
            "gpu",
            Tasks,
            events,
            kind=kinds + [COPY] * len(groups["gpu_copy"]),
            device=_ids([e.pid if _args(e).device is None else _args(e).device for e in events]),
            group=texts(str(_args(e).group or "") for e in events),
            # Replaced by the launch's time once all launches are known.
            launch_ns=_ids([_args(e).correlation for e in events]),
        )

    def _add_counters(self, memory: list[Event], clock: list[Event]) -> None:
        if clock:
            mhz = _floats([_args(event).mhz for event in clock])
            self._parts["clock"].append({"start_ns": nanoseconds([e.ts for e in clock]), "mhz": mhz})
        if not memory:
            return
        args = [_args(event) for event in memory]
        shared = {
            "start_ns": nanoseconds([e.ts for e in memory]),
            "device": _ids([a.device_id for a in args]),
        }
        allocated, reserved = _floats([a.allocated for a in args]), _floats([a.reserved for a in args])
        # The CPU allocator has no pool, and reports 0.
        reserved[reserved == 0] = np.nan
        self._parts["memory"].append({"allocated_mb": allocated / MB, "reserved_mb": reserved / MB, **shared})
        sizes = _floats([a.size for a in args]) / MB
        made = {"size_mb": sizes, "thread": _ids([e.tid for e in memory]), **shared}
        self._parts["allocation"].append({name: column[sizes > 0] for name, column in made.items()})

    def _keep(self, part: str, table: Schema, events: list[Event], **more: Any) -> None:
        if not events:
            return
        more["thread" if table is Spans else "stream"] = _ids([event.tid for event in events])
        more["name"] = texts([event.name for event in events])
        starts = more["start_ns"] = nanoseconds([event.ts for event in events])
        durations = more["duration_us"] = _floats([event.dur for event in events])
        usable = (starts != UNKNOWN) & (durations >= 0) & (durations < 1e15)
        if part != "other":
            self._unusable += (unusable := int((~usable).sum()))
            self._lost[part] += unusable
        columns = {
            name: np.array(values, object) if isinstance(values, list) else values
            for name, values in more.items()
        }
        self._parts[part].append({name: column[usable] for name, column in columns.items()})

    def _table(self, part: str, table: Schema, **more: Any) -> Table:
        """Make one DataFrame of all batches: making one for each would take longer than reading them."""
        if not (batches := self._parts.pop(part, [])):
            return table()
        return table(
            **{name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}, **more
        )

    def _used_gpu(self, profile: Profile, called: set[str]) -> bool:
        """Tell whether a trace without device records is of a program that ran on a GPU.

        CUPTI may have failed to start, and Kineto writes kernels last, so a cut-off trace loses them first.
        """
        if any(map(_GPU_WORK.search, called)) or any(
            (batch["device"] >= 0).any() for batch in self._parts["memory"]
        ):
            return True
        # A trace lists the machine's GPUs even if the program uses none.
        return self._synchronised or (profile.chip is not None and not any(map(_CPU_WORK.search, called)))

    def _fill(self, profile: Profile) -> None:
        parts = self._parts
        on_npu = any(parts[key] for key in ("npu", "cann")) or "Ascend Hardware" in self._lanes.values()
        on_npu = on_npu or any(flows.size for flows in parts["s"])
        called = {
            name
            for part in ("operator", "annotation", "runtime")
            for batch in parts[part]
            for name in batch["name"]
        }
        on_npu = on_npu or any(name.startswith("aclnn") for name in called)
        profile.platform = (
            "npu" if on_npu else "cuda" if parts["gpu"] or self._used_gpu(profile, called) else "cpu"
        )
        operators = self._table("operator", Spans), self._table("annotation", Spans, annotation=True)
        set_host_calls(profile, Spans.join(operators))
        profile.steps = first_filled(profile.steps, _steps(self._table("iteration", Spans), " "))
        profile.modules = modules_among(self._table("module", Spans))
        profile.api = Spans.join([self._table("cann", Spans), self._table("runtime", Spans)])
        if on_npu:
            profile.api["name"] = categorical(
                mapped(profile.api.name, lambda name: name.partition("@")[2] or name)
            )
        profile.pauses = self._table("pause", Spans)
        profile.clock = self._table("clock", Clock)
        memory, made = self._table("memory", MemoryRecords), self._table("allocation", Allocations)
        if profile.platform != "cpu":
            memory, made = (table[table.device != UNKNOWN].reset_index(drop=True) for table in (memory, made))
        profile.memory, profile.allocations = memory, made

    def tasks(self) -> Table:
        if self._parts["gpu"]:
            tasks = self._table("gpu", Tasks)
            ids, times, threads = np.concatenate(self._parts["launch"], axis=1)
            rows = look_up(tasks.launch_ns.to_numpy(), ids)
            tasks["launch_ns"], tasks["launch_thread"] = pick(times, rows), pick(threads, rows)
            return tasks
        others = self._table("other", Tasks, kind=COLLECTIVE)
        lanes = [lane for lane, name in self._lanes.items() if name.startswith(("HCCL", "Communication"))]
        named = starts_with(others.name, "hcom_")
        on_lane = mapped(others.device, lanes.__contains__, bool)
        hardware = self._table("npu", Tasks)
        devices = sorted(set(hardware.device.tolist()))
        collectives = others[named | on_lane]
        if len(collectives):
            # A collective that runs on vector cores is on both lanes.
            hardware = hardware[hardware.kind != COLLECTIVE]
        tasks = Tasks.join([hardware, collectives])
        # The low five bits of a lane's pid are the device.
        tasks["device"] = tasks.device & 31 if len(devices) > 1 else np.full(len(tasks), UNKNOWN)
        return tasks

    def link(self, tasks: Table) -> None:
        """Set when and where each of an NPU's tasks was launched. A flow ends at its task's start."""
        if not sum(flows.size for flows in self._parts["f"]) or tasks.empty:
            return
        start_ids, start_times, threads = np.concatenate(self._parts["s"], axis=1)
        end_ids, end_times, _ = np.concatenate(self._parts["f"], axis=1)
        order = np.argsort(end_times)
        after = np.searchsorted(end_times[order], tasks.start_ns).clip(0, len(order) - 1)
        near = order[np.stack([after - 1, after])]
        distance = np.abs(end_times[near] - tasks.start_ns.to_numpy())
        flow = np.where(distance[0] < distance[1], near[0], near[1])
        rows = look_up(np.where(distance.min(axis=0) <= _SAME_START_NS, end_ids[flow], UNKNOWN), start_ids)
        tasks["launch_ns"], tasks["launch_thread"] = pick(start_times, rows), pick(threads, rows)


def set_host_calls(profile: Profile, calls: Table) -> None:
    """Tell operators from the marks of steps and our own ranges."""
    step = starts_with(calls.name, names.STEP_MARK)
    # A custom operator may live in our namespace too, and torch_npu does not say which is an annotation.
    ours = starts_with(calls.name, names.OWN_RANGE)
    ours &= calls.annotation.to_numpy() | starts_with(calls.name, names.KNOWN_RANGES)
    profile.steps = _steps(calls[step], "#")
    profile.ranges = calls[ours].reset_index(drop=True)
    profile.operators = calls[~(step | ours)].reset_index(drop=True)


def modules_among(calls: Table) -> Table:
    modules = calls[starts_with(calls.name, names.MODULE_MARK)]
    bare = mapped(modules.name, lambda name: name.removeprefix(names.MODULE_MARK))
    return modules.assign(name=categorical(bare))


def _steps(marks: Table, separator: str) -> Table:
    numbers = mapped(marks.name, lambda name: number_after(separator, name), np.int64)
    steps = Steps(step=numbers, start_ns=marks.start_ns, duration_us=marks.duration_us)
    return steps[numbers != UNKNOWN]


_cached_kind = lru_cache(maxsize=1 << 14)(task_kind)


@lru_cache(maxsize=1 << 14)
def _shapes(raw: bytes) -> str:
    """Write Kineto's nested lists and torch_npu's text both as `2,3;3,4`."""
    text = re.sub(r'\\[rn]|[\s"]|null', "", raw.decode(errors="replace"))
    return re.sub(r"[\[\]]", "", text.replace("],", ";")).rstrip(";")


@lru_cache(maxsize=1 << 14)
def _dtypes(raw: bytes) -> str:
    return ";".join(re.findall(r"[\w:]+", re.sub(r"\\[rn]|null", "", raw.decode(errors="replace"))))


def _args(event: Event) -> Args:
    return event.args or _NO_ARGS


def _id(value: Any) -> int:
    if isinstance(value, str):
        digits = re.fullmatch(r"(?:stream )?(\d{1,30})", value)
        return int(digits[1]) % (1 << 63) if digits else zlib.crc32(value.encode())
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value % (1 << 63) if isinstance(value, int) and value >= 0 else UNKNOWN


def _ids(values: list[Any]) -> Array:
    if set(map(type, values)) == {int} and min(values) >= UNKNOWN and max(values) < 1 << 63:
        return np.array(values, np.int64)
    return np.array([_id(value) for value in values], np.int64)


def _floats(values: list[Any]) -> Array:
    if set(map(type, values)) <= {float}:
        return np.array(values, np.float64)
    return np.array([_float(value) for value in values], np.float64)


def _float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan
