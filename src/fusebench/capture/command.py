"""One run of a program under the profiler that suits its device."""

import json
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fusebench import processes
from fusebench.capture import _tracer, msprof
from fusebench.capture.usage import Usage, run_watched
from fusebench.config.device import Profiling
from fusebench.config.profile import MsprofOptions, TorchOptions
from fusebench.errors import FusebenchError, InputError
from fusebench.files import read_json
from fusebench.logs import log_tail
from fusebench.worker import startup
from fusebench.worker.errors import WorkloadError
from fusebench.worker.invocation import Invocation, prepare

_TASK_TIMES = {"Level0": "l0", "Level1": "l1", "Level2": "l2"}


@dataclass(frozen=True)
class CaptureResult:
    profiler: Literal["msprof", "torch.profiler"] | None
    """None when no profiler saw an operator."""
    usage: Usage | None = None
    """None under msprof, whose own work would be counted."""
    notes: list[str] = field(default_factory=list)


def launch_of(
    params: Mapping[str, Any],
    output: Path,
    *,
    device: str,
    env: Mapping[str, str],
    python: str | None = None,
    workspace: Path | None = None,
    ranks: int | None = None,
) -> Invocation:
    """Return the launch that a benchmark's worker would make, with `env` under its own variables."""
    try:
        launch = prepare(
            params,
            device=device,
            python=python or sys.executable,
            workspace=workspace,
            output=output,
            env={**os.environ, **env},
            ranks=ranks,
        )
    except WorkloadError as error:
        raise InputError(str(error)) from None
    return Invocation(launch.command, launch.cwd, {**env, **launch.env}, launch.values)


def capture_on_npu(
    launch: Invocation, folder: Path, options: MsprofOptions, log: Path, timeout_s: float
) -> CaptureResult:
    """Run a program under msprof. The data may still be raw: see `msprof.export`."""
    made = msprof.collect(
        launch.command, folder, options, env=launch.env, cwd=launch.cwd, log=log, timeout_s=timeout_s
    )
    # A helper process that loads CANN but opens no device leaves a capture too.
    idle = [capture for capture in made if not any(capture.glob("device_*"))]
    return CaptureResult("msprof", notes=_set_aside(idle if len(idle) < len(made) else [], folder))


def capture_on_host(
    launch: Invocation, folder: Path, options: TorchOptions, log: Path, timeout_s: float
) -> CaptureResult:
    """Watch any program, and trace each Python in it that imports torch. See `raise_if_failed`."""
    folder.mkdir(parents=True, exist_ok=True)
    cuda = launch.values["device"].startswith("cuda")
    settings = {"folder": str(folder.absolute()), "cuda": cuda, **options.model_dump()}
    with tempfile.TemporaryDirectory(prefix="fusebench-tracer-") as hook:
        shutil.copyfile(_tracer.__file__, Path(hook) / "sitecustomize.py")
        path = launch.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        # The hook that is installed last sees torch's import first, and only the tracer passes it on.
        ours, others = (path[:1], path[1:]) if path[0] == startup.FOLDER else ([], path)
        env = {
            **launch.env,
            "PYTHONPATH": os.pathsep.join(filter(None, [*ours, hook, *others])),
            _tracer.SETTINGS: json.dumps(settings),
        }
        usage = run_watched(launch.command, env=env, cwd=launch.cwd, log=log, timeout_s=timeout_s)
    traced, notes = _sort_traces(folder)
    return CaptureResult("torch.profiler" if traced else None, usage, notes)


def raise_if_failed(capture: CaptureResult, launch: Invocation, log: Path) -> None:
    if capture.usage and capture.usage.returncode != 0:
        ending = processes.describe_exit(capture.usage.returncode)
        tail = log_tail(log)
        said = f" The end of {log}:\n{tail}" if tail else ""
        raise FusebenchError(f"{Path(launch.command[0]).name} {ending}.{said}")


def _sort_traces(folder: Path) -> tuple[bool, list[str]]:
    """Leave the largest trace of each rank in `folder`. Launchers and data loaders import torch too."""
    by_rank: dict[int | None, list[Path]] = {}
    states = []
    for path in sorted(folder.glob("*.state")):
        process, trace = read_json(path) if path.stat().st_size else {}, path.with_suffix(".pt.trace.json")
        states.append(process.get("state", "running"))
        path.unlink()
        if states[-1] != "running" and _has_operators(trace):
            by_rank.setdefault(process["rank"], []).append(trace)
        else:
            trace.unlink(missing_ok=True)
    others = by_rank.pop(None, []) if len(by_rank) > 1 else []
    for traces in by_rank.values():
        others += sorted(traces, key=lambda trace: trace.stat().st_size)[:-1]
    notes = _set_aside(others, folder)
    if "superseded" in states:
        notes.append(
            "The program starts torch.profiler itself, so this trace ends there. "
            "Switch the program's own profiler off, or give its trace to `fusebench analyze`."
        )
    if lost := states.count("running"):
        notes.append(f"The trace of {lost} process(es) is lost: they were killed, or left through os._exit.")
    return bool(by_rank), notes


def _set_aside(captures: list[Path], folder: Path) -> list[str]:
    if not captures:
        return []
    aside = folder.with_name(f"{folder.name}-other-processes")
    aside.mkdir(exist_ok=True)
    for capture in captures:
        capture.rename(aside / capture.name)
    return [
        f"{len(captures)} lesser process(es) were recorded too, and are left out of these figures. "
        f"`fusebench analyze` reads them from {aside}."
    ]


def _has_operators(trace: Path) -> bool:
    if not trace.is_file() or not trace.stat().st_size:
        return False
    with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(b'"cpu_op"') >= 0


def profile_side(
    params: Mapping[str, Any],
    folder: Path,
    *,
    device: str,
    python: str | None,
    workspace: Path | None,
    ranks: int | None = None,
    env: Mapping[str, str],
    profiling: Profiling,
    log: Path,
    timeout_s: float,
) -> bool:
    """Profile one whole run of a benchmark's command into `folder`. False if it ran no operator."""
    with tempfile.TemporaryDirectory(prefix="fusebench-output-") as output:
        launch = launch_of(
            params, Path(output), device=device, env=env, python=python, workspace=workspace, ranks=ranks
        )
        if device.startswith("npu"):
            metrics = None if profiling.level == "Level0" else profiling.aic_metrics
            options = MsprofOptions(task_time=_TASK_TIMES[profiling.level], aic_metrics=metrics)
            capture_on_npu(launch, folder, options, log, timeout_s)
            msprof.export(folder, env=env, log=log, timeout_s=timeout_s, database=profiling.export == "db")
            return True
        recorded = TorchOptions(shapes=profiling.shapes, memory=profiling.memory, stacks=profiling.stacks)
        capture = capture_on_host(launch, folder, recorded, log, timeout_s)
    raise_if_failed(capture, launch, log)
    return capture.profiler is not None
