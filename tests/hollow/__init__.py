"""Runs tests on the hollow card, and reads its log. README.md says what the card does."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

WITH_NPU = Path(__file__).with_name("with-npu")
ROOT = Path(__file__).parents[2]


class Event(NamedTuple):
    pid: int
    device: str
    name: str


def run(*command, env=None, cwd=ROOT, status=0):
    """Runs a command on the card, and returns what it printed. It must end with `status`."""
    env = {**os.environ, "HOLLOW_PYTHON": sys.executable, **(env or {})}
    finished = subprocess.run(
        [WITH_NPU, *command], env={k: str(v) for k, v in env.items()}, cwd=cwd, capture_output=True, text=True
    )
    assert finished.returncode == status, (finished.stdout + finished.stderr)[-20_000:]
    return finished.stdout


def call(function, env=None):
    """Calls a test module's function in a new process on the card. It is for settings that are read once."""
    code = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]]()"
    return run(sys.executable, "-c", code, function.__code__.co_filename, function.__name__, env=env)


def read_log(path, start=0):
    with Path(path).open() as log:
        log.seek(start)
        return [Event(int(pid), device, name) for pid, device, name in map(str.split, log)]


@contextmanager
def launched():
    """On the card: gives a list, which at the end holds what this process logged inside the block."""
    import torch

    log, names = Path(os.environ["HOLLOW_LOG"]), []
    torch.npu.synchronize()
    start = log.stat().st_size
    yield names
    # Asking for the stream waits until torch_npu has handed over its own queue.
    _ = torch.npu.current_stream().npu_stream
    names += [event.name for event in read_log(log, start) if event.pid == os.getpid()]


def off_the_fast_path(names):
    """Returns those events that a step should not have: compiled operators, and reads by the host.

    An operator that falls back to the CPU reads its inputs, so it is among them.
    """
    return [name for name in names if name == "read" or name.startswith(("aclop:", "host:"))]
