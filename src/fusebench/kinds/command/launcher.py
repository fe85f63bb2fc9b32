"""Each step is a program of its own, which the worker only starts and waits for."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusebench.capture.command import profile_side
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.device import Profiling
from fusebench.config.measure import Measure
from fusebench.measure.launcher import UNKNOWN_MEMORY, Launcher
from fusebench.measure.side import Side
from fusebench.measure.worker import Worker
from fusebench.worker.protocol import MemoryUse, SideInfo


class CommandLauncher(Launcher):
    in_process = False
    has_first_call = False

    def interpreter(self, side: Side) -> list[str]:
        # Our own, deaf to the side's PYTHONPATH.
        return [sys.executable, "-E", "-u"]

    def sets_threads(self, settings: Measure) -> bool:
        return settings.threads is not None

    def start_folder(self, params: Mapping[str, Any]) -> str | None:
        return params.get("cwd") or params.get("config_dir")

    def config_folder(self, params: Mapping[str, Any]) -> Path:
        return Path(params.get("config_dir") or Path.cwd())

    def command_line(self, params: Mapping[str, Any]) -> list[str] | None:
        return [*params["command"], *params["args"]]

    def allows_links(self, params: Mapping[str, Any]) -> bool:
        # A command that starts in a clean checkout must not write into the user's files through a link.
        return not (params.get("cwd") or "{source}").startswith(("{source}", "{output}"))

    def most_calls(self, info: SideInfo, final: bool) -> int:
        # Each run starts afresh, so two show all that more would.
        return 2 if info["has_output"] else 1

    def memory(self, worker: Worker, side: Side) -> MemoryUse:
        # Each step reports the program's own, as a metric.
        return UNKNOWN_MEMORY

    def can_profile(self, runs_torch: bool) -> bool:
        return True

    def profile(
        self,
        worker: Worker,
        side: Side,
        folder: Path,
        config: BenchmarkConfig,
        options: Profiling,
        targets: Sequence[Mapping[str, Any]],
        modules: bool,
    ) -> bool:
        return profile_side(
            side.params,
            folder,
            device=side.device,
            python=config.python,
            workspace=side.workspace,
            ranks=side.ranks,
            env=side.env,
            profiling=options,
            log=worker.log,
            timeout_s=config.limits.stage_s,
        )

    def profiled_steps(self, options: Profiling) -> int:
        return 1

    def loop_us(self, side: Side, step_s: float) -> float | None:
        return 1e6 * step_s if side.params.get("metric") else None


LAUNCHER = CommandLauncher()
