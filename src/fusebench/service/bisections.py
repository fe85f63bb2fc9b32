"""Starting the bisection of a regression that a deployed run has revealed."""

import logging
from pathlib import Path
from uuid import UUID

from prefect.client.orchestration import get_client

from fusebench import runs
from fusebench.bisect.configs import config_of_run
from fusebench.config.loading import override_of
from fusebench.config.stored import without_secrets
from fusebench.files import read_json
from fusebench.history.alerts import Alert
from fusebench.service.deploying.pools import pool_name
from fusebench.service.remote_runs import submit

logger = logging.getLogger(__name__)


def start_bisection(alert: Alert, run_dir: Path) -> None:
    """Queue a bisection on the run's own pool, once for each shift, if the run's config asks for that."""
    wanted = (alert.shift or {}).get("bisect") if alert.kind == "regression" else None
    if not (wanted and (read_json(run_dir / runs.CONFIG).get("bisect") or {}).get("on_regression")):
        return
    if not (flow_run_id := runs.load_result(run_dir).flow_run_id):
        return
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(flow_run_id))
        if not flow_run.deployment_id and flow_run.parent_task_run_id:
            # A suite's cell, which ran in the suite's own process.
            suite_id = client.read_task_run(flow_run.parent_task_run_id).flow_run_id
            flow_run = client.read_flow_run(suite_id) if suite_id else flow_run
        if not flow_run.deployment_id:
            return
    settings = {key: wanted[key] for key in ("good", "bad", "variant")} | {"find": "slower"}
    config = config_of_run(run_dir, [override_of(f"bisect.{key}", value) for key, value in settings.items()])
    name = f"bisect {wanted['good'][:10]}..{wanted['bad'][:10]}"
    submit(
        without_secrets(config, "the bisection's config"),
        str(flow_run.work_pool_name).removeprefix(pool_name("")),
        name,
        as_subflow=False,
        idempotency_key=alert.alert_id,
        work_queue_name=flow_run.work_queue_name,
        job_variables=flow_run.job_variables,
    )
    logger.info("Its bisection is queued as the run '%s'.", name)
