"""Fetches upstream's weights, and reads the user's prompts."""

from pathlib import Path
from typing import Any

from fusebench.config.base import HUB_PREFIX
from fusebench.errors import InputError
from fusebench.files import read_text
from fusebench.kinds.sana_video_upstream.kind import KIND, SOURCE_PREFIX
from fusebench.sources.hub import fetch_file, fetch_model


def fetch(params: dict[str, Any], model: None, python: str | None) -> tuple[dict[str, Any], None]:
    params = params | {"prompts": _prompts(params)}
    return params | {key: _local_path(params[key]) for key in KIND.weight_keys(params)}, model


def _prompts(params: dict[str, Any]) -> list[str]:
    # A user's file is read here, where every encoding that people save in is understood.
    if params["prompts"] or params["prompts_file"].startswith(SOURCE_PREFIX):
        return list(params["prompts"])
    lines = [line.strip() for line in read_text(Path(params["prompts_file"])).split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{params['prompts_file']}: holds no prompt. Write one a line.")
    return lines[: params["samples"]]


def _local_path(address: str) -> str:
    """Fetch `hf://owner/name[@revision]`, a whole model, or with `/path` after it one file."""
    if not address.startswith(HUB_PREFIX):
        return address
    owner, name, *file = address.removeprefix(HUB_PREFIX).split("/", 2)
    name, _, revision = name.partition("@")
    if file:
        return str(fetch_file(f"{owner}/{name}", file[0], revision or None))
    return str(fetch_model(f"{owner}/{name}", revision or None))
