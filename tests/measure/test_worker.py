"""What a real worker times and counts, and what the host does while it waits for one."""

import logging
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from fusebench.config.measure import Limits
from fusebench.measure import worker as workers
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault, start_worker
from fusebench.worker.session import Session

MODEL = """
import builtins, os, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor

HOLD = "import time; data = b'1' * (%d << 20); time.sleep(0.3)"

class Lazy:
    def __array__(self, *_):
        time.sleep(0.05)

class Dispatched:
    def block_until_ready(self):
        time.sleep(0.05)

def asynchronous(device, how):
    pool = ThreadPoolExecutor(1)
    results = {"lazy": Lazy, "dispatched": Dispatched, "future": lambda: pool.submit(time.sleep, 0.05)}
    return lambda: {"nested": [results[how]()]}

def with_children(device, mb):
    start = lambda: subprocess.Popen([sys.executable, "-c", HOLD % mb])
    return lambda: [child.wait() for child in [start(), start()]]

def forking(device):
    shared = b"1" * (100 << 20)
    return lambda: os.waitpid(os.fork() or time.sleep(0.2) or os._exit(len(shared) % 2), 0)

def waiting(device):
    print("Waiting for port 8000")
    time.sleep(600)

def hanging(device):
    pauses = iter([0, 600])
    return lambda: time.sleep(next(pauses))

def unhooked(device):
    def step():
        assert type(builtins.open) is type(len) and "startup" not in os.environ.get("PYTHONPATH", "")
    return step
"""


@pytest.fixture
def loaded(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)

    @contextmanager
    def load(factory, limits=None, kind="python", **params):
        side = Side("s", kind, tmp_path, params=params)
        side = replace(side, settings={"factory": f"{tmp_path}/model.py:{factory}"})
        with start_worker(side, tmp_path / "s.log", limits or Limits()) as worker:
            worker.load(side)
            yield worker

    return load


@pytest.mark.parametrize("how", ["lazy", "dispatched", "future"])
def test_a_step_ends_when_its_result_is_ready(loaded, how):
    with loaded("asynchronous", how=how) as worker:
        assert min(worker.step("s"), worker.step("s", 2)) >= 0.05


def test_a_timed_step_has_no_hook_of_ours_in_it(loaded):
    with loaded("unhooked") as worker:
        assert worker.step("s") > 0


def test_the_memory_of_children_counts_together_and_what_a_fork_shares_counts_once(loaded):
    with loaded("with_children", mb=100) as worker:
        assert 200 << 20 < worker.memory("s")["peak_bytes"] < 300 << 20
    with loaded("forking") as worker:
        assert 100 << 20 < worker.memory("s")["peak_bytes"] < 170 << 20


def test_a_worker_that_keeps_the_run_waiting_has_its_last_line_shown(loaded, monkeypatch, caplog):
    def stop_once_shown(record):
        if "Waiting for port 8000" in record.getMessage():
            raise KeyboardInterrupt(record.getMessage())

    monkeypatch.setattr(workers, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(workers.logger, "filters", [stop_once_shown])
    caplog.set_level(logging.INFO, workers.logger.name)
    with pytest.raises(KeyboardInterrupt, match=r"s: no answer yet .* while loading"), loaded("waiting"):
        time.sleep(0)


def test_an_untimed_step_has_the_limit_of_a_step_too(loaded):
    with loaded("hanging", Limits(step_s=0.5)) as worker:
        worker.step("s")
        with pytest.raises(SideFault, match=r"timed out after 0.5 s in a step \(limits.step_s\)"):
            worker.ask(Session.memory, "s")
