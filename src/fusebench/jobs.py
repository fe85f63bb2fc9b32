"""The outcome and the reports of any stored run, whatever its job."""

from pathlib import Path
from typing import Protocol, cast

from fusebench import runs
from fusebench.config.jobs import JOBS
from fusebench.errors import InputError
from fusebench.history.disk import keep_within_bounds
from fusebench.reports.outcome import Outcome
from fusebench.reports.pull_request import with_slowdown_limit


class Report(Protocol):
    """A job's module in `reports` has these functions. Both work from the stored files alone."""

    def outcome(self, run_dir: Path) -> Outcome: ...

    def write_reports(self, run_dir: Path) -> None: ...


def outcome_of(run_dir: Path) -> Outcome:
    return with_slowdown_limit(_report_of(run_dir).outcome(run_dir), run_dir)


def write_reports(run_dir: Path) -> None:
    _report_of(run_dir).write_reports(run_dir)
    keep_within_bounds(run_dir)


def _report_of(run_dir: Path) -> Report:
    flow = runs.load_result(run_dir).flow
    if flow not in JOBS:
        raise InputError(f"{run_dir}: made by a flow that this version does not know ({flow}).")
    # A damaged file is refused here, even if this job's report reads no key of it.
    runs.load_result(run_dir, JOBS[flow].result)
    return cast(Report, JOBS[flow].report)
