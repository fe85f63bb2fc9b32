"""The few names offered to Python programs."""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fusebench import jobs, secrets
from fusebench.files import plain, to_json
from fusebench.prefect_settings import configure_prefect
from fusebench.profiler.session import Profiler

if TYPE_CHECKING:
    from fusebench.config.base import JobConfig

__all__ = ["Profiler", "run"]


def run(
    config: str | Path | Mapping[str, Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Run a preset, a config file or a config given as a mapping; return what `run --json` prints.

    `overrides` maps dotted keys to values, as `--set` does. Bad input raises InputError, and a job that
    cannot finish FusebenchError. A verdict, even `failed`, raises nothing.
    """
    from fusebench.config.loading import config_from_data, load_config

    changes = [f"{key}={to_json(value)}" for key, value in (overrides or {}).items()]
    loaded = (
        config_from_data(config, changes) if isinstance(config, Mapping) else load_config(config, changes)
    )
    summary: dict[str, Any] = plain(jobs.outcome_of(run_flow(loaded, out)).summary)
    return summary


def run_flow(config: "JobConfig", out: str | Path | None) -> Path:
    configure_prefect()
    from fusebench.tasks.connection import connect, server_faults

    connect()
    flow = resolve_name(jobs.JOBS[config.model_dump()["flow"]].flow).with_options()
    # Prefect stores and shows a run's parameters, which may hold a typed secret.
    flow.serialize_parameters = secrets.storable_config
    with server_faults():
        return Path(flow(config, str(Path(out).absolute()) if out else None))
