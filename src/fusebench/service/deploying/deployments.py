"""Registering work pools and deployments with a Prefect server."""

import logging
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from fusebench import __version__
from fusebench.service.deploying.catalog import DeployedSchedule, Deployment
from fusebench.service.deploying.form import BLANKS, DEPLOYED, SCHEDULED, SET_FIELD, form_of
from fusebench.service.deploying.pools import DEVICE_KINDS, LOCAL, SUITES, pool_kind, pool_name

logger = logging.getLogger(__name__)

ANY_JOB = "job"

ENTRYPOINT = "fusebench.flows.deployed.job"
# The key of a form's schema that marks a duplicate, which no file deploys.
MADE_IN_UI = "x-fusebench-duplicate"
_OUR_SCHEDULES = "fusebench-"
# The key of a form's schema that holds the host and the path of its deployment file.
_FILE = "x-fusebench-file"
_ANY_JOB_FORM = {
    "type": "object",
    "title": "Parameters",
    BLANKS: {"config": ""},
    "required": ["config"],
    "properties": {
        "config": {
            "anyOf": [{"type": "string", "title": "Name"}, {"type": "object", "title": "Keys"}],
            "title": "Config",
            "description": "A preset's name, a file on the worker, or the config itself.",
            "position": 0,
        },
        "set": SET_FIELD | {"position": 1},
    },
}


def register(client: SyncPrefectClient, catalog: Sequence[Deployment], default: str) -> list[dict[str, Any]]:
    """Create or update every deployment. Jobs that name no kind of device go to the pool `default`."""
    for kind in sorted({default, *(pool_kind(deployment.config, default) for deployment in catalog)}):
        ensure_pool(client, kind)
    registered = [_register(client, deployment, default) for deployment in catalog]
    for stored in _stored_deployments(client):
        if _is_withdrawn(stored, catalog, default):
            _stop_schedules(client, stored)
    return registered


def _stored_deployments(client: SyncPrefectClient) -> Iterator[DeploymentResponse]:
    for offset in count(0, 200):
        if not (page := client.read_deployments(limit=200, offset=offset)):
            return
        yield from page


def fleet_pools(client: SyncPrefectClient) -> list[str]:
    """Name the pools on which `fusebench deploy` has registered jobs."""
    pools = {
        stored.work_pool_name
        for stored in _stored_deployments(client)
        if {DEPLOYED, MADE_IN_UI} & (stored.parameter_openapi_schema or {}).keys() == {DEPLOYED}
    }
    return [pool for pool in map(pool_name, (*DEVICE_KINDS, SUITES)) if pool in pools]


def _is_withdrawn(stored: DeploymentResponse, catalog: Sequence[Deployment], default: str) -> bool:
    schema = stored.parameter_openapi_schema or {}
    names = {(entry.flow, entry.name) for entry in catalog}
    if DEPLOYED not in schema or MADE_IN_UI in schema or (schema[DEPLOYED]["flow"], stored.name) in names:
        return False
    if default == LOCAL:
        return stored.work_pool_name == pool_name(LOCAL)
    # Many people deploy to one fleet, each from files of their own.
    host, file = schema.get(_FILE) or (None, "")
    is_gone = not Path(file).exists() or Path(file) in {entry.file for entry in catalog}
    return host == socket.gethostname() and is_gone


def _stop_schedules(client: SyncPrefectClient, stored: DeploymentResponse) -> None:
    if any(schedule.active for schedule in stored.schedules):
        logger.warning("No file deploys %s any more, so its schedules are stopped.", stored.name)
    for schedule in stored.schedules:
        if (schedule.slug or "").startswith(_OUR_SCHEDULES):
            client.delete_deployment_schedule(stored.id, schedule.id)
        elif schedule.active:
            client.update_deployment_schedule(stored.id, schedule.id, active=False)


def ensure_pool(client: SyncPrefectClient, kind: str) -> None:
    """Create the pool, with the deployment that runs any config on it. An existing one keeps its settings."""
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(
            WorkPoolCreate(name=pool_name(kind), type="process", base_job_template=template)
        )
    if kind != SUITES:
        client.create_deployment(
            client.create_flow_from_name(ANY_JOB),
            kind,
            description=f"Any config, on {pool_name(kind)}.",
            parameter_openapi_schema=_ANY_JOB_FORM,
            **_placement(kind),
        )


