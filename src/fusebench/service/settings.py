"""The settings that Prefect must find in the environment when it is first imported."""

import logging
import os
from pathlib import Path

from fusebench import runs
from fusebench.processes import TELEMETRY_OFF


def configure_prefect() -> None:
    """Switch telemetry off and keep Prefect's state in our home. The user's own settings win."""
    os.environ.update(TELEMETRY_OFF)
    # Moving PREFECT_HOME must not hide a server that the user set with `prefect config set`.
    profiles = Path("~/.prefect/profiles.toml").expanduser()
    if "PREFECT_HOME" not in os.environ and profiles.is_file():
        os.environ.setdefault("PREFECT_PROFILES_PATH", str(profiles))
    home = Path(os.environ.get("PREFECT_HOME") or runs.home() / "prefect").expanduser().absolute()
    home.mkdir(parents=True, exist_ok=True)
    os.environ["PREFECT_HOME"] = str(home)
    # A proxy, as is usual behind a company's firewall, cannot reach a server on this machine.
    exempt = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    if exempt != ["*"]:
        os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, [*exempt, "127.0.0.1", "localhost"])))


def silence_prefect() -> None:
    """Keep Prefect's log off the console, where we print our own progress, and an error as one message."""
    level = os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    # It is too late for the variable if the program has imported Prefect already.
    for handler in logging.getLogger().handlers:
        if type(handler).__name__ == "PrefectConsoleHandler":
            handler.setLevel(level)


def configure_service() -> None:
    """Configure Prefect for a process that takes runs from a server."""
    configure_prefect()
    defaults = {
        "PREFECT_WORKER_QUERY_SECONDS": "5",
        # A run that is not due yet must not keep a due one from the only place. Up to 3.8.0, Prefect takes
        # 0 for unset when it is given as an argument.
        "PREFECT_WORKER_PREFETCH_SECONDS": "0",
        # Twelve missed heartbeats mark a worker's runs crashed.
        "PREFECT_WORKER_HEARTBEAT_SECONDS": "10",
    }
    for key, value in defaults.items():
        os.environ.setdefault(key, value)
