"""What a run shows in Prefect's UI: its name, logs and progress, its verdict, and links to its reports."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urljoin
from uuid import UUID

import httpx
from prefect import Flow, State
from prefect.artifacts import create_progress_artifact, create_table_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import Artifact, FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogHandler
from prefect.settings import get_current_settings
from prefect.variables import Variable

from fusebench import jobs, runs
from fusebench.config.base import JobConfig
from fusebench.errors import FusebenchError
from fusebench.history.records import digest
from fusebench.render.document import printable
from fusebench.render.markdown import escape, to_markdown
from fusebench.result import VERDICTS, ProfileResult
from fusebench.secrets import mask, storable_config
from fusebench.service.faults import tolerated
from fusebench.service.hosting import report_store
from fusebench.service.hosting.access import auth_header
from fusebench.suite.matrix import cell_result

logger = logging.getLogger(__name__)

CELL_RESULT = "Result for the suite"
_REPORTS_VARIABLE = "fusebench_reports"
_REPORT_LINK = re.compile(rf"(?<=\]\()https?://[^)\s]*?(?={report_store.PREFIX}/\d{{8}}-\d{{6}}-)")
_PROGRESS_EVERY_S = 2
_NO_RECIPE = "no_recipe"


class FailedVerdict(FusebenchError):
    """Ends a run as Failed in Prefect. Its result and reports are complete."""


def raise_if_failed(run_dir: Path) -> None:
    verdicts = jobs.outcome_of(run_dir).verdicts
    if failed := verdicts.count("failed"):
        trials = [trial for trial in runs.load_result(run_dir).comparisons if trial.verdict == "failed"]
        causes = [f"{trial.variant}: {trial.reason[:300]}" for trial in trials[:3]]
        raise FailedVerdict(" ".join([f"{failed} of {len(verdicts)} failed.", *causes, "See its artifact."]))


def flow_like(model: Flow[..., Any], function: Callable[..., Any]) -> Flow[..., Any]:
    """Make a flow of `function` with the name, retries, time limit and hooks of `model`."""
    return Flow(
        function,
        name=model.name,
        version=model.version,
        description=model.description,
        retries=model.retries,
        retry_delay_seconds=model.retry_delay_seconds,
        timeout_seconds=model.timeout_seconds,
        task_runner=model.task_runner,
        validate_parameters=False,
        on_running=model.on_running_hooks,
        on_completion=model.on_completion_hooks,
        on_failure=model.on_failure_hooks,
        on_cancellation=model.on_cancellation_hooks,
        on_crashed=model.on_crashed_hooks,
    )


def folder_of(flow: Flow[..., Any], job: JobConfig, out: str | None) -> Path:
    """Call a flow, and return the folder of a run that finished, whatever its state in Prefect."""

    def run(config: object, out: str | None) -> object:
        """Prefect stores a flow's parameters, so `config` is only a copy of the job without its secrets."""
        return flow.fn(job, out)

    with runs.started_runs() as started:
        try:
            flow_like(flow, run)(storable_config(job), out)
        except FailedVerdict:
            pass
        except (httpx.HTTPError, ObjectNotFound) as error:
            if not started or runs.load_result(started[0]).status != "finished":
                raise
            logger.warning("The run finished, but Prefect did not record that (%s).", type(error).__name__)
    return started[0]


def client_auth() -> str | None:
    secret = get_current_settings().api.auth_string
    return secret.get_secret_value() if secret else None


def without_verdicts(tags: Iterable[str]) -> list[str]:
    return sorted(set(tags).difference(VERDICTS, [_NO_RECIPE]))


def clear_verdict(client: SyncPrefectClient, flow_run: FlowRun) -> None:
    """Remove the tags and artifacts that a copy or a retry has from an earlier attempt."""
    if (tags := without_verdicts(flow_run.tags)) != sorted(flow_run.tags):
        client.update_flow_run(flow_run.id, tags=tags)
    for artifact in _artifacts(client, flow_run.id):
        client.delete_artifact(artifact.id)


