"""A deployed run's config, from its parameters."""

from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse

from fusebench.config.base import JobConfig
from fusebench.config.loading import load_config
from fusebench.config.schedule import as_overrides, dotted
from fusebench.errors import InputError
from fusebench.service.deploying.form import BLANKS, DEPLOYED, SCHEDULED, pasted, submitted_config


def config_of_run(run: FlowRun, *, check_files: bool = True) -> JobConfig:
    fields, deployed = dict(run.parameters), None
    if run.deployment_id:
        with get_client(sync_client=True) as client:
            deployment = client.read_deployment(run.deployment_id)
        schema = deployment.parameter_openapi_schema or {}
        deployed, blanks = schema.get(DEPLOYED), schema.get(BLANKS, {}).items()
        fields = {key: value for key, value in fields.items() if (key, value) not in blanks}
        fields |= _lost_parameters(run, deployment)
    config, overrides = pasted(fields.pop("config", None)), pasted(fields.pop("set", None) or [])
    try:
        if isinstance(config, str):
            overrides = [*as_overrides(dotted(fields)), *overrides]
            return load_config(config, overrides, check_files=check_files)
        if deployed:
            overrides = [*as_overrides(dotted(config or {})), *overrides]
        elif not config:
            raise InputError("config: give a preset's name, a file on the worker, or a config's keys.")
        return submitted_config(deployed or config, fields, overrides, check_files=check_files)
    except InputError as error:
        # The form has no such flag.
        raise InputError(str(error).replace("--set ", "")) from None


def _lost_parameters(run: FlowRun, deployment: DeploymentResponse) -> dict[str, Any]:
    """Return the schedule's parameters if the run got none. Prefect 3.8 erases them when it is switched."""
    if not (run.auto_scheduled and run.created_by) or run.parameters != deployment.parameters:
        return {}
    copies = (deployment.parameter_openapi_schema or {}).get(SCHEDULED, {})
    return dict(copies.get(run.created_by.display_value, {}))


def job_name(run: FlowRun) -> str:
    config = run.parameters.get("config")
    given = config if isinstance(config, dict) else run.parameters
    return str(given.get("name") or config or run.name)
