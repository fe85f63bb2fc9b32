"""Probes that are really run: each is a trial of one commit's checkout against another's."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fusebench import runs, secrets
from fusebench.benchmark import inspection, sides, timing
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.calls import outputs_folder
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.faults import faulted
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.profiling import recordings_folder
from fusebench.benchmark.trial import PLAIN, trial
from fusebench.bisect import findings
from fusebench.bisect.findings import Bisection, ProbeRecord, short
from fusebench.bisect.probes import OutOfTime, Probe, Question
from fusebench.config.benchmark import BASELINE
from fusebench.config.bisect import BisectConfig
from fusebench.config.measure import Measure
from fusebench.errors import InputError
from fusebench.files import plain, write_text
from fusebench.measure.side import Side
from fusebench.measure.verdict import slowdown_answer
from fusebench.measure.worker import SideFault
from fusebench.result import BenchmarkResult, Comparison
from fusebench.sources import freshness
from fusebench.sources.commits import Commits
from fusebench.sources.patches import PatchError

logger = logging.getLogger(__name__)

_MOST_PROCESSES = 200
_PURPOSES = {"ends": "the ends", "search": "a probe", "confirm": "a confirmation"}


def settings_for(question: Question, settings: Measure) -> Measure:
    return settings.model_copy(
        update={
            "max_slowdown_pct": question.limit_pct,
            "budget_s": settings.budget_s * question.effort,
            "max_processes": min(_MOST_PROCESSES, settings.max_processes * question.effort),
        }
    )


def begin(config: BisectConfig, commits: Commits) -> Bisection:
    """Start a search. A repeated run keeps the commits of its ends, wherever the branches have moved."""
    settings, typed = config.bisect, [config.source.url, str(config.bisect.good), str(config.bisect.bad)]
    earlier = findings.load(Path(config.earlier_run)) if config.earlier_run else None
    ends = [earlier.good, earlier.bad] if earlier and earlier.typed == typed else typed[1:]
    variant = None if settings.variant == BASELINE else settings.variant
    return Bisection(*commits.ends(*ends), typed, settings.find, variant, config.measure.min_effect_pct)


@dataclass
class Prober:
    """The budget runs from when it is made."""

    bench: Bench
    config: BisectConfig
    bisection: Bisection
    _started: float = field(default_factory=time.monotonic)
    _sides: dict[str, Side | SideFault] = field(default_factory=dict)
    _reference: Inspection | None = None
    _earlier: list[ProbeRecord] = field(default_factory=list)

    def __post_init__(self) -> None:
        config, device = self.config, self.bench.device
        settings = config.model_dump(include={"workload", "python", "measure", "accuracy", "profile"})
        self.bisection.conditions = secrets.mask_data(
            plain(
                {
                    **freshness.conditions_of(config),
                    "the device": [device.lock_id, device.fingerprint],
                    "a setting": [settings, config.subject, config.source.patches],
                }
            )
        )
        if config.resume and config.earlier_run:
            self._recall(Path(config.earlier_run))
        findings.save(self.bisection, self.bench.run_dir)

    def _recall(self, run_dir: Path) -> None:
        try:
            earlier = findings.load(run_dir)
        except InputError as error:
            logger.warning("%s", error)
            earlier = None
        if earlier is None:
            return
        if changed := freshness.changes(earlier.conditions, self.bisection.conditions, earlier.software):
            note = f"Every probe is measured again, since {changed[0]}."
        else:
            # A commit that failed is tried again: the cause may have been the machine's.
            ran = [record for record in earlier.probes if record.probe.outcome in ("measured", "wrong")]
            stored = runs.load_result(run_dir, BenchmarkResult)
            doubts = (stored.health or {}).get("warnings", [])
            self._earlier = [_with_warnings(record, doubts) for record in ran if not record.cut_short]
            self.bisection.software = earlier.software
            note = f"The probes of the run {run_dir.name} are kept."
            for name in ("samples", "profiles", "operators", "logs"):
                if (run_dir / name).is_dir():
                    shutil.copytree(run_dir / name, self.bench.run_dir / name, dirs_exist_ok=True)
            with runs.edit_result(self.bench.run_dir, BenchmarkResult) as result:
                result.fingerprint, result.workload = stored.fingerprint, stored.workload
        logger.info("%s", note)
        runs.update_result(self.bench.run_dir, notes=[note])

    @property
    def _deadline(self) -> float:
        return self._started + self.config.bisect.budget_s

    def ask(self, probe: Callable[["Prober", Question], Probe], question: Question) -> Probe:
        """Answer a question with `probe`, the method of that name or its task. Raises OutOfTime."""
        if time.monotonic() >= self._deadline and not self._recalled(question):
            raise OutOfTime
        answer = probe(self, question)
        if self.bisection.probes[-1].cut_short:
            raise OutOfTime
        return answer

    def _recalled(self, question: Question) -> ProbeRecord | None:
        return next((record for record in self._earlier if record.probe.question == question), None)

    def probe(self, question: Question) -> Probe:
        if record := self._recalled(question):
            self._earlier.remove(record)
        else:
            start = time.monotonic()
            probe, comparison = self._run(question)
            limit_pct, end = question.limit_pct, time.monotonic()
            unsure = limit_pct and slowdown_answer(probe.ci_low_pct, probe.ci_high_pct, limit_pct) == "unsure"
            cut_short = bool(unsure) and probe.outcome == "measured" and end >= self._deadline
            record = ProbeRecord(probe, end - start, comparison, cut_short)
        probes, probe = self.bisection.probes, record.probe
        probes.append(record)
        findings.save(self.bisection, self.bench.run_dir)
        said = findings.slowdown_text(probe) if probe.improvement_pct is not None else probe.reason
        expected = 2 + math.log2(len(self.bisection.clues.lines[0]))
        logger.info(
            "%s against %s, %s: %s",
            short(question.commit),
            short(question.reference),
            _PURPOSES[question.purpose],
            said,
            extra={"progress": min(0.95, len(probes) / expected)},
        )
        return probe

    def _run(self, question: Question) -> tuple[Probe, Comparison | None]:
        bench, name = self._bench_for(question), short(question.commit)
        try:
            side = self._side(question)
            comparison = self._compare(bench, self._reference_for(bench, question), side, question)
        except SideFault as fault:
            comparison = faulted(name, fault, bench.run_dir)
        figures = {key: getattr(comparison, key) for key in ("improvement_pct", "ci_low_pct", "ci_high_pct")}
        if comparison.verdict in ("failed", "not_applied"):
            theirs = comparison.reason.startswith(f"The reference, {short(question.reference)},")
            if theirs:
                self._retire()
            return Probe(
                question, "no_reference" if theirs else "broken", reason=comparison.reason
            ), comparison
        if comparison.verdict == "wrong":
            return Probe(question, "wrong", reason=comparison.reason), comparison
        if question.limit_pct is None and comparison.accuracy == "not_checked":
            return Probe(question, "broken", reason=comparison.reason), comparison
        return Probe(question, "measured", **figures, reason=comparison.reason), comparison

    def _bench_for(self, question: Question) -> Bench:
        # Only a confirmation pays for profiles, and for finding the module that differs.
        config, thorough = self.config, question.purpose == "confirm"
        accuracy = config.accuracy.of_variant(config.subject.accuracy)
        traced = accuracy.find_module and thorough and question.limit_pct is None
        return self.bench.changed(
            variants=[],
            resume=False,
            measure=settings_for(question, config.measure),
            profile=config.profile.model_copy(update={"enabled": config.profile.enabled and thorough}),
            accuracy=accuracy.model_copy(update={"find_module": traced}),
        )

    def _side(self, question: Question) -> Side:
        side = self._checked_out(question.commit)
        accuracy = "check" if question.checks_output else "skip"
        return replace(side, variant=side.variant.model_copy(update={"accuracy": accuracy}))

    def _checked_out(self, commit: str) -> Side:
        """Check a commit out once, and keep it until the run ends, since a build can take long."""
        if commit not in self._sides:
            variant = self.config.subject.model_copy(update={"name": short(commit), "ref": commit})
            try:
                self._sides[commit] = _with_own_functions(sides.prepare(self.bench, variant), self.config)
            except PatchError as error:
                write_text(log := self.bench.log_of(variant.name), secrets.mask(f"{error}\n"))
                self._sides[commit] = SideFault(variant.name, str(error), log)
        side = self._sides[commit]
        if isinstance(side, SideFault):
            raise side
        return side

    def _reference_for(self, bench: Bench, question: Question) -> Inspection:
        # A confirmation shares no process with the probes that chose its commit.
        known = self._reference
        if not (known and known.side.commit == question.reference and question.purpose != "confirm"):
            self._retire()
            known = self._reference = inspection.inspect(bench, self._checked_out(question.reference))
            self.bisection.software |= known.software
        return known

    def _retire(self) -> None:
        self.bench.pool.clear()
        if self._reference:
            shutil.rmtree(outputs_folder(self.bench, self._reference.side), ignore_errors=True)
        self._reference = None

    def _compare(self, bench: Bench, reference: Inspection, side: Side, question: Question) -> Comparison:
        if question.limit_pct is None:
            return _by_output(bench, reference, side)
        stages = replace(PLAIN, measure=partial(timing.measure, until=self._deadline))
        # Those of a probe that was killed or failed would be read as further ranks of the new profiles.
        shutil.rmtree(bench.run_dir / recordings_folder(side.name), ignore_errors=True)
        comparison = trial(bench, reference, side, stages, time_wrong=False)
        # A search is resumed by its probes, not by a trial's stages.
        shutil.rmtree(bench.run_dir / "stages", ignore_errors=True)
        if not (taken := comparison.measurement):
            return comparison
        # A commit may be probed again.
        samples = timing.samples_file(f"{len(self.bisection.probes) + 1}-{side.name}")
        (bench.run_dir / taken.samples).replace(bench.run_dir / samples)
        return comparison.model_copy(update={"measurement": taken.model_copy(update={"samples": samples})})


def _with_warnings(record: ProbeRecord, doubts: list[str]) -> ProbeRecord:
    # A probe from a shared or hot device is no better for being taken over on a quiet one.
    if not (known := record.comparison):
        return record
    return replace(record, comparison=known.model_copy(update={"warnings": [*known.warnings, *doubts]}))


def _with_own_functions(side: Side, config: BisectConfig) -> Side:
    # The regression may lie in a variant's own optimisation, so that too comes from the commit.
    assert side.workspace
    optimizations = [
        {**entry, "function": sides.in_checkout(side.workspace, config.source, entry["function"])}
        if entry.get("function")
        else entry
        for entry in side.optimizations
    ]
    return replace(side, optimizations=optimizations)


def _by_output(bench: Bench, reference: Inspection, side: Side) -> Comparison:
    try:
        checked = check_accuracy(bench, reference, inspection.inspect(bench, side, reference))
    finally:
        bench.pool.clear()
    return Comparison(
        variant=side.name,
        verdict="wrong" if checked.status == "failed" else "inconclusive",
        reason=checked.detail.reason,
        accuracy=checked.status,
        accuracy_detail=checked.detail,
        warnings=checked.warnings,
    )


def conclude(bisection: Bisection, commits: Commits, run_dir: Path) -> None:
    for culprit in bisection.clues.culprits:
        question = culprit.probe.question
        bisection.commits[question.commit] = commits.describe(question.commit, question.reference)
    bisection.ended = True
    findings.save(bisection, run_dir)
    logger.info("%s. %s", bisection.status, findings.reason(bisection, run_dir.name))
