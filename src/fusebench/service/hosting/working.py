"""Keeping a pool's worker running, and clearing up after dead runs, until told to stop."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from fusebench import processes
from fusebench.devices.host import SERVER_MARK
from fusebench.errors import FusebenchError
from fusebench.service.deploying.pools import pool_name
from fusebench.service.faults import tolerated
from fusebench.service.hosting import polling
from fusebench.service.hosting.liveness import marked_alive
from fusebench.service.hosting.recovery import OURS, Sweeper

logger = logging.getLogger(__name__)

# Prefect doubles its pause each time, so a run outlasts about eight minutes without the server.
_PATIENCE = {"PREFECT_CLIENT_MAX_RETRIES": "8"}


def work(kind: str, check_server: Callable[[], None]) -> None:
    """Take one job at a time from a pool until SIGINT or SIGTERM."""
    # Unique to this process, so that a restarted worker does not vouch for the runs of the last.
    name = f"{OURS}{socket.gethostname()}-{os.urandom(3).hex()}"
    settings = get_current_settings()
    env = _PATIENCE | settings.to_environment_variables(exclude_unset=True)
    command = [sys.executable, "-X", SERVER_MARK, *polling.as_main(polling.__name__), name, kind]
    # A shell starts a background job with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with get_client(sync_client=True) as client:
        sweeper = Sweeper(client)
        try:
            with (
                suppress(KeyboardInterrupt),
                marked_alive({"worker": name, "pool": pool_name(kind)}, leave_marker=True),
                # In a process of its own, so that its runs end with us, even if we get SIGKILL.
                processes.spawn(command, env=env, grace_s=2 * polling.LEAVE_S) as worker,
            ):
                try:
                    _watch(worker, sweeper, check_server)
                finally:
                    logger.info("Stopping.")
        finally:
            _sweep(sweeper)


def _watch(worker: processes.RunningProgram, sweeper: Sweeper, check_server: Callable[[], None]) -> None:
    while worker.poll() is None:
        check_server()
        _sweep(sweeper)
        worker.wait(get_current_settings().worker.heartbeat_seconds)
    # A signal to the whole group of a service reaches the worker too.
    if worker.returncode:
        raise FusebenchError(f"The worker {processes.describe_exit(worker.returncode)}.")


def _sweep(sweeper: Sweeper) -> None:
    # Retries would keep us for a minute from stopping, and the next sweep comes soon.
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), tolerated("Could not look for crashed runs"):
        sweeper.sweep()
