"""A variant timed in turns with its reference."""

import math
import time
from dataclasses import dataclass, field
from statistics import median

from fusebench import runs
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import Checked
from fusebench.benchmark.faults import faults_of
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.metrics import deciding_metric, rate_that_compares
from fusebench.benchmark.origins import record_commit
from fusebench.benchmark.profiling import Recorder, Recording
from fusebench.benchmark.shapes import recompiling
from fusebench.benchmark.watching import TimingWatch
from fusebench.files import safe_name, write_json
from fusebench.measure.pair import Live, measure_pair
from fusebench.measure.statistics import Estimate, gain_pct_of
from fusebench.measure.turns import SequentialTest
from fusebench.measure.verdict import speed_verdict
from fusebench.result import Measurement, Verdict
from fusebench.worker.protocol import Recompilation
from fusebench.worker.readings import LATENCY
from fusebench.worker.session import Session

# A wrong variant is timed only so that it has a figure.
_SHORT = {"max_processes": 3, "warmup_steps": 0, "min_turns": 2}
_SHORT_BUDGET_S = 3


@dataclass(frozen=True)
class Timed:
    """It is stored for `--resume`, so every field must go through JSON and back."""

    gain: Estimate
    """Of a step's time."""
    verdict: Verdict
    """About speed alone."""
    remedy: str
    """What would settle an inconclusive one."""
    measurement: Measurement
    rounds_s: list[tuple[float, float]]
    """The step's time on each side, by round."""
    takes: list[Recording]
    warnings: list[str]
    revised: Checked | None = None
    """The accuracy check, with what the timing has added to it."""
    deciding: str = LATENCY
    further: dict[str, Estimate] = field(default_factory=dict)
    """Of the other metrics."""

    @property
    def gains(self) -> dict[str, Estimate]:
        return {LATENCY: self.gain, **self.further}


def samples_file(variant: str) -> str:
    return f"samples/{safe_name(variant)}.json"


@faults_of("measure")
def measure(
    bench: Bench, reference: Inspection, actual: Inspection, checked: Checked, until: float = math.inf
) -> Timed:
    """Time the variant against its reference. No round starts after the monotonic time `until`."""
    name, settings = actual.side.name, bench.config.measure
    record_commit(bench, reference)
    deciding, remarks = deciding_metric(settings, reference, actual)
    wrong = checked.status == "failed"
    if wrong:
        settings = settings.model_copy(update=_SHORT | {"budget_s": min(settings.budget_s, _SHORT_BUDGET_S)})
    layout = bench.pool.plan(reference.side, actual.side, settings, (reference.footprint, actual.footprint))
    recorder = Recorder(bench, actual, wanted=not wrong)
    watch = TimingWatch(bench, reference, actual, checked)

    starts_s: dict[str, list[float]] = {reference.side.name: [], name: []}
    recompiled: dict[str, list[Recompilation]] = {reference.side.name: [], name: []}

    def after_round(live: Live) -> None:
        for worker, side in live:
            starts_s[side.name].append(worker.startup_s(side.name))
            recompiled[side.name] += worker.ask(Session.recompilations, side.name)
        watch.after_round(live)
        if not watch.wrong:
            recorder.after_round(live)

    def on_round(test: SequentialTest) -> None:
        if wrong or watch.wrong or (not test.done and time.monotonic() >= until):
            test.stop()
        samples = {"schema_version": runs.SCHEMA_VERSION, "layout": layout, "rounds": test.rounds}
        write_json(bench.run_dir / samples_file(name), samples)
        message = (
            f"process {len(test.rounds)}, {len(test.rounds[-1].at_s)} turns, "
            f"gain {_gains_pct(test)[-1]:+.1f}% "
            f"({test.spent_s:.0f} of at most {round(settings.budget_s, 2):g} s)"
        )
        bench.tell(name, 0.2 + 0.7 * min(1, test.spent_s / settings.budget_s), message)

    bench.tell(name, 0.2, f"taking turns with {reference.side.name}")
    test = measure_pair(
        reference.side,
        actual.side,
        settings,
        bench.pool,
        layout=layout,
        deciding=deciding,
        # A search only ranks its candidates. Its confirmation gives the figure.
        whole_jobs=not (wrong or actual.side.holds_out),
        after_round=after_round,
        on_round=on_round,
    )
    gain = test.gains[LATENCY]
    if not watch.wrong and speed_verdict(gain, settings.min_effect_pct) in ("faster", "slower"):
        recorder.account_for(gain, reference.side, layout)
    measurement = Measurement(
        layout=layout,
        processes=len(test.rounds),
        turns=sum(len(taken.at_s) for taken in test.rounds),
        spent_s=test.spent_s,
        uneven=gain.uneven,
        samples=samples_file(name),
        process_gains_pct=_gains_pct(test),
        restart_s=_restart_s(*starts_s.values()) if layout != "shared" else None,
        recompilations=sum(map(len, recompiled.values())),
    )
    remedy = test.what_would_settle() if test.verdict == "inconclusive" else ""
    stalls = [recompiling(side, calls) for side, calls in recompiled.items() if calls]
    if stalls and remedy:
        remedy = f"{' '.join(stalls)} If its shapes vary, give them as timed_inputs."
    rounds_s = [(ratio.baseline_s, ratio.variant_s) for ratio in test.ratios_of(LATENCY)]
    revised = watch.revised(test.gains[rate_that_compares(reference, actual) or LATENCY])
    return Timed(
        gain,
        test.verdict,
        remedy,
        measurement,
        rounds_s,
        recorder.recordings,
        remarks + stalls + recorder.warnings,
        revised,
        deciding,
        {name: estimate for name, estimate in test.gains.items() if name != LATENCY},
    )


def _restart_s(baseline_s: list[float], variant_s: list[float]) -> float | None:
    # The first round may have had the process that filled the caches.
    return max(0.0, median(variant_s[1:]) - median(baseline_s[1:])) if variant_s[1:] else None


def _gains_pct(test: SequentialTest) -> list[float]:
    return [gain_pct_of(ratio.log_ratio) for ratio in test.ratios]
