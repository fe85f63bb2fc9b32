"""The start and the end of any flow's run."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound, Pause
from prefect.states import Cancelled

from fusebench import jobs, runs
from fusebench.config.base import JobConfig
from fusebench.config.inputs import keep_inputs
from fusebench.config.validation import check_files
from fusebench.files import plain
from fusebench.service import tracking
from fusebench.service.alerts import notify_crashed, record_run
from fusebench.service.faults import masked_errors, tolerated
from fusebench.service.hosting.liveness import marked_alive

logger = logging.getLogger(__name__)

_LOOK_EVERY_S = 5


@contextmanager
def recorded_run(
    report_task: Callable[[Path], object],
    flow: str,
    config: JobConfig,
    out: str | None,
    then: Callable[[Path], object] | None = None,
) -> Iterator[Path]:
    """Yield a new run folder; when the block ends, however it ends, record how, report and publish.

    `then` follows the reports of a run that finished. Last, a `failed` verdict raises FailedVerdict.
    """
    client, flow_run = current_run()
    with masked_errors(), tracking.live_view(client, flow_run.id) as view:
        check_files(config)
        tracking.label_run(client, flow_run, config.name)
        run_dir = runs.start_run(flow, config.name, config, out)
        with marked_alive({"run_dir": str(run_dir), "name": config.name, "flow_run_id": str(flow_run.id)}):
            logger.info("Run folder: %s", run_dir)
            try:
                runs.update_result(run_dir, flow_run_id=str(flow_run.id))
                runs.update_result(run_dir, report_url=tracking.report_url(client, run_dir))
                keep_inputs([plain(config)], run_dir)
                with _stopped_if_deleted(client, flow_run):
                    yield run_dir
            except BaseException as error:
                with tolerated("Could not record how the run ended"):
                    _record_stop(run_dir, error)
                raise
            runs.finish_run(run_dir)
            try:
                report_task(run_dir)
            except Pause:
                # Nothing is left to put off, but Prefect starts no task in a paused run.
                if not (run_dir / runs.HTML).exists():
                    report(run_dir)
            view.finish()
        if then:
            then(run_dir)
        if flow_run.deployment_id and flow_run.parent_task_run_id:
            tracking.answer_suite(run_dir)
    tracking.raise_if_failed(run_dir)


def current_run() -> tuple[SyncPrefectClient, FlowRun]:
    context = FlowRunContext.get()
    assert context and context.flow_run and isinstance(context.client, SyncPrefectClient), "not in a flow"
    return context.client, context.flow_run


def report(run_dir: Path) -> None:
    # The run's own client, which waits for a server that it has once reached. A new one gives up at once.
    client, flow_run = current_run()
    try:
        jobs.write_reports(run_dir)
        if flow_run.deployment_id and runs.load_result(run_dir).status == "finished":
            # A worker that is cut off from the server is cut off from the shared history too.
            with suppress(httpx.HTTPError):
                client.hello()
    finally:
        record_run(run_dir)
    with tolerated("Could not show the verdict in Prefect"):
        tracking.publish_verdict(client, run_dir)


def _record_stop(run_dir: Path, error: BaseException) -> None:
    if isinstance(error, Exception):
        runs.finish_run(run_dir, "failed", str(error) or type(error).__name__)
    elif isinstance(error, asyncio.CancelledError):
        runs.finish_run(run_dir, "failed", "It reached its time limit.")
    elif isinstance(error, Pause):
        runs.finish_run(run_dir, "interrupted", "Paused. It goes on in a new folder when it is resumed.")
    else:
        runs.finish_run(run_dir, "interrupted", "Cancelled or interrupted.")
        report(run_dir)
        with suppress(ObjectNotFound):
            _after_signal(run_dir)
        return
    report(run_dir)


def _after_signal(run_dir: Path) -> None:
    client, flow_run = current_run()
    state = client.read_flow_run(flow_run.id).state
    if state and (state.is_cancelling() or state.is_cancelled()):
        tracking.end_tasks(client, flow_run.id, Cancelled(message="Its run was cancelled."))
    elif flow_run.deployment_id:
        # Nobody watches a deployed run, so one that a shutdown ended must not pass in silence.
        name = runs.load_result(run_dir).name
        notify_crashed(name=name, key=str(flow_run.id), reason="A signal stopped it.", run_dir=run_dir)


@contextmanager
def _stopped_if_deleted(client: SyncPrefectClient, flow_run: FlowRun) -> Iterator[None]:
    """Prefect lets a deleted run go on, where nobody can cancel it and it keeps its worker's only place."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_LOOK_EVERY_S):
            if _is_deleted(client, flow_run.id) and not ended.is_set():
                logger.warning("The run was deleted in Prefect. Stopping.")
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if flow_run.deployment_id:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _is_deleted(client: SyncPrefectClient, flow_run_id: UUID) -> bool:
    with suppress(httpx.HTTPError):
        try:
            client.read_flow_run(flow_run_id)
        except ObjectNotFound:
            # A proxy may also answer 404, for a server that is away.
            return client.hello().is_success
    return False
