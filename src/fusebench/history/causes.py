"""Whether a shift came with other code or another environment, and the bisection that finds the commit."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fusebench.history.changes import FactChange
from fusebench.history.records import Run

Cause = Literal["code", "environment", "both", "unknown"]

_UNCOMMITTED = "source.uncommitted"


@dataclass(frozen=True)
class CommitRange:
    """The commits of a run from before a shift, and of one that shows it."""

    good: str
    bad: str
    run_id: str
    """The later run, whose config a bisection takes."""
    uncommitted: bool = False
    """One of them ran a working tree with changes, so its commit is not the whole story."""


@dataclass(frozen=True)
class BisectionSummary:
    run_id: str
    run_dir: str
    report_url: str | None
    status: str
    reason: str
    culprits: tuple[str, ...]


def code_around(before: Run, after: Run, variant: str) -> CommitRange | None:
    """Find the commits before and after a shift. A variant may follow a branch of its own."""
    good, bad = (run.facts.get(f"source.variants.{variant}") or run.commit for run in (before, after))
    uncommitted = any(_UNCOMMITTED in run.facts for run in (before, after))
    return CommitRange(good, bad, after.run_id, uncommitted) if good and bad else None


def environment_changes(changes: Sequence[FactChange]) -> list[FactChange]:
    """Keep the changes that are not of the code: the machine, its software, and the job's settings."""
    code = ("source.variants.", _UNCOMMITTED)
    return [change for change in changes if change.what != "commit" and not change.what.startswith(code)]


def cause_of(code: CommitRange | None, changes: Sequence[FactChange]) -> Cause:
    environment = bool(environment_changes(changes))
    if code and code.good != code.bad:
        return "both" if environment else "code"
    return "environment" if environment and code and not code.uncommitted else "unknown"


def bisect_command(code: CommitRange, variant: str) -> str:
    words = ["fusebench", "bisect", code.run_id, "--good", code.good, "--bad", code.bad]
    return shlex.join([*words, *[f"--variant={variant}"] * bool(variant)])


def bisected(run: Run) -> BisectionSummary:
    facts = run.facts
    culprits = tuple(facts.get("bisect.culprits", "").split())
    status, reason = facts.get("bisect.status", "inconclusive"), facts.get("bisect.reason", "")
    return BisectionSummary(run.run_id, run.run_dir, run.report_url, status, reason, culprits)
