"""The files that a workload needs, made ready ahead of it so that its workers read only local ones."""

from functools import partial
from pathlib import Path
from typing import Any

from fusebench.config.upstream import HUB_PREFIX, SOURCE_PREFIX
from fusebench.errors import InputError
from fusebench.files import read_text
from fusebench.sources.hub import fetch_file, fetch_model
from fusebench.sources.pipelines import fetch_pipeline


def fetch_assets(
    kind: str, params: dict[str, Any], model: str | None, python: str | None = None
) -> tuple[dict[str, Any], str | None]:
    """Return `params`, which must be complete, and `model`, with local paths for names on the hub."""
    if model and not Path(model).is_dir():
        fetch = partial(fetch_pipeline, python=python) if kind == "pipeline" else fetch_model
        return params, str(fetch(model.removeprefix(HUB_PREFIX), params.get("revision")))
    if kind == "sana-video-upstream":
        params = params | {"prompts": _prompts(params)}
        return params | {key: _local_path(params[key]) for key in weight_keys(kind, params)}, model
    return params, model


def weight_keys(kind: str, params: dict[str, Any]) -> list[str]:
    """List the parameters that name weights which this run loads."""
    if kind != "sana-video-upstream":
        return []
    keys = ["checkpoint", "text_encoder", *(["vae"] if params["save_video"] else [])]
    return [key for key in keys if params[key]]


def _prompts(params: dict[str, Any]) -> list[str]:
    """A user's file is read here, where every encoding that people save in is understood."""
    if params["prompts"] or params["prompts_file"].startswith(SOURCE_PREFIX):
        return list(params["prompts"])
    lines = [line.strip() for line in read_text(Path(params["prompts_file"])).split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{params['prompts_file']}: holds no prompt. Write one a line.")
    return lines[: params["samples"]]


def _local_path(address: str) -> str:
    """`hf://owner/name[@revision]` is a whole model, and with `/path` after it one file."""
    if not address.startswith(HUB_PREFIX):
        return address
    owner, name, *file = address.removeprefix(HUB_PREFIX).split("/", 2)
    name, _, revision = name.partition("@")
    if file:
        return str(fetch_file(f"{owner}/{name}", file[0], revision or None))
    return str(fetch_model(f"{owner}/{name}", revision or None))