def _artifacts(client: SyncPrefectClient, flow_run_id: UUID) -> list[Artifact]:
    of_run = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}})
    return client.read_artifacts(artifact_filter=of_run)


def end_progress(client: SyncPrefectClient, flow_run_id: UUID, status: str) -> None:
    """Leave the bar of a run that did not finish where it is, with how the run ended."""
    for artifact in _artifacts(client, flow_run_id):
        if artifact.type == "progress":
            client.update_artifact(artifact.id, ArtifactUpdate(description=status.capitalize()))


def label_run(client: SyncPrefectClient, flow_run: FlowRun, name: str) -> None:
    """Name a run after its job. A name that a person may have typed is kept, after the job's."""
    if flow_run.parent_task_run_id:
        client.set_flow_run_name(flow_run.id, name)
    elif flow_run.auto_scheduled or not flow_run.deployment_id:
        client.set_flow_run_name(flow_run.id, f"{name} {datetime.now():%Y-%m-%d %H:%M}")
    elif flow_run.name.partition(": ")[0] != name:
        client.set_flow_run_name(flow_run.id, f"{name}: {flow_run.name}")


class LiveView(APILogHandler):
    """Sends our log records to one flow run. A record's `progress`, from 0 to 1, moves the run's bar."""

    def __init__(self, client: SyncPrefectClient, flow_run_id: UUID) -> None:
        super().__init__(logging.INFO)
        self._client = client
        self._flow_run_id = flow_run_id
        self._bar = UUID(str(create_progress_artifact(0.0, description="Starting")))
        self._moved_at = 0.0
        self._mover: threading.Thread | None = None
        self._context = copy_context()

    def format(self, record: logging.LogRecord) -> str:
        return printable(mask(super().format(record)))

    def emit(self, record: logging.LogRecord) -> None:
        # Set here because a thread that the library starts has neither our run nor our settings.
        record.flow_run_id = self._flow_run_id
        self._context.copy().run(super().emit, record)
        progress = getattr(record, "progress", None)
        is_free = not (self._mover and self._mover.is_alive())
        if progress is not None and is_free and time.monotonic() - self._moved_at > _PROGRESS_EVERY_S:
            self._moved_at = time.monotonic()
            # In a thread, so that the job goes on while the server is out of reach.
            work = [self._move_bar, progress, mask(record.getMessage())]
            self._mover = threading.Thread(target=self._context.copy().run, args=work, daemon=True)
            self._mover.start()

    def finish(self) -> None:
        if self._mover:
            self._mover.join()
        self._move_bar(1, "Finished")

    def _move_bar(self, fraction: float, text: str) -> None:
        update = ArtifactUpdate(data=round(100.0 * min(max(fraction, 0), 1), 1), description=escape(text))
        with suppress(httpx.HTTPError):
            self._client.update_artifact(self._bar, update)


@contextmanager
def live_view(client: SyncPrefectClient, flow_run_id: UUID) -> Iterator[LiveView]:
    ours = logging.getLogger("fusebench")
    if ours.level == logging.NOTSET:
        ours.setLevel(logging.INFO)
    # A suite's cell logs to its own run, not to the suite's as well.
    outer = [handler for handler in ours.handlers if isinstance(handler, LiveView)]
    view = LiveView(client, flow_run_id)
    ours.handlers = [*(handler for handler in ours.handlers if handler not in outer), view]
    try:
        yield view
    finally:
        ours.handlers = [*(handler for handler in ours.handlers if handler is not view), *outer]


def announce_reports(client: SyncPrefectClient, url: str, beside_api: bool) -> None:
    """Tell runs where their reports go. If that has changed, the links of earlier runs follow."""
    if _report_server(client)[0] not in (None, url):
        verdicts = ArtifactFilter.model_validate({"key": {"like_": "verdict"}})
        for offset in count(0, 200):
            page = client.read_artifacts(artifact_filter=verdicts, limit=200, offset=offset)
            for artifact in page:
                if (moved := _REPORT_LINK.sub(lambda _: url, str(artifact.data))) != str(artifact.data):
                    client.update_artifact(artifact.id, ArtifactUpdate(data=moved))
            if not page:
                break
    Variable.set(_REPORTS_VARIABLE, {"url": url, "beside_api": beside_api}, overwrite=True)


