"""A side is a server, which the worker starts and sends requests to."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.device import Profiling
from fusebench.kinds.command.launcher import CommandLauncher
from fusebench.measure.launcher import UNKNOWN_MEMORY
from fusebench.measure.link import linked
from fusebench.measure.side import Side
from fusebench.measure.worker import Worker
from fusebench.worker.protocol import MemoryUse, SideInfo
from fusebench.worker.session import Session

from .figures import NAMES, THROUGHPUT, figures_of
from .load import Turn


def turns_of(worker: Worker, side: Side, last: int | None = None) -> list[Turn]:
    return list(map(Turn.from_json, worker.ask(Session.control, side.name, "turns", last)))


class ServerLauncher(CommandLauncher):
    # Each round has new prompts, so a server that has answered others is as good as a new one.
    is_reusable = True
    missing_metric_advice = ". Too many requests failed for that percentile, or each answer was one chunk"

    def __init__(self) -> None:
        # By a run's scratch folder: where its next round begins in the sequence of prompts.
        self._positions: dict[Path, int] = {}

    def command_line(self, params: Mapping[str, Any]) -> list[str] | None:
        return None if params["url"] else super().command_line(params)

    def most_calls(self, info: SideInfo, final: bool) -> int:
        return 2

    def fills_device(self, side: Side) -> bool:
        # vLLM and its kin take nearly all of a card's memory for their cache.
        return side.device != "cpu" and not side.params["url"]

    def memory(self, worker: Worker, side: Side) -> MemoryUse:
        if self.fills_device(side):
            return UNKNOWN_MEMORY
        held, free = worker.ask(Session.control, side.name, "memory")
        return {"peak_bytes": None, "held_bytes": held, "free_bytes": free}

    def plan_round(self, baseline: Side, variant: Side) -> Sequence[Any]:
        # A server that we did not start may still hold an earlier run's prompts.
        is_foreign = baseline.params["url"] or variant.params["url"]
        return self._positions.get(baseline.scratch, 0), str(baseline.scratch) if is_foreign else ""

    def begin_round(self, worker: Worker, side: Side, plan: Sequence[Any]) -> None:
        worker.ask(Session.control, side.name, "begin_round", *plan)

    def turns_for(self, side: Side, metric: str) -> int:
        tail = re.search(r"_p(9\d)_s$", metric)
        return math.ceil(100 / (100 - int(tail[1])) / side.params["requests"]) if tail else 1

    def metric_names(self, worker: Worker, side: Side) -> list[str]:
        return NAMES

    def metrics(self, worker: Worker, side: Side, count: int) -> dict[str, list[float]]:
        """Give a percentile once for the round, since a turn has too few requests for it."""
        turns = turns_of(worker, side, count)
        after = turns[-1].records[-1].prompt + 1
        self._positions[side.scratch] = max(after, self._positions.get(side.scratch, 0))
        figures = figures_of(turns, side.params["slo"])
        values = {name: [value] for name, value in figures.items() if value is not None}
        return values | {THROUGHPUT: [figures_of([turn], None)[THROUGHPUT] or 0 for turn in turns]}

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
        # Somebody else's server is not ours to slow down, and writes its traces where we cannot read.
        if side.params["url"]:
            return False
        if not worker.ask(Session.control, side.name, "profile", str(folder), config.limits.stage_s):
            return False
        if any(folder.rglob("*_ascend_pt")):
            # In the server's interpreter, which has torch_npu.
            with linked([config.python or sys.executable], side.env, worker.log) as link:
                Worker([link], side.device, config.limits).ask(Session.parse_profiles, side.name, str(folder))
        return True

    def loop_us(self, side: Side, step_s: float) -> float | None:
        return None


LAUNCHER = ServerLauncher()