def _placement(kind: str) -> dict[str, Any]:
    return {
        "version": __version__,
        "entrypoint": ENTRYPOINT,
        "work_pool_name": pool_name(kind),
        "work_queue_name": "default",
        "enforce_parameter_schema": True,
    }


def _register(client: SyncPrefectClient, deployment: Deployment, default: str) -> dict[str, Any]:
    config, kind = deployment.config, pool_kind(deployment.config, default)
    if kind == SUITES and not config.get("pool"):
        config = config | {"pool": default}
    form, full_name = form_of(config), f"{deployment.flow}/{deployment.name}"
    stored = None
    with suppress(ObjectNotFound):
        stored = client.read_deployment_by_name(full_name)
    existing = stored.schedules if stored else []
    schedules = [_schedule(timer, existing) for timer in deployment.timers]
    copies = {made.slug: made.parameters for made in schedules}
    if stored and (undone := _undone_edits(stored, schedules)):
        logger.warning(
            "%s: the server's %s differed from the config and its files, which now apply. "
            "A change made in the UI lasts only until then.",
            full_name,
            ", ".join(undone),
        )
    file = deployment.file and [socket.gethostname(), str(deployment.file)]
    # Those added in the UI stay.
    schedules += [
        DeploymentScheduleCreate(
            schedule=old.schedule, active=old.active, parameters=old.parameters, slug=old.slug
        )
        for old in existing
        if not (old.slug or "").startswith(_OUR_SCHEDULES)
    ]
    client.create_deployment(
        client.create_flow_from_name(deployment.flow),
        deployment.name,
        description=config.get("description") or f"A job of the flow {deployment.flow}.",
        parameters=form.values,
        parameter_openapi_schema=form.schema | {SCHEDULED: copies, _FILE: file},
        schedules=schedules,
        **_placement(kind),
    )
    ours = zip(deployment.timers, schedules, strict=False)
    return {
        "name": full_name,
        "pool": pool_name(kind),
        "schedules": [{"name": timer.schedule.name, "active": made.active} for timer, made in ours],
    }


def _undone_edits(stored: DeploymentResponse, schedules: Sequence[DeploymentScheduleCreate]) -> list[str]:
    schema, existing = stored.parameter_openapi_schema or {}, {old.slug: old for old in stored.schedules}
    shown = form_of(schema[DEPLOYED]).values if DEPLOYED in schema else stored.parameters
    undone = [key for key, value in stored.parameters.items() if value != shown.get(key)]
    for new in schedules:
        old, copy = existing.get(new.slug), schema.get(SCHEDULED, {}).get(new.slug)
        is_same = (
            old and (old.schedule, old.active) == (new.schedule, new.active) and old.parameters in (copy, {})
        )
        if copy is not None and not is_same:
            undone.append(f"schedule {new.slug}")
    return undone


def _schedule(timer: DeployedSchedule, existing: Sequence[DeploymentSchedule]) -> DeploymentScheduleCreate:
    wanted = timer.schedule
    slug = _OUR_SCHEDULES + re.sub("[^a-z0-9-]", lambda found: f"-{ord(found[0]):x}-", wanted.name)
    if not timer.starts_active:
        # Or a user's copy of an example would take over its switch, which is off.
        slug += "-example"
    timing: CronSchedule | IntervalSchedule
    if wanted.cron:
        timing = CronSchedule(cron=wanted.cron, timezone=wanted.timezone)
    else:
        # A fixed anchor: Prefect's default is now, so that each restart would put the next run off.
        anchor = datetime(2024, 1, 1, tzinfo=ZoneInfo(wanted.timezone))
        interval = timedelta(seconds=wanted.interval_s or 0)
        timing = IntervalSchedule(interval=interval, anchor_date=anchor, timezone=wanted.timezone)
    switch = next((old.active for old in existing if old.slug == slug), timer.starts_active)
    active = switch if wanted.active is None else wanted.active
    return DeploymentScheduleCreate(schedule=timing, active=active, parameters=timer.parameters, slug=slug)