def _report_server(client: SyncPrefectClient) -> tuple[str, str] | tuple[None, None]:
    """Return the address for links and the address for uploads, as `fusebench serve` last announced them."""
    variable = client.read_variable_by_name(_REPORTS_VARIABLE)
    if variable is None or not isinstance(variable.value, dict):
        return None, None
    # A worker may know the server by another name than browsers do.
    url, api_root = str(variable.value["url"]), urljoin(str(client.api_url).rstrip("/"), ".").rstrip("/")
    return url, api_root if variable.value.get("beside_api") else url


def report_url(client: SyncPrefectClient, run_dir: Path) -> str | None:
    url, _ = _report_server(client)
    return url and report_store.link(url, run_dir.name, runs.HTML)


def publish_verdict(client: SyncPrefectClient, run_dir: Path) -> None:
    """Upload the reports, and give the run its artifact and its tags."""
    outcome, result = jobs.outcome_of(run_dir), runs.load_result(run_dir)
    url, upload_url = _report_server(client)
    served = None
    with tolerated("Could not send the reports to the server"):
        if upload_url:
            try:
                report_store.upload(run_dir, upload_url, auth_header(client_auth()))
            except httpx.TransportError:
                # Prefect's client waits for a server that is out of reach.
                client.hello()
                report_store.upload(run_dir, upload_url, auth_header(client_auth()))
            served = url

    def link(label: str, name: str | None) -> str:
        return f"[{label}]({report_store.link(served, run_dir.name, name)})" if served and name else ""

    links = [
        link(report_store.VIEWS[path.suffix] + f" {escape(path.name)}" * (path.stem != "report"), path.name)
        for path in report_store.views(run_dir)
    ] + [link("Log", runs.load_result(run_dir, ProfileResult).log)]
    failures = [
        f"**{escape(trial.variant)}** failed in the stage **{trial.failed_stage}**. "
        + link("Its log", trial.log)
        for trial in result.comparisons
        if trial.failed_stage and trial.verdict == "failed"
    ]
    title, _, body = to_markdown(outcome.brief).partition("\n")
    where = f"Run {escape(run_dir.name)} on {escape(result.host)}"
    verdicts, flow_run = sorted(set(outcome.verdicts)), client.read_flow_run(UUID(str(result.flow_run_id)))
    artifact = ArtifactCreate(
        type="markdown",
        key=_key(result.name),
        description=escape(", ".join(verdicts) or result.status),
        data="\n\n".join([title, " · ".join(filter(None, links)), *failures, body, where]),
        flow_run_id=flow_run.id,
    )
    client.create_artifact(artifact)
    if result.status != "finished":
        end_progress(client, flow_run.id, result.status)
    elif result.flow == "tune" and not outcome.summary["recipe"]:
        verdicts.append(_NO_RECIPE)
    if verdicts:
        client.update_flow_run(flow_run.id, tags=sorted({*flow_run.tags, *verdicts}))


def answer_suite(run_dir: Path) -> None:
    """Send a cell's result to its suite through the server, since the suite may be on another machine."""
    create_table_artifact([cell_result(run_dir, jobs.outcome_of(run_dir).summary)], description=CELL_RESULT)


def end_tasks(client: SyncPrefectClient, flow_run_id: UUID, state: State[Any]) -> None:
    """Prefect leaves the task of a killed run Running, and calls that of a cancelled run Crashed."""
    for task_run in client.read_task_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}}),
        task_run_filter=TaskRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "CRASHED"]}}}),
    ):
        client.set_task_run_state(task_run.id, state, force=True)


def _key(name: str) -> str:
    """Artifacts with one key form a series in the UI. Keys take only lower case, digits and dashes."""
    distinct = name if name.isascii() else f"{name}-{digest(name)[:8]}"
    return re.sub("[^a-z0-9]+", "-", f"{distinct}-verdict".lower()).strip("-")
