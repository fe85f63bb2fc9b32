"""The weights that a workload needs, downloaded ahead of it so that its workers read only local files."""

from pathlib import Path
from typing import Any

from fusebench.sources.hub import fetch_file, fetch_model

HUB_PREFIX = "hf://"


def fetch_assets(kind: str, params: dict[str, Any], model: str | None) -> tuple[dict[str, Any], str | None]:
    """`params`, which must be complete, and `model`, with local paths in place of names on the hub."""
    if kind == "hub" and model and not Path(model).is_dir():
        return params, str(fetch_model(model.removeprefix(HUB_PREFIX), params.get("revision")))
    if kind == "sana-video-upstream":
        keys = ["checkpoint", "text_encoder", *(["vae"] if params.get("save_video") else [])]
        remote = [key for key in keys if (params.get(key) or "").startswith(HUB_PREFIX)]
        return params | {key: str(_fetch_address(params[key])) for key in remote}, model
    return params, model


def _fetch_address(address: str) -> Path:
    """`hf://owner/name[@revision]` is a whole model, and with `/path` after it one file."""
    owner, name, *file = address.removeprefix(HUB_PREFIX).split("/", 2)
    name, _, revision = name.partition("@")
    if file:
        return fetch_file(f"{owner}/{name}", file[0], revision or None)
    return fetch_model(f"{owner}/{name}", revision or None)
