"""The kinds of job that a config's `flow` key can name. A new flow is one entry here."""

from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fusebench import runs
from fusebench.errors import InputError
from fusebench.reports.document import Document


@dataclass(frozen=True)
class Job:
    """Each part is named as `module:attribute`, so that none is imported before it is needed."""

    config: str
    """A subclass of `JobConfig`."""
    flow: str
    """A Prefect flow: (config, out: str | None = None) -> the run folder as a string."""
    outcome: str
    """(run_dir: Path) -> Outcome, from the stored files alone."""
    reports: str
    """(run_dir: Path) -> None: writes every report from the stored files alone."""


def _job(name: str, config: str, views: str) -> Job:
    return Job(
        f"fusebench.config.{name}:{config}",
        f"fusebench.flows.{name}:{name}",
        f"fusebench.{views}:outcome",
        f"fusebench.{views}:write_reports",
    )


JOBS = {
    "benchmark": _job("benchmark", "BenchmarkConfig", "reports.benchmark"),
    "analyze": _job("analyze", "AnalyzeConfig", "reports.analyze"),
    "compare": _job("compare", "CompareConfig", "reports.compare"),
    "autofuse": _job("autofuse", "AutofuseConfig", "reports.autofuse"),
    "accuracy": _job("accuracy", "AccuracyConfig", "reports.accuracy"),
    "profile": _job("profile", "ProfileConfig", "reports.profile"),
    "kernel": _job("kernel", "KernelConfig", "reports.kernel"),
    "suite": _job("suite", "SuiteConfig", "reports.suite"),
}


@dataclass(frozen=True)
class Outcome:
    """What a run tells whoever started it."""

    summary: dict[str, Any]
    """What `--json` prints."""
    brief: Document
    """The short view, for the terminal and the Prefect artifact."""
    verdicts: list[str] = field(default_factory=list)
    """They decide the exit status. A failed accuracy check counts as `wrong`."""


def job_of(run_dir: Path) -> Job:
    flow = runs.read_result(run_dir).get("flow")
    if flow not in JOBS:
        raise InputError(f"{run_dir}: made by a flow that this version does not know ({flow}).")
    return JOBS[flow]


def outcome_of(run_dir: Path) -> Outcome:
    outcome: Outcome = resolve_name(job_of(run_dir).outcome)(run_dir)
    return outcome


def write_reports(run_dir: Path) -> None:
    resolve_name(job_of(run_dir).reports)(run_dir)
