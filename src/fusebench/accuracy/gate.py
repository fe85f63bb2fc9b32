"""Decides whether a variant's outputs are still right, call after call. docs/gate.md gives the reasons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from fusebench.accuracy.limits import CREEPING, DRAWS, SENSITIVE, UNREPEATABLE, Limits, Replay
from fusebench.accuracy.outputs import Part, SavedCall, compare_outputs, is_trained, read_outputs
from fusebench.config.gate import Accuracy
from fusebench.result import AccuracyDetail, AccuracyStatus, Errors
from fusebench.worker.training import GRADIENT, UPDATE

_NAMES_SHOWN = 5
_REMEDIES = {
    DRAWS: "Draw random inputs in the factory and turn dropout off, or judge by accuracy.quality alone.",
    UNREPEATABLE: "Seed it, or name it in accuracy.ignore.",
    SENSITIVE: "Set accuracy.max_relative_l2, or judge by accuracy.quality alone.",
    CREEPING: "Set accuracy.max_relative_l2, or judge by accuracy.quality alone.",
}


@dataclass(frozen=True)
class Gate:
    status: AccuracyStatus
    detail: AccuracyDetail
    at: tuple[SavedCall, SavedCall] | None = None
    """The call that is wrong, on each side."""
    warnings: list[str] = field(default_factory=list)

    def revised(self, status: AccuracyStatus, reason: str) -> "Gate":
        return replace(self, status=status, detail=self.detail.model_copy(update={"reason": reason}))


@dataclass(frozen=True)
class _Skipped:
    why: str
    where: str
    missed: float
    """The variant passes only if an output of at least this weight has matched."""


@dataclass(frozen=True)
class _Compared:
    call: SavedCall
    name: str
    part: Part
    limit: float


def paired(
    reference: Sequence[SavedCall], actual: Sequence[SavedCall]
) -> Iterator[tuple[SavedCall, SavedCall]]:
    """Pairs each call with the same call of the reference."""
    by_label = {call.label: call for call in reference}
    return ((by_label[call.label], call) for call in actual if call.label in by_label)


def judge(
    reference: Sequence[SavedCall],
    actual: Sequence[SavedCall],
    precision: str,
    settings: Accuracy,
    replay: Replay,
    on_accelerator: bool = False,
    lowered: bool = False,
) -> Gate:
    """Compares a variant's calls with its reference's. With `lowered`, only the variant has `precision`."""
    limits = Limits(reference, precision, settings, replay, on_accelerator, lowered)
    check = _Check(limits, precision, settings.ignore or ())
    for expected, found in paired(reference, actual):
        if wrong := check.add_call(expected, found):
            return wrong
    return check.conclusion()


class _Check:
    def __init__(self, limits: Limits, precision: str, ignore: Sequence[str]) -> None:
        self._limits, self._precision, self._ignore = limits, precision, ignore
        self._skipped: dict[str, _Skipped] = {}
        self._matched: list[_Compared] = []

    def add_call(self, expected: SavedCall, found: SavedCall) -> Gate | None:
        """Returns the verdict if this call is wrong."""
        parts = compare_outputs(*(read_outputs(call.folder, self._ignore) for call in (expected, found)))
        self._limits.add_call(expected, found, parts)
        skipped, proof = {}, 0.0
        # The largest error first, among the returned values, then the gradients, then the updates.
        for name, part in sorted(parts.items(), key=lambda item: (_stage(item[0]), -item[1].error)):
            tolerance, why = (
                (self._limits.usual, part.skipped) if part.skipped else self._limits.of_output(name)
            )
            compared = _Compared(expected, name, part, tolerance.relative_l2)
            if why:
                skipped[name] = why
            elif reason := part.objection(tolerance):
                return self._wrong(found, compared, reason)
            else:
                proof = max(proof, part.weight)
                self._matched.append(compared)
        for name, why in skipped.items():
            self._skip(name, parts[name], why, proof)
        for kind in (GRADIENT, UPDATE):
            if over := self._limits.of_all_parameters(kind):
                whole = _Compared(expected, f"{kind}the whole model", Part(), over[1])
                return self._wrong(found, whole, f"relative L2 {over[0]:.3g} is above {over[1]:.3g}", over[0])
        return None

    def _skip(self, name: str, part: Part, why: str, proof: float) -> None:
        """Notes an output that could not be judged. `proof` is the most that matched in the same call."""
        call, first = self._limits.compared[-1][0], len(self._limits.compared) == 1
        many = part.metrics is not None and part.metrics.elements > 1
        if why in (DRAWS, CREEPING):
            missed = math.inf
        elif is_trained(name):
            missed = 0.0
        elif why in (SENSITIVE, UNREPEATABLE) and (first or call.input or not self._limits.compounds(name)):
            # Another input's match says nothing of this one.
            missed = math.inf if part.weight > proof or (why == UNREPEATABLE and many) else 0.0
        else:
            missed = part.weight if first or math.isinf(part.weight) else 0.0
        if name not in self._skipped or missed > self._skipped[name].missed:
            self._skipped[name] = _Skipped(why, "" if first else f" in {call.label}", missed)

    def _wrong(self, found: SavedCall, wrong: _Compared, reason: str, error: float | None = None) -> Gate:
        if wrong.part.is_lost:
            reason = "there is none" if is_trained(wrong.name) else "it is all zeros"
        reason = f"In {wrong.call.label}, {wrong.name} is wrong: {reason}."
        drift = self._limits.drift_of(wrong.call, wrong.name)
        if drift and wrong.limit != self._limits.usual.relative_l2:
            reason += f" Rounding in {self._precision} alone gives {drift:.2g}."
        changes = {"output": wrong.name, "call": wrong.call.label} | ({"relative_l2": error} if error else {})
        detail = self._detail(reason, [wrong]).model_copy(update=changes)
        return Gate("failed", detail, (wrong.call, found))

    def conclusion(self) -> Gate:
        calls = [call for call, _ in self._limits.compared]
        returned = [match for match in self._matched if not is_trained(match.name)]
        in_calls = [match for match in returned if not match.call.final]
        proof = max((match.part.weight for match in self._matched), default=0.0)
        skipped = sorted(self._skipped.items(), key=lambda item: -item[1].missed)
        named = "; ".join(f"{name}{skip.where} {skip.why}" for name, skip in skipped[:_NAMES_SHOWN])
        named += f"; and {len(skipped) - _NAMES_SHOWN} more" if skipped[_NAMES_SHOWN:] else ""
        if not proof or (skipped and skipped[0][1].missed > proof):
            remedy = _REMEDIES.get(skipped[0][1].why, "") if skipped else ""
            reason = f"Accuracy is not checked: {named or 'the step returns nothing'}. {remedy}".strip()
            return Gate("not_checked", self._detail(reason, in_calls), warnings=[reason] if skipped else [])
        count = sum(call.plain for call in calls)
        reason = f"The output matches the reference's in {count} call{'s' * (count > 1)}"
        if timed := sum(call.is_timed_input for call in calls):
            reason += f", on {timed + 1} timed inputs"
        if further := sum(call.input > 0 for call in calls) - timed:
            reason += f" and on {further} further input{'s' * (further > 1)}"
        reason += ", and at the end of the whole job" if calls[-1].final else ""
        reason += ", with gradients and updates." if self._limits.trains else "."
        warnings = [f"Not compared: {named}."] if skipped else []
        reason = " ".join([reason, self._error_beside_limit(in_calls or self._matched), *warnings])
        return Gate("passed", self._detail(reason, in_calls), warnings=warnings)

    def _error_beside_limit(self, matched: Sequence[_Compared]) -> str:
        worst = _largest(matched)
        assert worst
        said = f"The largest relative L2 error is {worst.part.error:.3g}, and its limit {worst.limit:.3g}"
        if worst.part.error > worst.limit:
            return f"{said}, but no value is off by more than its last digit."
        drift = self._limits.drift_of(worst.call, worst.name)
        return f"{said}; rounding alone gives {drift:.2g}." if drift else f"{said}."

    def _detail(self, reason: str, matched: Sequence[_Compared]) -> AccuracyDetail:
        compared, worst = self._limits.compared, _largest(matched)
        final = [part for call, parts in compared if call.final for part in parts.values()]
        at_the_end = _largest([match for match in self._matched if match.call.final])
        return AccuracyDetail(
            **errors_of([match.part for match in matched]).model_dump(),
            reason=reason,
            precision=self._precision,
            tolerance=worst.limit if worst else self._limits.usual.relative_l2,
            drift=self._limits.drift_of(worst.call, worst.name) if worst else None,
            repeatability=self._limits.repeatability,
            final=errors_of(final) if final else None,
            final_tolerance=at_the_end.limit if at_the_end else None,
            calls=len(compared),
            identical=all(part.same for _, parts in compared for part in parts.values()),
            not_compared=list(self._skipped),
        )


def errors_of(parts: Sequence[Part]) -> Errors:
    """Returns the worst of each figure over all outputs."""
    measured = [part.metrics for part in parts if part.metrics]
    exact = 0.0 if any(part.same and part.real and not part.skipped for part in parts) else None
    cosines = [metrics.cosine for metrics in measured if metrics.cosine is not None]
    errors = [metrics.relative_l2 for metrics in measured if metrics.relative_l2 is not None]
    return Errors(
        cosine=min(cosines, default=None if exact is None else 1.0),
        max_abs_error=max((metrics.max_abs_error or 0 for metrics in measured), default=exact),
        relative_l2=max(errors, default=exact),
        mismatch=next((part.mismatch for part in parts if part.mismatch), None),
    )


def _largest(matched: Sequence[_Compared]) -> _Compared | None:
    return max(matched, key=lambda match: match.part.error, default=None)


def _stage(name: str) -> int:
    return is_trained(name) + name.startswith(UPDATE)
