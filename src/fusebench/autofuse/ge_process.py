"""One fresh replay process under its profiler, and the kernels that each of its calls ran."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fusebench import processes
from fusebench.autofuse.context import RunContext
from fusebench.autofuse.flags import fusion_environment
from fusebench.autofuse.ge_library import Library
from fusebench.autofuse.ge_plan import ReplayCall
from fusebench.autofuse.operators import ENABLED
from fusebench.capture import msprof
from fusebench.config.profile import MsprofOptions
from fusebench.devices import ascend
from fusebench.errors import FusebenchError
from fusebench.files import write_json
from fusebench.logs import log_tail
from fusebench.profiles.readers.mstx import RangeKernel, kernels_by_range
from fusebench.worker import ge_replay
from fusebench.worker.backends.npu import plain_folder

Kernels = list[RangeKernel]
"""Those of one call."""

_PREFIX = "autofuse_"
# Well within what any release of MSTX keeps of a message.
_MAX_MESSAGE_CHARS = 120
_LOGGED_FAILURE = re.compile(r"(\w+ failed, the error code is -?\d+), the graphPath is (.*)")
_DATABASES = ("PROF_*/msprof_*.db", "*_ascend_pt/ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler*.db")


@dataclass(frozen=True)
class ReplayResult:
    """By operator's name."""

    calls: dict[str, list[Kernels]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    died_in: str | None = None
    """The operator that ended the process. The profile, and so every other operator's time, is then lost."""


def replay_once(
    context: RunContext, library: Library, calls: Sequence[ReplayCall], side: str, label: str
) -> ReplayResult:
    """Replay the calls in a fresh process. Raise FusebenchError for a fault that is no one operator's."""
    options = context.config.replay
    profile_dir, work = context.run_dir / side / label, context.run_dir / "replay" / f"{side}-{label}"
    log = context.logs / f"replay-{side}-{label}.log"
    for folder in (profile_dir, work, log.parent):
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    ranges = {
        call.operator.name: _messages(number, call, options.repeats) for number, call in enumerate(calls)
    }
    env, index = context.env, context.device.index
    if library.revision == "26.0":
        # That library gives GE no options, so GE takes the first device that it sees.
        visible = {**os.environ, **env}.get(ascend.VISIBLE)
        env, index = env | {ascend.VISIBLE: visible.split(",")[index].strip() if visible else str(index)}, 0
    job: dict[str, object] = {
        "library": library.path,
        "revision": library.revision,
        "device_index": index,
        "warmup": options.warmup,
        "operator_timeout_s": options.operator_timeout_s,
        "log": log,
        "journal": work / "journal.jsonl",
        "watchdog": work / "watchdog.txt",
        "operators": [
            {"name": name, "subgraph": call.subgraph, "inputs": call.inputs, "ranges": messages}
            for call, (name, messages) in zip(calls, ranges.items(), strict=True)
        ],
    }
    env = fusion_environment(env, index, fused=side == ENABLED)
    # The library reports a failure with printf, and a crash at exit would lose what C still buffers.
    env["PYTHONUNBUFFERED"] = "1"
    limit_s = options.overhead_timeout_s + len(calls) * options.operator_timeout_s
    fault = None
    try:
        _run_profiled(library, job, work, profile_dir, env, limit_s)
    except FusebenchError as error:
        fault = error
    journal = _read_journal(work / "journal.jsonl")
    if journal and (culprit := journal[-1].get("started")):
        return ReplayResult(
            failures={culprit: _crash_reason(work, options.operator_timeout_s, log)}, died_in=culprit
        )
    if not (journal and journal[-1].get("finished")):
        raise fault or FusebenchError(f"The replay ended early. The end of {log}:\n{log_tail(log)}")
    # Vendor libraries can crash while the interpreter exits, after the profile is complete.
    if fault and not _databases(profile_dir):
        raise fault
    failures = {
        entry["ended"]: f"The call raised {entry['error']}" for entry in journal if entry.get("error")
    }
    failures = _logged_failures(log, calls) | failures
    found = _kernels_by_message(profile_dir, log)
    measured = {name: [found.get(message, []) for message in messages] for name, messages in ranges.items()}
    return ReplayResult(
        {name: kernels for name, kernels in measured.items() if name not in failures}, failures
    )


def _messages(number: int, call: ReplayCall, repeats: int) -> list[str]:
    name = re.sub(r"[^A-Za-z0-9_]", "_", call.operator.name)
    return [f"{_PREFIX}{number}_{repeat}_{name}"[:_MAX_MESSAGE_CHARS] for repeat in range(repeats)]


def _run_profiled(
    library: Library, job: dict[str, object], work: Path, folder: Path, env: dict[str, str], limit_s: float
) -> None:
    command, log = [library.python, ge_replay.__file__, str(work / "job.json")], Path(str(job["log"]))
    if library.revision == "26.1":
        write_json(work / "job.json", job)
        options = MsprofOptions(msproftx=True)
        msprof.collect(command, folder, options, env=env, log=log, timeout_s=limit_s, cwd=work)
        msprof.export(folder, env=env, log=log, timeout_s=limit_s, database=True)
        return
    with plain_folder(folder) as staged:
        write_json(work / "job.json", job | {"profile_dir": staged})
        finished = processes.run(command, timeout_s=limit_s, env=env, cwd=work, log=log)
        if not staged.samefile(folder):
            shutil.copytree(staged, folder, dirs_exist_ok=True)
    if not finished.ok:
        raise FusebenchError(f"The replay {finished.ending}. The end of {log}:\n{finished.output}")


def _read_journal(path: Path) -> list[dict[str, str]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def _crash_reason(work: Path, limit_s: float, log: Path) -> str:
    if (work / "watchdog.txt").stat().st_size:
        return f"It timed out after {limit_s:g} s (replay.operator_timeout_s)"
    return f"It crashed the replay process (see logs/{log.name})"


def _logged_failures(log: Path, calls: Sequence[ReplayCall]) -> dict[str, str]:
    """Find the runs that failed after some of their kernels, whose time would pass for the whole."""
    names = {str(call.subgraph): call.operator.name for call in calls}
    with log.open("rb") as lines:
        matches = [_LOGGED_FAILURE.search(os.fsdecode(line)) for line in lines if b"graphPath" in line]
    return {
        names[found[2]]: f"The library logged '{found[1]}' (see logs/{log.name})"
        for found in matches
        if found and found[2] in names
    }


def _databases(folder: Path) -> list[Path]:
    return sorted(path for pattern in _DATABASES for path in folder.glob(pattern))


def _kernels_by_message(folder: Path, log: Path) -> dict[str, Kernels]:
    ranges = [span for database in _databases(folder) for span in kernels_by_range(database, _PREFIX)]
    if not ranges:
        what = "has none of the replay's MSTX ranges" if _databases(folder) else "wrote no database"
        raise FusebenchError(f"{folder}: the profiler {what}. The end of {log}:\n{log_tail(log)}")
    # The compiler's own child processes can each leave a database.
    return {span.message: span.kernels for span in sorted(ranges, key=lambda span: len(span.kernels))}
