"""Deleting the traces of old runs. Results, samples, logs, tables and reports are never touched."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from fusebench import runs
from fusebench.config.history import Retention
from fusebench.errors import InputError
from fusebench.history.disk import delete_traces
from fusebench.history.records import Run, utc_text
from fusebench.history.shifts import evidence_runs
from fusebench.history.store import Filter, Store


@dataclass(frozen=True)
class PruneResult:
    runs: int
    freed_bytes: int


def prune(store: Store, rule: Retention, name: str | None = None) -> PruneResult:
    """Apply the rule to the folders that this machine can reach, sparing an open regression's evidence."""
    cutoff = utc_text(datetime.now(timezone.utc) - timedelta(days=rule.traces_days))
    evidence = evidence_runs(store, name)
    seen: Counter[str] = Counter()
    freed = []
    for run in store.runs(Filter(name=name)):
        seen[run.name] += 1
        old = run.started_at < cutoff and seen[run.name] > rule.keep_newest
        if old and run.status != "running" and run.run_id not in evidence and _is_here(run):
            freed.append(delete_traces(Path(run.run_dir)))
    return PruneResult(sum(size > 0 for size in freed), sum(freed))


def _is_here(run: Run) -> bool:
    """Ask the folder itself whether it holds this run, since the index may be shared or stale."""
    try:
        return runs.read_result(Path(run.run_dir)).get("run_id") == run.run_id
    except InputError:
        return False
