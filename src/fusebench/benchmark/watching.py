"""The check that goes on during the timing, and the doubts that only the timing's result can raise."""

from dataclasses import replace

from fusebench.accuracy.late_faults import SideOutputs, first_fault, first_flaw
from fusebench.accuracy.limits import usual_limit
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import Checked, settings_of
from fusebench.benchmark.inspection import Inspection
from fusebench.files import safe_name
from fusebench.measure.pair import Live
from fusebench.measure.statistics import Estimate
from fusebench.measure.worker import SideFault
from fusebench.worker.protocol import OutputSummary
from fusebench.worker.session import Session

# No honest change of a model makes a step this many times quicker.
_VANISHED_SPEEDUP = 50
# Nor this many, with both the number and the size of its products cut to a quarter.
_SUSPECT_SPEEDUP = 3
_VANISHED_SHARE = 0.25
_PROVEN = "It is right on other inputs too, but may be so quick only on one that it has seen."
_HOW_TO_PROVE = "Give the step further_inputs, so that its result can be checked on those."


def requests_file(variant: str) -> str:
    return f"requests/{safe_name(variant)}.jsonl"


class TimingWatch:
    def __init__(self, bench: Bench, reference: Inspection, actual: Inspection, checked: Checked) -> None:
        self._reference, self._seen, self._checked = reference, actual, checked
        settings = settings_of(bench, actual)
        self._ignore = settings.ignore or ()
        self._compares = checked.status == "passed" and settings.closeness is not False
        # A limit that was loosened for one call does not hold for the others.
        usual = usual_limit(checked.detail.precision or "float32", settings, actual.side.device != "cpu")
        tolerance = checked.detail.tolerance and min(checked.detail.tolerance, usual)
        self._detail = checked.detail.model_copy(update={"tolerance": tolerance})
        self._round: dict[str, list[OutputSummary]] = {}
        self._fault: str | None = None
        self._own = None
        if judge := actual.side.definition.part("judge"):
            passed = checked.detail if checked.status == "passed" else None
            file = bench.run_dir / requests_file(actual.side.name)
            self._own = judge.Watch((reference.side, actual.side), passed, settings, file)

    @property
    def wrong(self) -> bool:
        return self._fault is not None

    def after_round(self, live: Live) -> None:
        """Raises SideFault if the reference itself gives NaN."""
        for worker, side in live:
            self._round[side.name] = worker.ask(Session.summaries, side.name)
            if self._own:
                self._own.add_round(worker, side)
        if len(self._round) < 2:
            return
        expected, found = (
            SideOutputs(
                side.calls.first, self._round.pop(side.side.name), side.calls.steady, len(side.calls.saved)
            )
            for side in (self._reference, self._seen)
        )
        if self._checked.status == "failed" or self.wrong:
            return
        if self._own:
            self._fault = self._own.fault()
            return
        if flaw := first_flaw(expected, expected, self._ignore):
            raise SideFault(self._reference.side.name, f"during the timing, its {flaw}")
        self._fault = first_flaw(found, expected, self._ignore)
        if self._compares and not self._fault:
            ours, theirs = (
                [call.draws for call in side.calls.saved[:2]] for side in (self._reference, self._seen)
            )
            self._fault = first_fault(expected, found, self._detail, self._ignore, ours == theirs)

    def revised(self, gain: Estimate) -> Checked:
        checked, calls = self._checked, self._reference.calls
        status, reason, warnings = checked.status, checked.detail.reason, list(checked.warnings)
        if self._fault:
            late = f"The first calls are right, but during the timing its {self._fault}."
            status, reason = "failed", self._fault if self._own else late
        if self._own:
            checked, warnings = (
                replace(checked, requests=self._own.summaries()),
                warnings + self._own.warnings(),
            )
        speedup = gain.baseline_s / gain.variant_s
        further = any(call.input for call in self._seen.calls.saved) and calls.distinct > 1
        doubts = []
        if self._seen.calls.lingers and not calls.lingers:
            doubt = "Another thread goes on working after the step returns, and that work is not timed."
            doubts.append((doubt, calls.distinct > 1))
        if speedup >= _VANISHED_SPEEDUP or (speedup >= _SUSPECT_SPEEDUP and self._products_vanished()):
            doubt = f"The step does next to no work: it is {speedup:,.0f} times as quick{self._products()}."
            # A cache is right on inputs that come round again.
            doubts.append((doubt, further or calls.distinct == len(calls.saved) > 1))
        unproven = [doubt for doubt, proven in doubts if not proven]
        if status == "passed" and unproven:
            status, reason = "not_checked", f"{unproven[0]} {_HOW_TO_PROVE}"
        advice = {"passed": f" {_PROVEN}", "not_checked": f" {_HOW_TO_PROVE}", "failed": ""}[status]
        warnings += [doubt + advice for doubt, _ in doubts]
        detail = checked.detail.model_copy(update={"reason": reason})
        return replace(checked, status=status, detail=detail, warnings=warnings)

    def _products_vanished(self) -> bool:
        before, after = self._reference.products, self._seen.products
        if not (before and after and before["calls"]):
            return False
        return (
            after["calls"] <= _VANISHED_SHARE * before["calls"]
            and after["values"] <= _VANISHED_SHARE * before["values"]
        )

    def _products(self) -> str:
        before, after = self._reference.products, self._seen.products
        if not (before and after and before["calls"]):
            return ""
        return f", and runs {after['calls']:,} matrix products where the reference runs {before['calls']:,}"
