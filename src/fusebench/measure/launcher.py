"""How a side is started, stepped and profiled: inside its worker, unless its kind has a `launcher.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.device import Profiling
from fusebench.config.kind import Kind
from fusebench.config.measure import Measure
from fusebench.worker.protocol import MemoryUse, SideInfo
from fusebench.worker.session import Session

if TYPE_CHECKING:
    from fusebench.measure.side import Side
    from fusebench.measure.worker import Worker

UNKNOWN_MEMORY: MemoryUse = {"peak_bytes": None, "held_bytes": None, "free_bytes": None}
# Past one cycle of the usual 20 denoising steps.
_MOST_CALLS = 24


class Launcher:
    in_process = True
    """The worker itself opens the device, joins the other ranks and runs the user's code."""
    has_first_call = True
    """The first step of a process may compile, and is not timed."""
    is_reusable = False
    """A process that has made steps is as good as a new one, although its outputs differ."""
    missing_metric_advice = ""
    """Follows the message that the deciding metric has no value."""

    def interpreter(self, side: "Side") -> list[str]:
        """Return the command that runs a worker's script."""
        return [side.python]

    def sets_threads(self, settings: Measure) -> bool:
        """Tell whether on a CPU the threads, cores and allocator are ours to choose."""
        return True

    def start_folder(self, params: Mapping[str, Any]) -> str | None:
        """Return the folder in which the config starts the user's program, if it names one."""
        return None

    def config_folder(self, params: Mapping[str, Any]) -> Path:
        """Return the folder from which relative paths in the parameters are meant."""
        return Path.cwd()

    def command_line(self, params: Mapping[str, Any]) -> list[str] | None:
        """Return the user's command with its placeholders, if the side starts one."""
        return None

    def allows_links(self, params: Mapping[str, Any]) -> bool:
        """Tell whether a checkout may hold links to the user's own files."""
        return True

    def most_calls(self, info: SideInfo, final: bool) -> int:
        """Return how many calls are checked at most. The whole job is a sequence of calls already."""
        return 2 if final else _MOST_CALLS

    def fills_device(self, side: "Side") -> bool:
        """Tell whether it leaves no room for another side, whatever its memory seems to be."""
        return False

    def plan_round(self, baseline: "Side", variant: "Side") -> Sequence[Any]:
        """Return what both sides must agree on in the next round. Each gets it in `begin_round`."""
        return ()

    def begin_round(self, worker: "Worker", side: "Side", plan: Sequence[Any]) -> None:
        """Prepare a side for the turns of a round."""

    def turns_for(self, side: "Side", metric: str) -> int:
        """Return how many turns a round needs for one value of this metric."""
        return 1

    def metric_names(self, worker: "Worker", side: "Side") -> list[str]:
        return worker.ask(Session.metric_names, side.name)

    def metrics(self, worker: "Worker", side: "Side", count: int) -> dict[str, list[float]]:
        """Return the workload's own metrics in its last `count` turns: for each, or once for them all."""
        info = worker.loaded[side.name]
        has_metrics = info["has_metrics"] or info["traffic"]
        turns = worker.ask(Session.readings, side.name, count) if has_metrics else [{}]
        given = (name for name in turns[0] if all(turn.get(name) for turn in turns))
        return {name: [turn[name] for turn in turns] for name in given}

    def memory(self, worker: "Worker", side: "Side") -> MemoryUse:
        return worker.memory(side.name)

    def can_profile(self, runs_torch: bool) -> bool:
        """Tell whether profiling is worth a try, given whether the worker saw torch operators."""
        return runs_torch

    def profile(
        self,
        worker: "Worker",
        side: "Side",
        folder: Path,
        config: BenchmarkConfig,
        options: Profiling,
        targets: Sequence[Mapping[str, Any]],
        modules: bool,
    ) -> bool:
        """Profile the side into `folder`, as `Session.profile` does. Return False if it ran no operator."""
        settings = options.model_dump(mode="json")
        worker.ask(Session.profile, side.name, str(folder), settings, list(map(dict, targets)), modules)
        return True

    def profiled_steps(self, options: Profiling) -> int:
        return options.steps

    def loop_us(self, side: "Side", step_s: float) -> float | None:
        """Return a step's time if a profile holds a whole program, and a step is one pass of its loop."""
        return None


def launcher_of(kind: Kind) -> Launcher:
    return own.LAUNCHER if (own := kind.part("launcher")) else Launcher()
