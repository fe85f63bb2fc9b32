"""The kinds of job that a config's `flow` key can name, and the reports of each."""

from pathlib import Path
from typing import Protocol

from fusebench import runs
from fusebench.errors import InputError
from fusebench.history.disk import keep_within_bounds
from fusebench.reports import (
    accuracy,
    analyze,
    autofuse,
    benchmark,
    bisect,
    compare,
    kernel,
    profile,
    suite,
    tune,
)
from fusebench.reports.outcome import Outcome
from fusebench.reports.pull_request import with_slowdown_limit


class Views(Protocol):
    """A module of `reports`. Both functions work from the stored files alone."""

    def outcome(self, run_dir: Path) -> Outcome: ...

    def write_reports(self, run_dir: Path) -> None: ...


JOBS: dict[str, Views] = {
    "benchmark": benchmark,
    "analyze": analyze,
    "compare": compare,
    "autofuse": autofuse,
    "accuracy": accuracy,
    "profile": profile,
    "kernel": kernel,
    "suite": suite,
    "tune": tune,
    "bisect": bisect,
}


def outcome_of(run_dir: Path) -> Outcome:
    return with_slowdown_limit(_views_of(run_dir).outcome(run_dir), run_dir)


def write_reports(run_dir: Path) -> None:
    _views_of(run_dir).write_reports(run_dir)
    keep_within_bounds(run_dir)


def _views_of(run_dir: Path) -> Views:
    flow = runs.load_result(run_dir).flow
    if flow not in JOBS:
        raise InputError(f"{run_dir}: made by a flow that this version does not know ({flow}).")
    return JOBS[flow]
