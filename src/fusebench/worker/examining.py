"""The calls whose outputs are checked, and what else can be seen of each."""

import inspect
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from . import outputs, precision, seeds
from .errors import WorkloadError
from .leaves import leaves, name_of
from .loaded_side import LoadedSide
from .output_summaries import of_input, summarise
from .protocol import CallSpec, Examined, OutputSummary
from .recompiling import graphs_compiled
from .rounding import Rounder
from .training import Training

_LINGER_WAIT_S = 0.1
_LEAST_LINGERING_S = 0.0005
# Parameters are followed to this call even if nothing has trained yet, as with accumulated gradients.
_LAST_FIRST_UPDATE = 2
_MOST_BUFFERS = 1024


class Examiner:
    """Makes a side's checked calls. It must exist before the side's first call."""

    def __init__(self, side: LoadedSide) -> None:
        self._side = side
        self._known: dict[str, Path] = {}
        # The first call's output and the latest, kept as a caller might keep them.
        self._kept: list[tuple[object, OutputSummary]] = []
        may_train = side.workload.may_train and "torch" in sys.modules
        self._training = Training(side.workload.module) if may_train else None

    def examine(self, spec: CallSpec) -> Examined:
        side, workload, number = self._side, self._side.workload, spec["number"]
        call = workload.final if spec["final"] else workload.probe
        assert call is not None
        # Calls 1, 2, 4, 8 and so on.
        training = self._training if number.bit_count() == 1 and not spec["input"] else None
        seeds.seed_now(number - 1 + 1000 * spec["input"])
        undrawn = seeds.state(side.backend.device)
        rounder = Rounder(spec["rounding"]) if spec["rounding"] else None
        with ExitStack() as stack:
            stack.enter_context(workload.inputs.using(spec["input"]))
            stack.enter_context(side.active())
            if training:
                stack.enter_context(training.watching())
            if rounder:
                stack.enter_context(precision.around_operators(rounder))
            graphs, start = graphs_compiled(), time.perf_counter()
            output = side.wrap(call)()
            threads = _other_threads()
            side.backend.synchronize()
            seconds = time.perf_counter() - start
        _refuse_unfinished(output)
        summary = summarise(output, number)
        overwritten = sorted({name for kept in self._kept for name in _changed_outputs(*kept)})
        reused = _addresses(output) & _addresses(self._kept[-1][0]) if self._kept else set()
        self._kept[1:] = [(output, summary)]
        drawn = seeds.state(side.backend.device)
        trained = training.taken() if training else []
        if training and not trained and number >= _LAST_FIRST_UPDATE:
            self._training = None
        added_bytes = outputs.save(output, Path(spec["folder"]), trained, self._known)
        # The first call may start threads that only set things up.
        lingers = (
            bool(threads) and (1 < number <= 4 or spec["input"] > 0) and _go_on_working(threads, seconds)
        )
        media: list[str] = []
        if spec["media"] and workload.save_media:
            Path(spec["media"]).mkdir(parents=True, exist_ok=True)
            media = workload.save_media(output, Path(spec["media"]))
        return {
            "seconds": seconds,
            "added_bytes": added_bytes,
            "draws": None if drawn == undrawn else drawn,
            "trains": bool(trained),
            "compiled": graphs_compiled() > graphs,
            "lingers": lingers,
            "unfinished": lingers and summarise(output, number) != summary,
            "overwritten": overwritten,
            "reused": sorted(name for name, _ in reused),
            "weight_dtypes": sorted(precision.of_parameters(workload.module)),
            "passes": rounder.passes if rounder else 1,
            "summary": of_input(summary, spec["input"])
            if spec["input"] in workload.inputs.timed
            else summary,
            "media": media,
        }


def _changed_outputs(output: object, then: OutputSummary) -> list[str]:
    try:
        now = summarise(output, then["call"])["outputs"]
    except RuntimeError:
        # torch.compile's CUDA graphs refuse to read an output that they have overwritten.
        now = {}
    return [name for name, summary in then["outputs"].items() if now.get(name) != summary]


def _addresses(output: object) -> set[tuple[str, int]]:
    """Returns the name of each array in an output, with the address of its memory."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    found = set()
    for path, value in islice(leaves(output), _MOST_BUFFERS):
        # A sparse tensor has no address.
        with suppress(RuntimeError):
            if torch and isinstance(value, torch.Tensor) and value.numel() and value.data_ptr():
                found.add((name_of(path), value.data_ptr()))
            elif numpy and isinstance(value, numpy.ndarray) and value.size:
                found.add((name_of(path), value.ctypes.data))
    return found


def _refuse_unfinished(output: object) -> None:
    if inspect.isgenerator(output) or inspect.iscoroutine(output) or inspect.isasyncgen(output):
        raise WorkloadError(
            f"the step returns an unfinished {type(output).__name__}, so its work would not be timed. "
            "Finish it inside the step, with list() or asyncio.run()"
        )


def _other_threads() -> dict[int, float]:
    """Reads the CPU clock of each other Python thread. Native ones are left out: their pools spin."""
    clocks = {}
    for ident in sys._current_frames().keys() - {threading.get_ident()}:
        with suppress(OSError, AttributeError):
            clock = time.pthread_getcpuclockid(ident)
            clocks[clock] = time.clock_gettime(clock)
    return clocks


def _go_on_working(threads: dict[int, float], call_s: float) -> bool:
    time.sleep(_LINGER_WAIT_S)
    try:
        worked_s = sum(time.clock_gettime(clock) - before for clock, before in threads.items())
    except OSError:
        # The clock of a thread that has ended since.
        return True
    return worked_s > max(_LEAST_LINGERING_S, min(call_s, _LINGER_WAIT_S) / 5)
