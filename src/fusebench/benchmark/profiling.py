"""Profiling both sides in the processes that were timed, once their turns are over."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.errors import FusebenchError
from fusebench.files import safe_name
from fusebench.measure.pair import Live, measure_pair
from fusebench.measure.pool import Layout
from fusebench.measure.side import Side
from fusebench.measure.statistics import MIN_ROUNDS, Estimate
from fusebench.measure.turns import SequentialTest
from fusebench.measure.worker import SideFault, Worker, start_worker
from fusebench.profiles.explaining.savings import Sides, savings
from fusebench.profiles.explaining.steps import StepProfile, read_steps
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)

_MOST_ROUNDS = 6
_MOST_TURNS = 4
# A round gets a second pair of turns only within this time, and a second turn only within the next.
_ROUND_S = 1.0
_SLOW_TURN_S = 5.0
# The further rounds are there to profile. Their turns only warm the processes up.
_WARMING = {"budget_s": 0.1, "warmup_steps": 0, "min_turns": 2}
_FURTHER_TURNS, _FURTHER_ROUND_S = 8, 3.0


@dataclass(frozen=True)
class Recording:
    """One recording of one side."""

    side: str
    round: int
    folder: str
    """Within the run's folder."""
    raw: bool
    """It must be parsed before it can be read."""


def recordings_folder(variant: str) -> Path:
    return Path("profiles", ".takes", safe_name(variant))


@dataclass
class Recorder:
    """A profiler that fails costs the explanation, never the verdict."""

    bench: Bench
    actual: Inspection
    wanted: bool
    recordings: list[Recording] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _rounds: Counter[str] = field(default_factory=Counter)
    _spent_s: float = 0

    def after_round(self, live: Live) -> None:
        """Record the sides in turns, as ABBA. A device's kernels are steady, so there one turn is enough."""
        if self._wants(self._rounds[live[0][1].name]):
            self._record_round(live, _MOST_TURNS, _ROUND_S)

    def account_for(self, gain: Estimate, reference: Side, layout: Layout) -> None:
        """Profile in further processes until the operators account for a gain, or cannot, or time is up."""
        config, sides = self.bench.config, (reference, self.actual.side)
        budget_s = config.measure.budget_s if config.profile.budget_s is None else config.profile.budget_s
        start, further, saving_us = time.monotonic(), 0, 1e6 * (gain.baseline_s - gain.variant_s)
        while self._on_host and self.recordings and budget_s:
            # No round starts that would end too late.
            if (time.monotonic() - start) * (further + 1) / max(1, further) > budget_s:
                return
            kept = len(self.recordings)
            try:
                if savings(read_rounds(self.bench, sides, self.recordings), gain.uneven).settles(saving_us):
                    return
                self.bench.tell(sides[1].name, 0.9, "profiling further, to find the operators")
                # No process may serve two rounds.
                self.bench.pool.release(reference.name)
                measure_pair(
                    *sides,
                    config.measure.model_copy(update=_WARMING),
                    self.bench.pool,
                    layout=layout,
                    whole_jobs=False,
                    after_round=lambda live: self._record_round(live, _FURTHER_TURNS, _FURTHER_ROUND_S),
                    on_round=SequentialTest.stop,
                )
            except FusebenchError as error:
                logger.warning("The profiling stops early. %s", error)
                del self.recordings[kept:]
                return
            further += 1

    @property
    def _on_host(self) -> bool:
        return self.bench.device.kind == "cpu" and self.actual.side.launcher.in_process

    def _record_round(self, live: Live, most_turns: int, round_s: float) -> None:
        on_host, start = self._on_host, time.monotonic()
        try:
            for turn in range(most_turns if on_host and len(live) > 1 else 1):
                if turn and not turn % 2 and time.monotonic() - start > round_s:
                    break
                for worker, side in live[:: -1 if (turn + self._rounds[self.actual.side.name]) % 2 else 1]:
                    self._record(worker, side, turn)
                if not turn and time.monotonic() - start > _SLOW_TURN_S:
                    break
        except FusebenchError as error:
            self.recordings.clear()
            self.warnings.append(lost(error))
        for worker, side in live:
            self._rounds[side.name] += 1
            # On a device the profiler's hooks stay, and slow every later launch.
            if self.warnings or not on_host:
                self.bench.pool.discard(worker)
        self._spent_s += time.monotonic() - start

    def _wants(self, done: int) -> bool:
        config = self.bench.config
        possible = self.actual.side.launcher.can_profile(self.actual.can_profile)
        cheap = self.bench.device.kind == "cpu" and self._spent_s < config.measure.budget_s / 4
        needed = done < MIN_ROUNDS or (cheap and done < _MOST_ROUNDS)
        return config.profile.enabled and self.wanted and possible and needed and not self.warnings

    def _record(self, worker: Worker, side: Side, turn: int) -> None:
        config, variant, number = self.bench.config, self.actual.side, self._rounds[side.name]
        name = recordings_folder(variant.name) / str(len(self.recordings))
        # The modules that a user's function will change cannot be foreseen.
        targets = [] if any(traits.get("permanent") for traits in variant.traits) else variant.optimizations
        options = config.profile.model_copy(update={"warmup_steps": 1} if turn else {})
        # Each side's first profile is kept for the user, and has no ranges round its modules.
        modules = (
            sum(recording.side == side.name for recording in self.recordings) == 1 and not variant.compiles
        )
        if side.launcher.profile(worker, side, self.bench.run_dir / name, config, options, targets, modules):
            raw = side.launcher.in_process and self.bench.device.kind == "npu"
            self.recordings.append(Recording(side.name, number, str(name), raw))
        else:
            self.wanted = False


def read_rounds(
    bench: Bench,
    sides: Sequence[Side],
    recordings: Sequence[Recording],
    loops_us: Sequence[float | None] = (None, None),
) -> list[Sides]:
    """Read the profiles of each round in which both sides were recorded."""
    before: dict[int, list[StepProfile]] = {}
    after: dict[int, list[StepProfile]] = {}
    for side, rounds, loop_us in zip(sides, (before, after), loops_us, strict=True):
        steps = side.launcher.profiled_steps(bench.config.profile)
        for recording in (recording for recording in recordings if recording.side == side.name):
            folder = bench.run_dir / recording.folder
            rounds.setdefault(recording.round, []).append(
                _read(folder, steps, loop_us, folder.stat().st_mtime_ns)
            )
    return [(before[number], after[number]) for number in before if number in after]


@lru_cache(maxsize=256)
def _read(folder: Path, steps: int, loop_us: float | None, written_ns: int) -> StepProfile:
    return read_steps(folder, steps, loop_us)


def lost(error: FusebenchError) -> str:
    cause = f"{error.side}: {error.reason}" if isinstance(error, SideFault) else str(error)
    logger.warning("%s", warning := f"The profiler failed, so no operators explain the result. {cause}")
    return warning


def parse_recordings(bench: Bench, side: Side, *recordings: Recording) -> list[Recording]:
    """Turns a trial's raw NPU profiles, of both sides and all ranks, into tables in one new process."""
    with start_worker(replace(side, ranks=None), bench.log_of(side.name), bench.config.limits) as worker:
        # One request each, since the time limit is for one profile.
        for recording in recordings:
            worker.ask(Session.parse_profiles, side.name, str(bench.run_dir / recording.folder))
    return [replace(recording, raw=False) for recording in recordings]
