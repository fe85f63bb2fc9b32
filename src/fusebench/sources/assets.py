"""The files that a workload needs, made ready ahead of it so that its workers read only local ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusebench.config.base import HUB_PREFIX
from fusebench.config.kind import kind_of
from fusebench.sources.hub import fetch_model


def fetch_assets(
    kind: str, params: dict[str, Any], model: str | None, python: str | None = None
) -> tuple[dict[str, Any], str | None]:
    """Return `params`, which must be complete, and `model`, with local paths for names on the hub."""
    if assets := kind_of(kind).part("assets"):
        params, model = assets.fetch(params, model, python)
        return params, model
    return params, local_model(model, params.get("revision"), fetch_model)


def local_model(
    model: str | None, revision: str | None, fetch: Callable[[str, str | None], Path]
) -> str | None:
    """Return the model's folder, and fetch it first if it is a name on the hub."""
    if model and not Path(model).is_dir():
        return str(fetch(model.removeprefix(HUB_PREFIX), revision))
    return model
