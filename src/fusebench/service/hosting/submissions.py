"""Checking, inside the server, a run or a deployment that Prefect would take although it is not as meant."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusebench.secrets import storable_config
from fusebench.service.deploying.deployments import ENTRYPOINT, MADE_IN_UI
from fusebench.service.deploying.form import BLANKS
from fusebench.service.deploying.pools import pool_name
from fusebench.service.hosting.access import has_password
from fusebench.service.tracking import without_verdicts

_SUBMIT = "/create_flow_run"
_WRITES = re.compile(r"/api/(deployments/([^/]+(/create_flow_run|/schedules(/[^/]+)?)?)?|flow_runs/[^/]+)")


def checking_submissions(app: ASGIApp, auth: str) -> ASGIApp:
    async def checking(scope: Scope, receive: Receive, send: Send) -> None:
        is_write = scope.get("method") in ("POST", "PATCH") and _WRITES.fullmatch(scope["path"])
        request = Request(scope, receive) if is_write else None
        if request is None or not has_password(request.headers.get("Authorization"), auth):
            await app(scope, receive, send)
            return
        body, refusal = await request.body(), None
        # Prefect has its own answer to a malformed request.
        with suppress(ValueError, AttributeError, TypeError):
            data = json.loads(body)
            refusal = _typed_secret(data)
            if scope["path"].endswith(_SUBMIT):
                refusal = refusal or await _empty_field(app, request, data)
                body = json.dumps(data | {"tags": without_verdicts(data.get("tags") or ())}).encode()
            elif scope["path"] == "/api/deployments/":
                body = json.dumps(_runnable(data)).encode()
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await (JSONResponse({"detail": refusal}, 409) if refusal else app)(scope, replay, send)

    return checking


def _runnable(deployment: dict[str, Any]) -> dict[str, Any]:
    """Give a duplicate of one of our deployments the entry point that the UI leaves out."""
    if deployment.get("entrypoint") or not str(deployment.get("work_pool_name")).startswith(pool_name("")):
        return deployment
    schema = (deployment.get("parameter_openapi_schema") or {}) | {MADE_IN_UI: True}
    return deployment | {"entrypoint": ENTRYPOINT, "parameter_openapi_schema": schema}


def _settings(parameters: dict[str, Any]) -> list[tuple[str, Any]]:
    changes = [str(change).partition("=") for change in parameters.get("set") or ()]
    return [*parameters.items(), *((key, value) for key, _, value in changes)]


def _typed_values(data: Any) -> Iterator[tuple[str, Any]]:
    """Yield what was typed into a run, a deployment or a list of schedules."""
    for part in data if isinstance(data, list) else [data, *(data.get("schedules") or ())]:
        yield from _settings(part.get("parameters") or {})
        yield from (part.get("job_variables") or {}).items()


def _typed_secret(data: Any) -> str | None:
    for key, value in _typed_values(data):
        setting = {key.rpartition(".")[2]: value}
        if storable_config(setting) != setting:
            return f"{key}: this secret would be stored. Write ${{NAME}}, and export NAME on the worker."
    return None


async def _empty_field(app: ASGIApp, request: Request, run: dict[str, Any]) -> str | None:
    parameters = run.get("parameters") or {}
    login = {"Authorization": request.headers["Authorization"]}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), headers=login) as client:
        deployment = (await client.get(str(request.url).partition(_SUBMIT)[0])).json()
    schema = deployment.get("parameter_openapi_schema") or {}
    blanks, stored = schema.get(BLANKS, {}), deployment.get("parameters") or {}
    given = {key for key, value in _settings(stored | parameters) if value not in ("", [], {}, None)}
    if empty := [key for key in blanks if not _is_among(key, given)]:
        return f"{', '.join(empty)}: give a value."
    # Only the UI's form sends every field. It leaves out an emptied one, which Prefect fills in again.
    is_form = "origin" in request.headers and "empirical_policy" in run
    filled = [key for key in schema.get("required", ()) if key not in blanks or stored.get(key)]
    if is_form and (empty := [key for key in filled if key not in parameters]):
        return f"{', '.join(empty)}: give a value. To unset one, keep it and add KEY=null under 'set'."
    return None


def _is_among(key: str, given: set[str]) -> bool:
    """Say whether a key is given: itself, within a section or a whole config, or by parts of its own."""
    paths = [f"{name.strip()}." for name in given]
    return "config" in given or any(
        f"{key}.".startswith(path) or path.startswith(f"{key}.") for path in paths
    )
