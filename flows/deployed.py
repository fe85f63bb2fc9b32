"""The entry point of every deployment: from a run's parameters to the flow that its config names."""

from typing import Any

from fusebench.service.deploying.entry import as_configured_flow, run_configured


@as_configured_flow
def job(*, config: str | dict[str, Any] | None = None, set: list[str] | None = None, **fields: Any) -> str:
    """Run any fusebench job. `config` is a preset's name, a file on the worker, or the config itself."""
    return run_configured()
