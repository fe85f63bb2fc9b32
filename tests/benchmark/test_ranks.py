"""Two real ranks, joined by Gloo."""

import os

import psutil
import pytest

from fusebench.config.loading import config_from_data
from fusebench.devices import lock
from fusebench.devices.discovery import Device
from fusebench.measure.ranks import joined, straggler
from tests.benchmark.plain import counted_rounds, run_plain

pytestmark = pytest.mark.slow

STEP = """
import os, pathlib, signal, time
import torch
from torch import distributed

def build(device, folder, fault=None):
    rank, calls = distributed.get_rank(), []
    assert (distributed.get_world_size(), os.environ["LOCAL_RANK"]) == (2, str(rank))
    pathlib.Path(folder, f"{os.getpid()}.pid").touch()
    fault, x = fault if rank else None, torch.arange(64.0) + rank

    def step():
        calls.append(None)
        time.sleep(0.01 + 0.2 * (fault == "late"))
        if len(calls) == 2 and fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if len(calls) == 2 and fault == "hangs":
            time.sleep(1000)
        if len(calls) == 2 and fault == "raises":
            raise ValueError("no such token")
        total = x.clone()
        distributed.all_reduce(total)
        return total * (1.01 if fault == "wrong" else 1)

    return step
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "step.py").write_text(STEP)
    workload = {"kind": "python", "factory": f"{folder}/step.py:build", "params": {"folder": str(folder)}}
    faults = ("late", "wrong", "dies", "raises", "hangs")
    data = {
        "name": "ranks",
        "workload": workload | {"ranks": 2},
        "variants": [{"name": fault, "params": {"fault": fault}} for fault in faults],
        "measure": {"max_processes": 3, "min_turns": 2, "budget_s": 600},
        "accuracy": {"calls": 2},
        "limits": {"step_s": 6},
        "profile": {"enabled": False},
    }
    with counted_rounds():
        _, comparisons = run_plain(config_from_data(data), folder, time_wrong=False)
    return folder, comparisons


def test_a_step_waits_for_the_late_rank_which_is_named(run):
    late = run[1]["late"]
    assert late["accuracy"] == "passed"
    assert late["variant_latency_s"] >= 0.21
    assert {"side": "variant", "rank": 1, "late_s": pytest.approx(0.2, abs=0.08)} in late["stragglers"]
    assert any("rank 1 is a straggler" in one for one in late["warnings"])


def test_an_output_that_is_wrong_on_the_second_rank_alone_is_wrong(run):
    assert run[1]["wrong"]["verdict"] == "wrong"
    assert "output on rank 1 is wrong" in run[1]["wrong"]["reason"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("dies", "rank 1 was killed by SIGKILL"),
        ("raises", "on rank 1: ValueError: no such token"),
        ("hangs", "timed out after 6 s in a step (limits.step_s), with no answer from rank 0, 1"),
    ],
)
def test_one_ranks_fault_ends_the_side_and_leaves_no_process(run, fault, cause):
    folder, comparisons = run
    assert comparisons[fault]["verdict"] == "failed"
    assert comparisons[fault]["reason"].startswith(cause)
    pids = [int(file.stem) for file in folder.glob("*.pid")]
    assert len(pids) >= 12 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("arrivals", "found"),
    [
        # Two collectives that block, each reached 0.2 late; then the end.
        ([[1.0, 2.2, 2.5], [1.2, 2.4, 2.5]], (1, 0.4)),
        # Three that do not, after one delay of 0.5, as with gradients in buckets.
        ([[1.5, 1.6, 1.7, 1.8], [1.0, 1.1, 1.2, 1.8]], (0, 0.5)),
        ([[1.0], [1.0], [1.3]], (2, 0.3)),
        ([[1.0, 1.5], [1.01, 1.5]], None),
    ],
)
def test_lateness_is_counted_once(arrivals, found):
    assert straggler([arrivals] * 3, step_s=1) == (found and pytest.approx(found))


def test_a_rank_that_is_late_in_only_some_steps_is_no_straggler():
    assert straggler([[[1.0], [1.5]], [[1.5], [1.0]], [[1.0], [1.5]]], step_s=1) is None


def test_a_nan_that_only_one_rank_looked_at_is_kept():
    def summarise(call, flaw=""):
        return {"call": call, "outputs": {"output": {"flaw": flaw}}}

    found = joined("summaries", [[summarise(1), summarise(2)], [summarise(1), summarise(3, "NaN")]], "cpu")
    assert [(one["call"], list(one["outputs"])) for one in found] == [
        (1, ["output on rank 0", "output on rank 1"]),
        (3, ["output on rank 1"]),
    ]


def test_devices_are_locked_in_one_order_and_all_released(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEBENCH_LOCK_DIR", str(tmp_path))
    taken, try_lock = [], lock._try_lock
    monkeypatch.setattr(lock, "_try_lock", lambda path: (taken.append(path.stem), try_lock(path))[1])
    cards = [Device(f"npu:{at}", "npu", f"npu-{card}") for at, card in enumerate((7, 2))]
    for order in (cards, cards[::-1]):
        with lock.hold_all(order, 0, "test"):
            assert all(str(os.getpid()) in file.read_text() for file in tmp_path.iterdir())
    assert taken == ["npu-2", "npu-7"] * 2
