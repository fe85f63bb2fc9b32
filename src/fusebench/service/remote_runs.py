"""Sending a config to a pool's workers and waiting for its result: for cells, trials and bisections."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import ArtifactSort
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling

from fusebench.errors import FusebenchError
from fusebench.service.deploying.deployments import ANY_JOB
from fusebench.service.deploying.form import portable
from fusebench.service.tracking import CELL_RESULT
from fusebench.suite.matrix import CellStatus

logger = logging.getLogger(__name__)

_POLL_S = 1.5


@dataclass(frozen=True)
class Update:
    """A remote run's new status."""

    flow_run_id: UUID
    status: CellStatus
    error: str | None = None
    result: dict[str, Any] | None = None
    """What a finished run answered."""


def submit(config: object, kind: str, name: str, **options: Any) -> UUID:
    """Queue a config on the pool of this kind. `options` go to Prefect's `run_deployment`."""
    deployment = f"{ANY_JOB}/{kind}"
    try:
        flow_run = run_deployment(
            deployment, parameters={"config": portable(config)}, flow_run_name=name, timeout=0, **options
        )
    except ObjectNotFound:
        raise FusebenchError(
            f"There is no deployment {deployment}. `fusebench serve` registers it."
        ) from None
    assert isinstance(flow_run, FlowRun)
    return flow_run.id


class RemoteRuns:
    """The runs that one caller is waiting for."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._pending: dict[UUID, CellStatus] = {}

    def submit(self, config: object, kind: str, name: str) -> UUID:
        flow_run_id = submit(config, kind, name)
        self._pending[flow_run_id] = "waiting"
        return flow_run_id

    def adopt(self, flow_run_id: UUID) -> bool:
        """Wait for a run that an earlier caller sent, if it has finished or still might."""
        with suppress(ObjectNotFound):
            state = self._client.read_flow_run(flow_run_id).state
            if state and (state.is_completed() or not (state.is_final() or state.is_cancelling())):
                self._pending[flow_run_id] = "waiting"
        return flow_run_id in self._pending

    def updates(self, idle_s: float, until_s: float = math.inf) -> Iterator[Update]:
        """Yield each change until all runs have ended, also those that are submitted meanwhile.

        Runs are given up when none has been running for `idle_s`, or at the monotonic time `until_s`.
        """
        active_s = time.monotonic()
        while self._pending:
            time.sleep(_POLL_S)
            try:
                changes = self._read_changes()
            except httpx.HTTPError as error:
                logger.warning("The Prefect server does not answer (%s). Trying again.", type(error).__name__)
                changes = []
            for update in changes:
                self._pending[update.flow_run_id] = update.status
                if update.status not in ("waiting", "running"):
                    del self._pending[update.flow_run_id]
                yield update
            if changes or "running" in self._pending.values():
                active_s = time.monotonic()
            if time.monotonic() > until_s:
                yield from self.cancel("Its time was up.")
            elif time.monotonic() - active_s > idle_s:
                yield from self.cancel(f"No worker took it within {idle_s:g} s.")

    def cancel(self, reason: str) -> list[Update]:
        cancelled, self._pending = self._pending, {}
        with suppress(httpx.HTTPError):
            for flow_run in self._read(cancelled).values():
                if flow_run.state and not flow_run.state.is_final():
                    self._client.set_flow_run_state(flow_run.id, Cancelling(message=reason))
        return [Update(flow_run_id, "cancelled", reason) for flow_run_id in cancelled]

    def _read(self, wanted: Mapping[UUID, object]) -> dict[UUID, FlowRun]:
        # The server returns at most 200 at a time.
        ids = list(wanted)
        pages = [FlowRunFilter(id=FlowRunFilterId(any_=ids[at : at + 100])) for at in range(0, len(ids), 100)]
        return {run.id: run for page in pages for run in self._client.read_flow_runs(flow_run_filter=page)}

    def _read_changes(self) -> list[Update]:
        found = self._read(self._pending)
        updates = [self._update_of(flow_run_id, found.get(flow_run_id)) for flow_run_id in self._pending]
        return [update for update in updates if update.status != self._pending[update.flow_run_id]]

    def _update_of(self, flow_run_id: UUID, flow_run: FlowRun | None) -> Update:
        if not (flow_run and (state := flow_run.state)):
            return Update(flow_run_id, "cancelled", "Its run was deleted.")
        if not state.is_final():
            return Update(flow_run_id, "waiting" if state.is_scheduled() else "running")
        of_run = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}})
        for artifact in self._client.read_artifacts(artifact_filter=of_run, sort=ArtifactSort.CREATED_DESC):
            if artifact.description == CELL_RESULT:
                return Update(flow_run_id, "finished", result=json.loads(str(artifact.data))[0])
        error = state.message or f"Its run ended as {state.name}."
        if state.is_crashed():
            return Update(flow_run_id, "crashed", error)
        return Update(flow_run_id, "cancelled" if state.is_cancelled() else "failed", error)


@contextmanager
def remote_runs() -> Iterator[RemoteRuns]:
    """Yield a set of remote runs. Those that have not ended with the block are cancelled."""
    with get_client(sync_client=True) as client:
        waiting = RemoteRuns(client)
        try:
            yield waiting
        finally:
            waiting.cancel("The run that sent it was stopped.")
