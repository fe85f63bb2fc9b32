"""Making a deployed run a run of the flow that its config names.

It is no subflow, so the run that a person started is the one that shows the graph and the verdict.
"""

from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any, cast
from uuid import UUID

import prefect.runtime
from prefect import Flow, State
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun

from fusebench import runs
from fusebench.config.base import JobConfig
from fusebench.config.jobs import job_of
from fusebench.config.stored import rerun_config
from fusebench.errors import InputError
from fusebench.service.alerts import notify_crashed
from fusebench.service.deploying.deployments import ANY_JOB
from fusebench.service.deploying.form import unused_fields
from fusebench.service.deploying.parameters import config_of_run, job_name
from fusebench.service.faults import masked_errors
from fusebench.service.recording import current_run
from fusebench.service.tracking import clear_verdict, flow_like, raise_if_failed


class _Field(Parameter):
    """A keyword whose name, such as `measure.budget_s`, need not be an identifier."""

    def __init__(self, key: str) -> None:
        super().__init__("field", Parameter.KEYWORD_ONLY, annotation=Any)
        self._key = key

    @property
    def name(self) -> str:
        return self._key


def as_configured_flow(function: Callable[..., str]) -> Flow[..., Any]:
    """Make the function a flow which, in a run's own process, has the options of its config's flow."""
    flow_run = None
    if prefect.runtime.flow_run.id:
        with get_client(sync_client=True) as client:
            flow_run = client.read_flow_run(UUID(prefect.runtime.flow_run.id))
    # Prefect's engine refuses any parameter that a signature does not name, even with **fields, and it
    # merges parameters only at the top level. So each dotted field has to be in the signature.
    own = {name: part for name, part in signature(function).parameters.items() if name != "fields"}
    fields = [_Field(key) for key in (flow_run.parameters if flow_run else ()) if key not in own]
    function.__signature__ = Signature([*own.values(), *fields])  # type: ignore[attr-defined]
    real = (flow_run and _flow_of(flow_run)) or Flow(function, ANY_JOB, validate_parameters=False)
    return flow_like(real, function).with_options(on_crashed=[after_death], on_cancellation=[after_death])


def after_death(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Run the real flow's last hooks. A worker loads the entry point once for all runs, and calls this."""
    if state.is_crashed():
        notify_crashed(job_name(flow_run), str(flow_run.id), state.message or "Its process died.")
    if real := _flow_of(flow_run):
        for hook in real.on_crashed_hooks if state.is_crashed() else real.on_cancellation_hooks:
            hook(real, flow_run, state)


def _flow_of(flow_run: FlowRun) -> Flow[..., Any] | None:
    """Find a run's flow, or None for a faulty config, which the run itself reports."""
    with suppress(InputError):
        return cast(Flow[..., Any], job_of(config_of_run(flow_run, check_files=False)).flow)
    return None


def run_configured() -> str:
    client, flow_run = current_run()
    paused = _paused_folder(client, flow_run)
    if paused and runs.load_result(paused).status == "finished":
        raise_if_failed(paused)
        return str(paused)
    with runs.started_runs() as started, masked_errors():
        try:
            clear_verdict(client, flow_run)
            config = config_of_run(flow_run)
            _list_what_runs(client, flow_run, config)
            if paused:
                # A job that cannot be resumed starts again.
                with suppress(InputError):
                    config = rerun_config(paused, resume=True)
            return str(job_of(config).flow.fn(config, None))
        except InputError as error:
            # With no folder, nothing else would tell anyone that a nightly run is broken.
            if not started:
                key = f"{flow_run.id}:{flow_run.run_count}"
                notify_crashed(job_name(flow_run), key, f"It could not start. {error}", kind="failed")
            raise


def _list_what_runs(client: SyncPrefectClient, flow_run: FlowRun, config: JobConfig) -> None:
    if unused := unused_fields(flow_run.parameters, config):
        used = {key: value for key, value in flow_run.parameters.items() if key not in unused}
        client.update_flow_run(flow_run.id, parameters=used)


def _paused_folder(client: SyncPrefectClient, flow_run: FlowRun) -> Path | None:
    """Find where this run had got to, if it is being resumed on the machine where it was paused."""
    states = sorted(client.read_flow_run_states(flow_run.id), key=lambda state: state.timestamp)
    stops = [
        state for state in states if state.is_paused() or state.is_final() or state.name == "AwaitingRetry"
    ]
    if stops and stops[-1].is_paused():
        for run_dir in sorted(runs.home().glob("runs/*"), reverse=True):
            with suppress(InputError):
                if runs.load_result(run_dir).flow_run_id == str(flow_run.id):
                    return run_dir
    return None
