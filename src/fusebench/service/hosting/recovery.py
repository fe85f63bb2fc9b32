"""Finding runs whose process is gone, marking them crashed, and dropping a backlog of scheduled runs."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from fusebench import jobs, runs
from fusebench.errors import FusebenchError
from fusebench.service.alerts import notify_crashed, record_run
from fusebench.service.deploying.parameters import job_name
from fusebench.service.deploying.pools import pool_name
from fusebench.service.faults import tolerated
from fusebench.service.hosting.liveness import dead_processes
from fusebench.service.tracking import end_progress, end_tasks, publish_verdict

logger = logging.getLogger(__name__)

OURS = pool_name("")
MISSED_HEARTBEATS = 12
"""Two minutes by default, so that a worker that is cut off for one keeps its run."""
_WORKER_LOST = "Its worker"
_WORKER_LABEL = "prefect.worker.name"


class Sweeper:
    """Any number may work on one server: each crash is reported by the one that first records it."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._heard: dict[str, tuple[datetime | None, float]] = {}
        """Each worker's last heartbeat, and when that was first seen on our own clock."""

    def sweep(self) -> None:
        try:
            for facts in dead_processes():
                if "worker" in facts:
                    self._end_runs_of(facts["worker"], facts["pool"], "was stopped or killed")
                else:
                    self._end_local_run(facts)
            for worker, pool in self._silent_workers():
                self._end_runs_of(worker, pool, "stopped sending heartbeats")
            self._drop_backlog()
        except Exception:
            # While the server is away, silence says nothing about a worker.
            self._heard.clear()
            raise

    def _end_local_run(self, facts: dict[str, Any]) -> None:
        run_dir, reason = Path(facts["run_dir"]), runs.KILLED
        flow_run = None
        with suppress(ObjectNotFound):
            flow_run = self._client.read_flow_run(UUID(facts["flow_run_id"]))
        state = flow_run.state if flow_run else None
        cancelled = bool(state and (state.is_cancelling() or state.is_cancelled()))
        lost = _close_folder(run_dir, cancelled)
        record_run(run_dir)
        if flow_run and lost:
            with tolerated(f"Could not show the report of {run_dir.name} in Prefect"):
                end_tasks(self._client, flow_run.id, (Cancelled if cancelled else Crashed)(message=reason))
                publish_verdict(self._client, run_dir)
        if flow_run and state and not state.is_final():
            untold = self._crash(flow_run, reason)
        else:
            untold = not (state and _is_swept(state))
        if lost and untold and not cancelled:
            notify_crashed(name=facts["name"], key=facts["flow_run_id"], reason=reason, run_dir=run_dir)

    def _end_runs_of(self, worker: str, pool: str, fate: str) -> None:
        reason = f"{_WORKER_LOST} {worker} {fate}."
        for flow_run in self._unended():
            # A cell carries the label of its suite's worker until a worker of its own pool takes it.
            is_its = flow_run.labels.get(_WORKER_LABEL) == worker and flow_run.work_pool_name in (pool, None)
            if is_its and self._crash(flow_run, reason):
                end_tasks(self._client, flow_run.id, Crashed(message=reason))
                notify_crashed(name=job_name(flow_run), key=str(flow_run.id), reason=reason)

    def _crash(self, flow_run: FlowRun, reason: str) -> bool:
        """Mark a run crashed. Return True if it is for this caller to tell of that."""
        if flow_run.state and flow_run.state.is_cancelling():
            self._client.set_flow_run_state(flow_run.id, Cancelled(message=reason), force=True)
            end_progress(self._client, flow_run.id, "cancelled")
            return False
        now = self._client.read_flow_run(flow_run.id).state
        if now and now.is_final():
            # Prefect's worker may have been quicker, and it tells nobody.
            return now.is_crashed() and not _is_swept(now)
        logger.warning("%s crashed. %s", flow_run.name, reason)
        marked: State[Any] | None = self._client.set_flow_run_state(
            flow_run.id, Crashed(message=reason)
        ).state
        end_progress(self._client, flow_run.id, "crashed")
        # Of two sweepers that got this far together, the first tells.
        states = sorted(self._client.read_flow_run_states(flow_run.id), key=lambda state: state.timestamp)
        swept = [state for state in states if _is_swept(state) and now and state.timestamp >= now.timestamp]
        return bool(marked and swept and swept[0].id == marked.id)

    def _silent_workers(self) -> Iterator[tuple[str, str]]:
        busy = {(str(run.labels.get(_WORKER_LABEL)), run.work_pool_name) for run in self._unended()}
        # Only our workers take their runs with them. One of `prefect worker start` leaves them running.
        busy = {(name, pool) for name, pool in busy if name.startswith(OURS) and pool}
        self._heard = {name: heard for name, heard in self._heard.items() if name in dict(busy)}
        for pool in {str(pool) for _, pool in busy}:
            for worker in self._client.read_workers_for_work_pool(pool):
                if (worker.name, pool) not in busy:
                    continue
                if (
                    worker.name not in self._heard
                    or self._heard[worker.name][0] != worker.last_heartbeat_time
                ):
                    self._heard[worker.name] = worker.last_heartbeat_time, time.monotonic()
                silent_s = time.monotonic() - self._heard[worker.name][1]
                if silent_s > MISSED_HEARTBEATS * (worker.heartbeat_interval_seconds or 30):
                    yield worker.name, pool

    def _drop_backlog(self) -> None:
        """Keep only the newest of a schedule's overdue runs, or a slow job would queue without end."""
        now = datetime.now(timezone.utc)
        seen = set()
        for flow_run in self._runs(
            {"state": {"type": {"any_": ["SCHEDULED"]}}, "expected_start_time": {"before_": now}}
        ):
            if not flow_run.auto_scheduled or not (flow_run.work_pool_name or "").startswith(OURS):
                continue
            by = flow_run.created_by
            # Ours keep their slug when registered again. Those from the UI may have none to tell them apart.
            slug = by.display_value if by and str(by.display_value).startswith(OURS) else None
            schedule = (flow_run.deployment_id, slug or (by.id if by else None))
            if schedule in seen and self._is_still_waiting(flow_run):
                skipped: State[Any] = Cancelled(
                    name="Skipped", message="A later run of its schedule is already due."
                )
                self._client.set_flow_run_state(flow_run.id, skipped)
            seen.add(schedule)

    def _is_still_waiting(self, flow_run: FlowRun) -> bool:
        state = self._client.read_flow_run(flow_run.id).state
        return bool(state and state.is_scheduled())

    def _unended(self) -> list[FlowRun]:
        return self._runs({"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}})

    def _runs(self, criteria: dict[str, Any]) -> list[FlowRun]:
        return self._client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(criteria), sort=FlowRunSort.EXPECTED_START_TIME_DESC
        )


def _is_swept(state: State[Any]) -> bool:
    return state.is_crashed() and (state.message or "").startswith((runs.KILLED, _WORKER_LOST))


def _close_folder(run_dir: Path, cancelled: bool) -> bool:
    """Give a dead run its final status and reports. Return False if it had recorded its own end."""
    try:
        runs.end_dead_run(run_dir, "interrupted" if cancelled else "crashed")
        # Another command, or an earlier sweep that then lost the server, may have found it first.
        if runs.load_result(run_dir).error != runs.KILLED:
            return False
    except (FusebenchError, OSError):
        return False
    with tolerated(f"No report for {run_dir}"):
        jobs.write_reports(run_dir)
    return True
