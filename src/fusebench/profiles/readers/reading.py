"""From a capture's files to one Profile: which file is believed for what, and what is missing."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fusebench.errors import InputError
from fusebench.profiles.names import NPU_CALLS
from fusebench.profiles.readers.ascend_text import read_csv
from fusebench.profiles.readers.collectives import recognise_collectives, take_host_collectives
from fusebench.profiles.readers.communication import groups_in, read_communication, read_matrix
from fusebench.profiles.readers.csv_rows import NoHeaderError
from fusebench.profiles.readers.database import open_database, read_analysis, read_database, read_ranges
from fusebench.profiles.readers.discovery import Capture
from fusebench.profiles.readers.launches import check_launches
from fusebench.profiles.readers.nesting import connect
from fusebench.profiles.readers.screening import leave_out_overruns, screen
from fusebench.profiles.readers.serving import take_serving_marks
from fusebench.profiles.readers.trace import Trace
from fusebench.profiles.step_time import step_numbers
from fusebench.profiles.tables import (
    COPY,
    KERNEL,
    UNKNOWN,
    Allocations,
    MemoryRecords,
    Profile,
    Schema,
    Spans,
    StepTrace,
    Table,
    Tasks,
    first_filled,
    look_up,
    pick,
)

T = TypeVar("T")
_STEP_TRACE_TOLERANCE = 0.02
_SETUP_KEYS = (
    "cann_version",
    "torch_npu_version",
    "driver_version",
    "_profiler_level",
    "with_stack",
    "record_shapes",
    "profile_memory",
)


class NothingReadError(InputError):
    """The capture holds no figure at all."""


def read_capture(capture: Capture) -> Profile:
    try:
        profile = _read(capture)
    except InputError as error:
        raise type(error)(capture.refusal(error)) from None
    profile.notes, profile.gaps = ([*map(capture.shown, texts)] for texts in (profile.notes, profile.gaps))
    return profile


def _read(capture: Capture) -> Profile:
    profile = Profile(rank=capture.rank, device_id=capture.device_id)
    profile.notes, profile.gaps = list(capture.notes), list(capture.gaps)
    profile.kernels_whole = not capture.gaps
    if isinstance(environment := capture.info.get("ENV_VARIABLES"), dict):
        profile.environment = {name: str(value) for name, value in environment.items()}
    profile.setup = _setup(capture.info)
    job = capture.info.get("distributed_args")
    if isinstance(job, dict) and isinstance(job.get("world_size"), int):
        profile.world_size = job["world_size"]
    reader = _Reader(capture, profile)
    reader.read_calls()
    reader.read_summaries()
    tables = (profile.tasks, profile.operators, profile.api, profile.step_trace, profile.transfers)
    if not any(map(len, (*tables, profile.memory, profile.allocations, profile.ranges, profile.links))):
        raise NothingReadError(_why_empty(capture, profile, reader.unread))
    _tidy_tasks(profile)
    reader.check_kernels()
    overruns_ns = screen(profile)
    take_host_collectives(profile)
    take_serving_marks(profile)
    connect(profile)
    leave_out_overruns(profile, overruns_ns)
    recognise_collectives(profile)
    check_launches(profile)
    return profile


def _setup(info: dict[str, Any]) -> dict[str, str]:
    config = info.get("config")
    groups = [info, *(config.values() if isinstance(config, dict) else ())]
    return {
        key.lstrip("_"): ascii(group[key]).strip("'")
        for group in groups
        for key in _SETUP_KEYS
        if isinstance(group, dict) and key in group
    }


def _why_empty(capture: Capture, profile: Profile, unread: Collection[str]) -> str:
    if capture.files:
        reasons = " ".join(profile.gaps) or "Its files hold no kernel, operator or step."
        if unread:
            kinds = ", ".join(repr(name[:40]) for name in sorted(unread)[:5])
            reasons += f" Its trace has events of other kinds ({kinds}), as from a profiler that is not read."
        return f"{capture.path}: incomplete. {reasons}"
    export = (
        f"torch_npu.profiler.profiler.analyse('{capture.path}')"
        if not capture.path.name.startswith("PROF_")
        else f"msprof --export=on --output={capture.path}"
    )
    return (
        f"{capture.path}: incomplete: it has no exported tables, at most raw data. With CANN, run {export}."
    )


class _Reader:
    def __init__(self, capture: Capture, profile: Profile) -> None:
        self.capture, self.files, self.profile = capture, capture.files, profile
        self.unread: Collection[str] = ()

    def attempt(self, role: str, read: Callable[[list[Path]], T]) -> T | None:
        """Read the files of a role. One unreadable file among several is a gap in the result, not its end."""
        if role not in self.files:
            return None
        try:
            return read(self.files[role])
        except InputError as error:
            # A kernel table with a doubtful number is for the user to settle.
            if len(self.files) == 1 or (role == "kernels" and not isinstance(error, NoHeaderError)):
                raise
            self.profile.gaps.append(str(error))
            return None

    def csv(self, role: str, table: Schema) -> Table | None:
        return self.attempt(role, lambda paths: table.join(self._parts(role, paths)))

    def _parts(self, role: str, paths: list[Path]) -> list[Table]:
        parts = []
        for path in paths:
            part = read_csv(path, role, self.profile)
            # The old layout names the device and the iteration in the file's name alone.
            if old := re.fullmatch(r"op_\w+?_(\d{1,3})_\d+_(\d{1,9})\.csv", path.name):
                named = {"device": {UNKNOWN: int(old[1])}, "step": {UNKNOWN: int(old[2])}}
                part = part.replace(named)
            parts.append(part)
        return parts

    def kernel_csv(self, role: str) -> Table | None:
        before = len(self.profile.gaps)
        tasks = self.csv(role, Tasks)
        if tasks is not None and len(self.profile.gaps) > before:
            self.profile.kernels_whole = False
        return tasks

    def read_calls(self) -> None:
        profile = self.profile
        listed = self.kernel_csv("kernels")
        if listed is not None and listed.empty and "statistics" in self.files:
            profile.gaps.append(f"{self.files['kernels'][0].name} has no rows.")
            listed = None
        # Beside a kernel table, only torch_npu's trace adds what the database lacks: its operators' shapes.
        has_view = any(path.name.startswith("trace_view") for path in self.files.get("trace", ()))
        from_database = (listed is None or not has_view) and self.attempt("database", self._database)
        trace = None if from_database else self.attempt("trace", lambda paths: Trace(paths, profile))
        if not from_database and "database" in self.files and trace:
            self.attempt("database", self._ranges)
        others = trace.tasks() if trace else profile.tasks
        if trace:
            profile.host_whole, self.unread = trace.whole, trace.unread
        if listed is not None:
            if from_database:
                _borrow_launches(listed, others)
            profile.tasks = Tasks.join([listed, others[others.kind == COPY]])
            profile.has_kernel_table = True
        elif not profile.has_kernel_table:
            self._read_without_kernel_table(others, whole=trace is not None and trace.whole)
        if (profile.has_kernel_table and profile.platform == "cpu") or self.files.keys() - {"trace"}:
            profile.platform = "npu"
        if trace and profile.platform == "npu":
            trace.link(profile.tasks)

    def _read_without_kernel_table(self, traced: Table, whole: bool) -> None:
        """Read kernels without their table. Statistics know the types, and a trace knows the times."""
        profile = self.profile
        statistics = self.kernel_csv("statistics")
        if statistics is not None:
            profile.tasks = Tasks.join([statistics, traced[traced.kind != KERNEL]])
        elif (traced.kind == KERNEL).any():
            profile.tasks = traced
            profile.kernels_whole &= whole
        else:
            profile.tasks = first_filled(self.kernel_csv("task_times"), traced)
        profile.has_kernel_table = statistics is not None or bool((profile.tasks.kind == KERNEL).any())

    def _database(self, paths: list[Path]) -> bool:
        read_database(paths[-1], self.profile)
        return True

    def _ranges(self, paths: list[Path]) -> None:
        with open_database(paths[-1]) as db:
            self.profile.ranges = Spans.join([self.profile.ranges, read_ranges(db)])

    def read_summaries(self) -> None:
        profile = self.profile
        if profile.operators.empty or not profile.host_whole:
            profile.operators = first_filled(self.csv("operators", Spans), profile.operators)
        if profile.api.empty or not profile.host_whole:
            profile.api = first_filled(self.csv("api", Spans), profile.api)
        profile.memory = first_filled(self.csv("memory", MemoryRecords), profile.memory)
        profile.allocations = first_filled(self.csv("allocations", Allocations), profile.allocations)
        profile.step_trace = first_filled(self.csv("step_trace", StepTrace), profile.step_trace)
        transfers = self.attempt("communication", lambda paths: read_communication(paths[0]))
        profile.transfers = first_filled(transfers, profile.transfers)
        links = self.attempt("matrix", lambda paths: read_matrix(paths[0]))
        profile.links, profile.groups = first_filled(links, profile.links), groups_in(self.capture.info)
        lacking = profile.step_trace.empty or profile.transfers.empty or profile.links.empty
        if lacking and (tables := self.attempt("analysis", lambda paths: read_analysis(paths[0]))):
            profile.step_trace = first_filled(profile.step_trace, tables[0])
            profile.transfers = first_filled(profile.transfers, tables[1])
            profile.links = first_filled(profile.links, tables[2])

    def check_kernels(self) -> None:
        """Check the kernels against the other files, since a table cut between two rows looks whole."""
        profile = self.profile
        kernels = profile.tasks.kind == KERNEL
        count, total_us = profile.tasks["count"][kernels].sum(), profile.tasks.duration_us[kernels].sum()
        whole_folder = self.capture.path.is_dir() and profile.platform == "npu"
        if not profile.has_kernel_table:
            if profile.platform == "npu" and not self._host_only():
                profile.gaps.append("No table of kernels (kernel_details.csv, op_summary or a database).")
            elif profile.platform == "npu":
                profile.platform = "cpu"
            elif profile.platform == "cuda":
                profile.gaps.append(
                    "The trace comes from a GPU, but has no device records, so it shows only the host. "
                    "Profile with ProfilerActivity.CUDA, and look in the program's log for a CUPTI warning."
                )
            return
        if whole_folder and not self.files.keys() & {"kernels", "database"} and "statistics" in self.files:
            profile.gaps.append("No kernel_details.csv or op_summary: only totals by type are known.")
        if "step_trace" in self.files and not self.files.keys() & {"kernels", "database", "statistics"}:
            profile.gaps.append(
                "No kernel_details.csv: kernels were read from the trace, which has no types."
            )
        if "step_trace" in self.files and not self.files.keys() & {"trace", "database"}:
            profile.gaps.append("No trace_view.json: modules, and which operator launched what, are unknown.")
        statistics = self.csv("statistics", Tasks) if "kernels" in self.files else None
        expected = 0 if statistics is None else statistics["count"][statistics.kind == KERNEL].sum()
        computing_us = profile.step_trace.computing_us.sum()
        if count > expected > 0:
            profile.notes.append(
                f"The kernel table has {count:,} kernels, but op_statistic counts only {expected:,}. "
                "Figures follow the kernel table."
            )
        if count < expected:
            profile.kernels_whole = False
            profile.gaps.append(
                f"The kernel table has {count:,} kernels, but op_statistic counts {expected:,}."
            )
        elif total_us + 1 < computing_us * (1 - _STEP_TRACE_TOLERANCE):
            profile.kernels_whole = False
            profile.gaps.append(
                f"The kernel table holds {total_us:,.1f} us, but the step trace has {computing_us:,.1f} us "
                "of computing."
            )

    def _host_only(self) -> bool:
        """Tell whether torch_npu was told to record only the host, and nothing ran on the device."""
        try:
            activities = self.capture.info["config"]["common_config"]["activities"]
            called = self.profile.operators.name.unique()
            enqueued = "enqueue" in self.unread or any(name.startswith(NPU_CALLS) for name in called)
            return len(called) > 0 and not enqueued and not any("NPU" in name for name in activities)
        except (KeyError, TypeError):
            return False


def _borrow_launches(listed: Table, linked: Table) -> None:
    starts, rows = listed.start_ns.to_numpy(), np.full(len(listed), UNKNOWN)
    # The two exports round apart by a nanosecond.
    for shift in (0, -1, 1):
        rows = np.where(rows == UNKNOWN, look_up(starts + shift, linked.start_ns.to_numpy()), rows)
    for column in ("launch_ns", "launch_thread"):
        listed[column] = pick(linked[column], rows)


def _tidy_tasks(profile: Profile) -> None:
    tasks = profile.tasks = profile.tasks.reset_index(drop=True)
    devices = set(tasks.device.tolist()) - {UNKNOWN}
    if not devices and profile.device_id is None:
        devices = {*profile.step_trace.device.tolist(), *profile.memory.device.tolist()} - {UNKNOWN}
    if len(devices) == 1:
        profile.device_id = devices.pop()
    if not devices:
        tasks["device"] = np.full(len(tasks), UNKNOWN if profile.device_id is None else profile.device_id)


def select_steps(profile: Profile, wanted: Collection[int], where: Path) -> None:
    """Keep only the rows of the `wanted` steps."""
    present = step_numbers(profile)
    if absent := sorted(set(wanted) - set(present)):
        listed = ", ".join(map(str, present)) if len(present) < 12 else f"{present[0]} to {present[-1]}"
        has = f"Its steps are {listed}." if present else "It has no step marks."
        raise InputError(f"{where}: has no step {absent[0]}. {has}")
    for name in profile.__struct_fields__:
        table = getattr(profile, name)
        if not isinstance(table, pd.DataFrame) or table.empty or "step" not in table:
            continue
        undivided = table.step == UNKNOWN
        if "start_ns" in table:
            undivided &= table.start_ns == UNKNOWN
        keep = table.step.isin(wanted)
        if set(wanted) == set(present):
            keep |= undivided
        elif undivided.any():
            profile.notes.append(
                f"The {name} table covers the whole capture, so it is left out of this step."
            )
            profile.has_kernel_table &= name != "tasks"
        setattr(profile, name, table[keep].reset_index(drop=True))
