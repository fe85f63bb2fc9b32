"""Tells a search's progress, writes it to result.json, and stores it so that `rerun --resume` can go on."""

import logging
import math
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import localtime, monotonic, strftime, time
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fusebench import runs, secrets
from fusebench.benchmark import resuming
from fusebench.config.tune import TuneConfig
from fusebench.errors import InputError
from fusebench.files import plain, read_json, write_json
from fusebench.measure.statistics import Estimate
from fusebench.measure.verdict import speed_verdict
from fusebench.result import SearchTime, Skipped, TrialRecord, TuneResult
from fusebench.sources.freshness import changes
from fusebench.tune import costs
from fusebench.tune.screening import TrialRequest, request_for
from fusebench.tune.search import next_candidates
from fusebench.tune.slots import DeviceSlot
from fusebench.tune.space import Candidate, Choice, name_of, variant_of, written
from fusebench.tune.state import SearchState, Sizes, TrialResult, Tried
from fusebench.tune.surrogate import Surrogate
from fusebench.tune.survey import Survey
from fusebench.worker.fingerprint import stamp

logger = logging.getLogger(__name__)

_FILE = "search.json"
_OUTDONE = "static_cache compiles the decoding step in its place. To try it, name it in tune.only."
SEARCH_SHARE = 0.7
"""Of the progress bar."""


@dataclass(frozen=True)
class Searched:
    survey: Survey
    trials: list[TrialResult] = field(default_factory=list)
    spent_s: float = 0.0


_CHOICES, _TRIALS = TypeAdapter(list[Choice]), TypeAdapter(list[TrialResult])


def read_searched(stored: dict[str, Any]) -> Searched:
    """Read the `searched` of a search.json."""
    skipped = [Skipped(**row) for row in stored["survey"]["skipped"]]
    survey = Survey(_CHOICES.validate_python(stored["survey"]["moves"]), skipped)
    return Searched(survey, _TRIALS.validate_python(stored["looks"]), stored["spent_s"])


def _stored(searched: Searched) -> dict[str, Any]:
    choices = _CHOICES.dump_python(searched.survey.choices, mode="json")
    survey = {"moves": choices, "skipped": plain(searched.survey.skipped)}
    return {
        "survey": survey,
        "looks": _TRIALS.dump_python(searched.trials, mode="json"),
        "spent_s": searched.spent_s,
    }


def recall(config: TuneConfig, slot: DeviceSlot) -> Searched | None:
    """Return what the earlier run had seen, unless the machine, the software or the question has changed."""
    earlier, run_dir = Path(config.earlier_run or ""), slot.bench.run_dir
    if not (config.resume and (earlier / _FILE).is_file()):
        return None
    try:
        stored = read_json(earlier / _FILE)
        changed = changes(stored["conditions"], _conditions(config, slot), stored["software"])
        searched = read_searched(stored["searched"])
    except (InputError, ValidationError, LookupError, TypeError):
        changed = ["its stored trials cannot be read"]
    if changed:
        note = f"The search starts again, since {'; '.join(changed[:3])}."
    else:
        note = f"The first {searched.spent_s:.0f} s of the search are from the run {earlier.name}."
        if (earlier / "logs").is_dir():
            skip = shutil.ignore_patterns("baseline*", "recipe*", "with*")
            shutil.copytree(earlier / "logs", slot.bench.logs, ignore=skip, dirs_exist_ok=True)
    logger.info("%s", note)
    runs.update_result(run_dir, notes=[*runs.load_result(run_dir).notes, note])
    return None if changed else searched


def _conditions(config: TuneConfig, slot: DeviceSlot) -> dict[str, Any]:
    entries = [written(entry) for variant in config.variants for entry in variant.optimizations]
    functions = [entry.get("function", "") for entry in entries]
    files = [Path(function.rpartition(":")[0]) for function in functions if ".py:" in function]
    own = {
        "what may be tried": config.tune.model_dump(include={"allow", "only", "skip", "threads", "space"}),
        "a variant": [config.variants, list(map(stamp, files))],
    }
    found: dict[str, Any] = secrets.mask_data(
        resuming.conditions_of(slot.bench, slot.reference, slot.reference.side) | plain(own)
    )
    return found


