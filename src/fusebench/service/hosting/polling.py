"""The process that takes a pool's jobs: `python -m fusebench.service.hosting.polling NAME KIND`."""

import asyncio
import logging
import shlex
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker

from fusebench.service.deploying.pools import SUITES, pool_name
from fusebench.service.faults import tolerated

logger = logging.getLogger(__name__)

LEAVE_S = 20


def as_main(module: str) -> list[str]:
    """Give the arguments for `-m module`, but so that no file in the working directory hides a module."""
    return ["-c", f"import runpy, sys; del sys.path[0]; runpy.run_module('{module}', None, '__main__', True)"]


_ENGINE = as_main("prefect.engine")


class _Job(ProcessJobConfiguration):
    """Runs in our interpreter and our folder. With a command given, Prefect starts no supervisor a run."""

    def prepare_for_flow_run(self, *arguments: Any, **options: Any) -> None:
        self.command = self.command or shlex.join([sys.executable, *_ENGINE])
        self.working_dir = self.working_dir or Path.cwd()
        super().prepare_for_flow_run(*arguments, **options)


async def _work(name: str, kind: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    polling = asyncio.create_task(_poll(name, kind, stop))
    await stop.wait()
    # The loop is blocked on purpose, so that the worker takes no new run meanwhile.
    _interrupt_runs()
    polling.cancel()
    await asyncio.wait([polling], timeout=LEAVE_S)


async def _poll(name: str, kind: str, stop: asyncio.Event) -> None:
    """Start Prefect's worker again whenever it gives up on a server that stays away."""
    while not stop.is_set():
        limit = None if kind == SUITES else 1
        worker = ProcessWorker(pool_name(kind), name=name, limit=limit, create_pool_if_not_found=False)
        worker.job_configuration = _Job
        with tolerated("The worker lost the server"):
            await worker.start(printer=logger.debug)
        await asyncio.sleep(5)


def _interrupt_runs() -> None:
    """Give each run the chance to record its end and write its reports."""
    engines = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.cmdline()[1:] == _ENGINE:
                child.terminate()
                engines.append(child)
    deadline = time.monotonic() + LEAVE_S
    for engine in engines:
        # Not `wait`, which would reap the child from under the worker.
        with suppress(psutil.Error):
            while engine.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.1)
            engine.kill()


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:]))
