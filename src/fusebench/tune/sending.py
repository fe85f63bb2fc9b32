"""What goes to another worker for one trial, and what its answer means here."""

import math
from dataclasses import replace

from fusebench.config.space import Space
from fusebench.config.tune import TuneConfig
from fusebench.result import TrialRecord
from fusebench.tune.screening import TrialRequest
from fusebench.tune.space import labels_of
from fusebench.tune.state import TrialResult


def config_for(config: TuneConfig, request: TrialRequest) -> TuneConfig:
    """Return a search with one candidate, at this run's commit, which confirms nothing."""
    # Its baseline loads within the budget too, and a trial that is cut short there is no hang.
    own: dict[str, object] = {"only": [], "threads": [], "devices": [], "pool": None, "confirm": False}
    if config.tune.space:
        own["space"] = Space()
    tune = config.tune.model_copy(update=own | {"budget_s": 5 * request.limit_s})
    source = config.source and config.source.model_copy(
        update={"ref": request.side.commit or config.source.ref}
    )
    changes = {"variants": [request.side.variant], "tune": tune, "source": source, "device": config.tune.pool}
    return config.model_copy(
        update=changes | {"name": f"{config.name[:90]} trial", "resume": False, "earlier_run": None}
    )


def result_from(request: TrialRequest, record: TrialRecord, cost_s: float) -> TrialResult:
    found = TrialResult(
        labels_of(request.candidate),
        record.outcome,
        cost_s,
        reason=record.reason,
        relative_l2=record.relative_l2,
        peak_memory_bytes=record.peak_memory_bytes,
        proofs=record.proofs,
    )
    if record.improvement_pct is None:
        return found
    left = 1 - record.improvement_pct / 100
    error = (record.margin_pct or 0) / 200 / left
    return replace(found, outcome="timed", log_ratio=math.log(left), variance=error**2)
