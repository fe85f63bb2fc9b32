"""`fusebench serve`: run jobs unattended, from schedules and from Prefect's UI."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from fusebench.errors import InputError, suggest
from fusebench.service.deploying.catalog import read_catalog
from fusebench.service.deploying.pools import DEVICE_KINDS, LOCAL, SUITES
from fusebench.service.settings import configure_service

ConfigsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG]...", help="Your own config files, deployed beside the presets."),
]
SchedulesOption = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="A deployment file or a folder of them. By default, ./deployments."),
]

_DATABASE_VARIABLES = ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL")


def checked_kind(pool: str) -> str:
    kind = pool.removeprefix("fusebench-")
    if kind not in DEVICE_KINDS:
        raise InputError(f"--pool {pool}: not a kind of device. {suggest(kind, DEVICE_KINDS)}")
    return kind


def serve(
    configs: ConfigsArgument = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="By default 4200; 0 takes any free one.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs PREFECT_SERVER_API_AUTH_STRING.")
    ] = "127.0.0.1",
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="This server's address in links to reports.")
    ] = None,
    schedules: SchedulesOption = None,
    head: Annotated[
        bool, typer.Option("--head", help="Head a fleet: serve the UI and lead suites, but measure nothing.")
    ] = False,
    pool: Annotated[
        str | None, typer.Option(metavar="KIND", help="Only work for a fleet's pool: cpu, cuda or npu.")
    ] = None,
) -> None:
    """Start Prefect's server and UI, deploy every flow and preset, and run them until stopped."""
    if (head or pool) and (configs or schedules):
        raise InputError("On a fleet, configs and schedules are registered by `fusebench deploy`.")
    if pool and (head or url or port is not None or host != "127.0.0.1"):
        raise InputError("--pool starts no server, so it takes none of --head, --host, --port and --url.")
    kind = checked_kind(pool) if pool else SUITES if head else LOCAL
    catalog = read_catalog(configs or (), schedules) if kind == LOCAL else []
    # Taken out of the environment, which runs inherit: only the server needs it.
    database_urls = [os.environ.pop(name, None) for name in _DATABASE_VARIABLES]
    configure_service()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from fusebench.service.hosting import serving

    if pool:
        serving.join(kind)
    else:
        listening = serving.ListenAddress(host, port, url, next(filter(None, database_urls), None))
        serving.host(kind, catalog, listening, typer.echo)
