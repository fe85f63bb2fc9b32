"""An Ascend NPU, through torch_npu. Its profiler swallows its own errors, so each stage checks the files."""

import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import WorkloadError
from .accelerator import Accelerator, require
from .base import Backend

_ADVICE = "Install CANN, and the torch and torch_npu that match it. `fusebench doctor` checks the three."
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
# torch_npu 2.6 to 2.9 refuse a path with any other character, such as + or @.
_PLAIN_PATH = re.compile(r"[./_\-\s~0-9a-zA-Z\u4e00-\u9fa5]+")
# With either of these set, msprof has the device and torch_npu's profiler does nothing.
_MSPROF_VARIABLES = ("PROFILER_SAMPLECONFIG", "PROFILING_MODE")
# They change how torch_npu queues operators, binds threads and allocates, and so how long a step takes.
_LAUNCH_VARIABLES = (
    "TASK_QUEUE_ENABLE",
    "PER_STREAM_QUEUE",
    "CPU_AFFINITY_CONF",
    "ASCEND_LAUNCH_BLOCKING",
    "PYTORCH_NPU_ALLOC_CONF",
    "MULTI_STREAM_MEMORY_REUSE",
    "COMBINED_ENABLE",
    "ASCEND_GLOBAL_LOG_LEVEL",
)


class Npu(Accelerator):
    def __init__(self, device: str) -> None:
        torch = require("torch", _ADVICE)
        self.torch_npu = require("torch_npu", _ADVICE)
        super().__init__(device, torch, _ADVICE)

    def describe(self) -> dict[str, str | None]:
        return super().describe() | {"torch_npu": self.torch_npu.__version__} | launch_settings(os.environ)

    def profile(self, step: Callable[[], object], folder: Path, options: dict[str, Any]) -> None:
        """Records raw data only. Parsing forks and takes minutes, so it is kept away from a loaded model."""
        folder.mkdir(parents=True, exist_ok=True)
        earlier = set(_captures(folder))
        with plain_folder(folder) as plain:
            self.synchronize()
            with npu_profiler(plain, options) as profiler:
                for _ in range(options["warmup_steps"] + options["steps"]):
                    step()
                    # Or a step's kernels would run, and be counted, in the next one.
                    self.synchronize()
                    profiler.step()
            if plain != folder.resolve():
                for capture in _captures(plain):
                    shutil.move(capture, folder / capture.name)
        if not any(map(_has_raw_device_data, set(_captures(folder)) - earlier)):
            raise WorkloadError(_no_device_data(folder))


def parse_profiles(folder: Path) -> None:
    """Turns all raw profiler data below `folder` into tables. It opens no device, since the parser forks."""
    captures = sorted(folder.rglob("*_ascend_pt"))
    if not captures or not all(
        _has_raw_device_data(capture) or _has_kernels(capture) for capture in captures
    ):
        raise WorkloadError(_no_device_data(folder))
    for capture in filter(_has_raw_device_data, captures):
        # What an earlier try left without this mark may be cut short.
        if (capture / _OUTPUT / "analyse.done").exists() and _has_kernels(capture):
            continue
        parse_capture(capture)
        if not _has_kernels(capture):
            raise WorkloadError(
                f"Parsing {capture} gave no kernels. Either the step ran nothing on the NPU, or "
                "CANN's parser failed: see the logs folder there. The raw data is kept. To parse it "
                "again, call torch_npu.profiler.profiler.analyse on that folder."
            )


def launch_settings(env: Mapping[str, str]) -> dict[str, str | None]:
    return {name: env[name] for name in _LAUNCH_VARIABLES if name in env}


def npu_profiler(folder: Path, options: dict[str, Any], stepped: bool = True) -> Any:
    """Records raw data into a plain folder: the config's steps, or else all from its start to its stop."""
    api = import_module("torch_npu.profiler")
    metrics = "AiCoreNone" if options["level"] == "Level0" else options["aic_metrics"]
    if not hasattr(api.AiCMetrics, metrics):
        raise WorkloadError(f"profile.aic_metrics: this torch_npu has no {metrics}.")
    steps = api.schedule(wait=0, warmup=options["warmup_steps"], active=options["steps"], repeat=1)
    return api.profile(
        activities=[api.ProfilerActivity.CPU, api.ProfilerActivity.NPU],
        schedule=steps if stepped else None,
        on_trace_ready=api.tensorboard_trace_handler(str(folder), "fusebench", analyse_flag=False),
        record_shapes=options["shapes"],
        profile_memory=options["memory"],
        with_stack=options["stacks"],
        # Despite its name, this class is exported and documented.
        experimental_config=api._ExperimentalConfig(
            profiler_level=getattr(api.ProfilerLevel, options["level"]),
            aic_metrics=getattr(api.AiCMetrics, metrics),
            export_type=api.ExportType.Db if options["export"] == "db" else api.ExportType.Text,
        ),
    )


def parse_capture(capture: Path) -> None:
    parser = import_module("torch_npu.profiler.profiler")
    with plain_folder(capture) as plain:
        if plain == capture.resolve():
            parser.analyse(str(plain))
            return
        copy = shutil.copytree(capture, plain / capture.name)
        parser.analyse(str(copy))
        shutil.rmtree(capture / _OUTPUT, ignore_errors=True)
        for name in (_OUTPUT, "logs"):
            if (copy / name).is_dir():
                shutil.copytree(copy / name, capture / name, dirs_exist_ok=True)


@contextmanager
def plain_folder(folder: Path) -> Iterator[Path]:
    """Gives `folder` without links if torch_npu would take its path, and otherwise a temporary folder."""
    if _PLAIN_PATH.fullmatch(str(folder.resolve())):
        yield folder.resolve()
        return
    parent = None if _PLAIN_PATH.fullmatch(os.path.realpath(tempfile.gettempdir())) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fusebench-profile-", dir=parent) as temporary:
        yield Path(temporary).resolve()


def _captures(folder: Path) -> list[Path]:
    return sorted(folder.glob("*_ascend_pt"))


def _has_raw_device_data(capture: Path) -> bool:
    return any(capture.glob("PROF_*/device_*/*"))


def _has_kernels(capture: Path) -> bool:
    with suppress(OSError), (capture / _OUTPUT / "kernel_details.csv").open("rb") as table:
        return bool(table.readline() and table.readline().strip())
    for database in (capture / _OUTPUT).resolve().glob("ascend_pytorch_profiler*.db"):
        address = f"{database.as_uri()}?mode=ro&immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as connection:
            return connection.execute("SELECT 1 FROM COMPUTE_TASK_INFO LIMIT 1").fetchone() is not None
    return False


def _no_device_data(folder: Path) -> str:
    taken = [name for name in _MSPROF_VARIABLES if os.environ.get(name)]
    cause = (
        f"{taken[0]} is set, which hands the device to msprof. Unset it."
        if taken
        else "Check that the disk has room and that no other profiler has the device. See the worker's log."
    )
    return f"The NPU profiler ended without device data in {folder}. {cause}"


def create(device: str) -> Backend:
    return Npu(device)