class Progress:
    def __init__(
        self, config: TuneConfig, slots: Sequence[DeviceSlot], searched: Searched, started_s: float
    ) -> None:
        """`started_s` is when this run's own part of the search began, on the monotonic clock."""
        self._config, self._slots, self._searched = config, slots, searched
        self._workers = config.tune.workers if config.tune.pool else 0
        self._zero_s = started_s - searched.spent_s
        self._conditions = _conditions(config, slots[0])
        bench, reference = slots[0].bench, slots[0].reference
        in_place = bench.pool.screens(reference.side)
        on_accelerator = bench.device.kind != "cpu"
        self._sizes = Sizes(
            slots[0].load_s, reference.calls.step_s, reference.layers, in_place, on_accelerator
        )
        self._numbers = {candidate: number for number, candidate in enumerate(self.state.tried, 1)}
        self._store(self.state)
        _announce(self.state)

    @property
    def state(self) -> SearchState:
        searched, spent_s = self._searched, monotonic() - self._zero_s
        budget_s, least_pct = self._config.tune.budget_s, self._config.measure.min_effect_pct
        return SearchState(
            searched.survey.choices, self._sizes, budget_s, spent_s, searched.trials, least_pct
        )

    def _number_of(self, candidate: Candidate) -> int:
        return self._numbers.setdefault(candidate, max(self._numbers.values(), default=0) + 1)

    def next_requests(self) -> list[TrialRequest]:
        """Return at most one for each device and each of the pool's workers. None when the search is over."""
        state, same_precision = self.state, self._config.tune.allow == "same_precision"
        slots = [*self._slots, *[self._slots[0]] * self._workers]
        requests = [
            request_for(slot, state, candidate, self._number_of(candidate), same_precision)
            for slot, candidate in zip(slots, next_candidates(state, len(slots)), strict=False)
        ]
        if not requests:
            self._store(state, _not_reached(state, self._slots[0].bench.run_dir))
        return requests

    def add(self, answers: Sequence[TrialResult | None]) -> None:
        """None stands for a worker that gave no answer. It is not asked again."""
        results = [answer for answer in answers if answer]
        self._workers -= len(answers) - len(results)
        self._searched = replace(self._searched, trials=[*self._searched.trials, *results])
        state = self.state
        self._store(state)
        for candidate, tried in state.tried.items():
            if _has_no_place(tried):
                self._numbers.pop(candidate, None)
            elif any(tried.trials[-1] is result for result in results):
                _tell(state, tried, self._number_of(candidate))

    def _store(self, state: SearchState, not_reached: Sequence[Skipped] = ()) -> None:
        run_dir, settings = self._slots[0].bench.run_dir, self._config.tune
        stored = {
            "conditions": self._conditions,
            "software": self._slots[0].reference.software,
            "searched": _stored(replace(self._searched, spent_s=state.spent_s)),
        }
        write_json(run_dir / _FILE, {"schema_version": runs.SCHEMA_VERSION, **secrets.mask_data(stored)})
        placeless = [tried for tried in state.tried.values() if _has_no_place(tried)]
        with runs.edit_result(run_dir, TuneResult) as result:
            result.trials = [
                _record(tried, self._number_of(tried.candidate), self._config.measure.min_effect_pct)
                for tried in state.tried.values()
                if not _has_no_place(tried)
            ]
            result.skipped = [*not_reached, *self._searched.survey.skipped, *map(_skipped, placeless)]
            result.skipped += [Skipped(name=choice.label, reason=_OUTDONE) for choice in state.outdone]
            result.search = SearchTime(
                budget_s=state.budget_s,
                spent_s=state.spent_s,
                allow=settings.allow,
                not_reached=[skipped.name for skipped in not_reached],
            )


def _announce(state: SearchState) -> None:
    left_s = max(0, state.left_s)
    confirmation_s = max(state.budget_s * (costs.WHOLE_RUN - 1), costs.least_confirmation_s(state.sizes))
    whole_s = left_s + confirmation_s
    end = strftime("%H:%M", localtime(time() + whole_s + 59))
    logger.info(
        "The search has %.0f s left. This tuning should end within %.0f s, by %s.", left_s, whole_s, end
    )


def _has_no_place(tried: Tried) -> bool:
    """An entry of the catalogue that applies nowhere in the model is no candidate."""
    return tried.outcome == "not_applied" and len(tried.candidate) == 1 and not min(tried.candidate).own


def _skipped(tried: Tried) -> Skipped:
    (choice,), reason = tried.candidate, tried.trials[0].reason
    for entry in choice.optimizations:
        reason = reason.partition(f"{entry['name']}: ")[2] or reason
    return Skipped(name=choice.label, reason=reason[:1].upper() + reason[1:].rstrip(".") + ".")


def _not_reached(state: SearchState, run_dir: Path) -> list[Skipped]:
    alone = [frozenset({choice}) for choice in state.not_reached]
    searching_s = state.spent_s + 1.5 * sum(costs.trial_s(state, candidate) for candidate in alone)
    confirming_s = max((costs.confirmation_s(state, candidate) for candidate in alone), default=0)
    budget_s = 10 * math.ceil(max(searching_s, (searching_s + confirming_s) / costs.WHOLE_RUN) / 10)
    reason = (
        "The budget did not reach it. To go on: "
        f"fusebench rerun {shlex.quote(str(run_dir))} --resume --set tune.budget_s={budget_s}"
    )
    return [Skipped(name=choice.label, reason=reason) for choice in state.not_reached]


def _tell(state: SearchState, tried: Tried, number: int) -> None:
    gains = (state.passed[candidate] for candidate in Surrogate(state).ranking())
    best = next((other for other in gains if other.log_ratio < 0), None)
    logger.info(
        "Trial %d, %s: %s. Best so far, after %.0f of %.0f s: %s.",
        *(number, name_of(tried.candidate)),
        f"{tried.gain_pct():+.1f}%" if tried.outcome == "timed" else tried.outcome,
        *(state.spent_s, state.budget_s),
        f"{name_of(best.candidate)}, {best.gain_pct():+.1f}%" if best else "the baseline",
        extra={"progress": SEARCH_SHARE * state.spent_s / state.budget_s},
    )


def _record(tried: Tried, number: int, least_pct: float) -> TrialRecord:
    variant = variant_of("trial", tried.candidate)
    telling = next(trial for trial in tried.trials if trial.outcome == tried.outcome)
    record = TrialRecord(
        number=number,
        name=name_of(tried.candidate),
        optimizations=list(map(written, variant.optimizations)),
        env=variant.env,
        params=variant.params,
        outcome=tried.outcome,
        reason=telling.reason,
        looks=len(tried.trials),
        cost_s=sum(trial.cost_s for trial in tried.trials),
        relative_l2=telling.relative_l2,
        quality=telling.quality,
        evaluation=telling.evaluation,
        peak_memory_bytes=telling.peak_memory_bytes,
        proofs=telling.proofs,
        log=telling.log,
    )
    if tried.outcome != "timed":
        return record
    low, gain, high = map(tried.gain_pct, (-2, 0, 2))
    verdict = speed_verdict(Estimate(gain, low, high, len(tried.timed)), least_pct)
    return record.model_copy(
        update={"outcome": verdict, "improvement_pct": gain, "margin_pct": (high - low) / 2}
    )
