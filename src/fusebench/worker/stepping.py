"""Times one side's steps, and keeps what else they showed."""

import time
from collections.abc import Sequence
from statistics import fmean

from .children import cpu_time_s
from .completion import Completion
from .loaded_side import LoadedSide
from .output_summaries import OutputMonitor
from .protocol import OutputSummary, Recompilation
from .readings import SHAPE, is_rate
from .recompiling import graphs_compiled, latest_cause

_SHORTEST_TELLING_S = 0.001


class StepTimer:
    """The device is idle before and after each call."""

    def __init__(self, side: LoadedSide, watched: bool) -> None:
        self._side = side
        self.completion = Completion()
        self.monitor = OutputMonitor() if watched else None
        self.readings: list[dict[str, float]] = []
        """For each turn, the workload's own metrics and the seconds for each shape of its traffic."""
        self.recompilations: list[Recompilation] = []
        self.busy_cores = 1.0
        self._summaries: list[OutputSummary] = []

    def turn(self, loops: int, call: int) -> float:
        """Return the seconds of `loops` steps. The last of them has the number `call`."""
        workload, self._summaries = self._side.workload, []
        if workload.inputs.timed:
            wall_s = self._over_traffic(loops, call)
        else:
            wall_s = self._calls(loops, call)
            if workload.metrics:
                self.readings.append(workload.metrics())
        if self.monitor:
            self.monitor.end_turn(self._summaries, wall_s)
        return wall_s

    def _over_traffic(self, loops: int, call: int) -> float:
        workload, inputs = self._side.workload, self._side.workload.inputs
        by_shape = {SHAPE + inputs.shapes[number]: 0.0 for number in inputs.timed}
        # Decided once, since a summary holds the outputs of all inputs or of none.
        watched, calls_s, own = bool(self.monitor and self.monitor.wants_next), [], []
        for left in reversed(range(loops)):
            for number in inputs.timed:
                with inputs.using(number):
                    calls_s.append(self._calls(1, call, number, watched and not left))
                by_shape[SHAPE + inputs.shapes[number]] += calls_s[-1] / loops
                own += [workload.metrics()] if workload.metrics else []
        self.readings.append(_mean_of(own, calls_s) | by_shape)
        return sum(calls_s)

    def _calls(self, count: int, call: int, number: int = 0, watched: bool | None = None) -> float:
        step, wait, synchronize = self._side.call, self.completion.wait, self._side.backend.synchronize
        synchronize()
        graphs, start_cpu, start = graphs_compiled(), cpu_time_s(), time.perf_counter()
        for _ in range(count):
            # The last output is dropped first, or it would add to this step's memory.
            output = None
            output = step()
            wait(output)
            # After each step, or the next would overlap it and the time would not be a latency.
            synchronize()
        wall_s = time.perf_counter() - start
        busy_cores = (cpu_time_s() - start_cpu) / max(wall_s, _SHORTEST_TELLING_S)
        self.busy_cores = max(self.busy_cores, busy_cores)
        if graphs_compiled() > graphs:
            shapes = self._side.workload.inputs.shapes
            shape = shapes[number] if shapes else None
            self.recompilations.append({"seconds": wall_s, "shape": shape, "cause": latest_cause()})
        if self.monitor and (self.monitor.wants_next if watched is None else watched):
            self._summaries.append(self.monitor.summarise(output, call, number))
        return wall_s


def _mean_of(readings: Sequence[dict[str, float]], calls_s: Sequence[float]) -> dict[str, float]:
    """Average the calls' own metrics. A rate is weighted by time, which gives the rate of the whole."""
    names = [name for name in (readings[0] if readings else ()) if all(name in own for own in readings)]
    return {
        name: sum(own[name] * call_s for own, call_s in zip(readings, calls_s, strict=True)) / sum(calls_s)
        if is_rate(name)
        else fmean(own[name] for own in readings)
        for name in names
    }
