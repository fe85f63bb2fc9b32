"""The NPU backend, the timer and the phases, on the real torch_npu."""

import csv
import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch

import fusebench
from fusebench.config.device import Profiling
from fusebench.measure.side import Side
from fusebench.worker.backends import create_backend
from fusebench.worker.backends.npu import parse_profiles
from fusebench.worker.errors import WorkloadError
from fusebench.worker.phases import Stopwatch
from fusebench.worker.session import Session
from tests import hollow
from tests.hollow import launched

DEVICE = "npu:1"
MB = 1 << 20
KERNEL_S = 0.1


@pytest.fixture(autouse=True)
def backend():
    return create_backend(DEVICE)


def one_kernel(device):
    values = torch.ones(4, device=device)
    return values.exp


@pytest.fixture
def step():
    return one_kernel(DEVICE)


@pytest.fixture
def session(tmp_path):
    session = Session()
    session.load(
        "side", Side("side", "python", tmp_path, DEVICE, {}, {"factory": f"{__file__}:one_kernel"}).spec
    )
    return session


def kernel_table(folder):
    (path,) = folder.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_an_index_that_is_not_there_is_refused():
    with pytest.raises(WorkloadError, match=r"There is no npu:8: torch .* sees 2"):
        create_backend("npu:8")


def test_the_card_and_the_launch_settings_are_described(backend, monkeypatch):
    monkeypatch.setenv("CPU_AFFINITY_CONF", "0")
    assert {"device_name": "Ascend910B4", "CPU_AFFINITY_CONF": "0"}.items() <= backend.describe().items()


def test_a_steps_time_holds_its_kernels(session, monkeypatch):
    monkeypatch.setenv("HOLLOW_KERNEL_US", str(int(KERNEL_S * 1e6)))
    assert session.time("side") >= KERNEL_S


def test_the_card_is_idle_before_and_after_every_step_of_a_turn(session):
    with launched() as names:
        session.time("side", loops=3)
    assert names == ["synchronize", *["aclnnExp", "synchronize"] * 3]


def test_phases_hold_their_own_kernels_and_never_make_the_host_wait(step, monkeypatch):
    monkeypatch.setenv("HOLLOW_KERNEL_US", str(int(KERNEL_S * 1e6)))
    watch = Stopwatch(DEVICE)
    for _ in range(2):
        start = time.perf_counter()
        with launched() as names, watch.step("first"):
            step()
            watch.switch("second")
            step(), step()
        spent_s = watch.spent_s()
        assert names == ["aclnnExp"] * 3
        assert spent_s["first"] >= 0.99 * KERNEL_S and spent_s["second"] >= 1.99 * KERNEL_S
        assert sum(spent_s.values()) <= time.perf_counter() - start


def peak_mb(backend, step):
    backend.reset_peak_memory()
    step()
    return backend.peak_memory_bytes() / MB


def test_a_graphs_pool_counts_as_memory_in_use_for_as_long_as_the_graph_lives(backend):
    column = torch.ones(2048, 1, device=DEVICE)

    def step():
        return (column * column.T).sum()

    eager_mb, graph = peak_mb(backend, step), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        step()
    assert peak_mb(backend, graph.replay) >= eager_mb >= 16
    del graph
    assert peak_mb(backend, step) == pytest.approx(eager_mb, abs=0.1)


def print_memory_of_a_product():
    backend = create_backend(DEVICE)
    matrix = torch.ones(8, 8, device=DEVICE)
    print(peak_mb(backend, lambda: (matrix @ matrix).cpu()), backend.memory_headroom()[0] / MB)


def test_workspaces_count_at_both_levels_of_the_task_queue(monkeypatch, capsys):
    monkeypatch.setenv("HOLLOW_WORKSPACE_MB", "64")
    print_memory_of_a_product()
    first_level = capsys.readouterr().out
    second_level = hollow.call(print_memory_of_a_product, env={"TASK_QUEUE_ENABLE": 2})
    for printed in (first_level, second_level):
        peak, held = map(float, printed.split())
        assert 64 <= peak <= held and peak < 70


def test_the_profiler_gets_every_option_and_records_exactly_its_steps(backend, step, tmp_path):
    options = Profiling(
        steps=4, warmup_steps=1, stacks=True, memory=True, shapes=False, aic_metrics="L2Cache"
    )
    backend.profile(step, tmp_path, options.model_dump())
    (info,) = tmp_path.glob("*_ascend_pt/profiler_info.json")
    common, experimental = json.loads(info.read_text())["config"].values()
    assert (common["with_stack"], common["profile_memory"], common["record_shapes"]) == (True, True, False)
    assert experimental["_profiler_level"] == "Level1" and "L2_CACHE" in experimental["_aic_metrics"]
    assert not list(tmp_path.rglob("*.csv"))
    parse_profiles(tmp_path)
    assert [(row["Step Id"], row["Name"]) for row in kernel_table(tmp_path)] == [
        (number, "aclnnExp") for number in "1234"
    ]


def test_a_failed_parse_keeps_the_raw_data_and_can_be_retried(backend, step, tmp_path, monkeypatch):
    folder = tmp_path / "fused+bf16 (me@lab)"
    backend.profile(step, folder, Profiling(steps=1, level=0).model_dump())
    monkeypatch.setenv("HOLLOW_FAULT", "parse_fails")
    with pytest.raises(WorkloadError, match=r"gave no kernels.*raw data is kept"):
        parse_profiles(folder)
    monkeypatch.delenv("HOLLOW_FAULT")
    # In a process of its own, which must not open the card before the parser forks.
    code = (
        "import sys; from fusebench.worker.session import Session; Session().parse_profiles('', sys.argv[1])"
    )
    log = tmp_path / "parser.log"
    hollow.run(sys.executable, "-c", code, folder, env={"HOLLOW_LOG": log})
    assert len(kernel_table(folder)) == 1
    assert not log.exists()


def test_a_profile_without_device_data_fails_even_beside_an_earlier_one(backend, step, tmp_path, monkeypatch):
    backend.profile(step, tmp_path, Profiling().model_dump())
    monkeypatch.setenv("HOLLOW_FAULT", "no_device_data")
    monkeypatch.setenv("PROFILING_MODE", "dynamic")
    with pytest.raises(WorkloadError, match=r"without device data.*PROFILING_MODE is set"):
        backend.profile(step, tmp_path, Profiling().model_dump())
    with pytest.raises(WorkloadError, match="without device data"):
        parse_profiles(tmp_path)


def test_a_steps_own_error_is_not_hidden_by_the_profiler(backend, tmp_path):
    with pytest.raises(RuntimeError, match="same device"):
        backend.profile(
            lambda: torch.ones(2) + torch.ones(2, device=DEVICE), tmp_path, Profiling().model_dump()
        )


def test_the_public_profiler_reports_the_cards_kernels(step, tmp_path, capsys):
    with fusebench.Profiler(mode="memory") as profiler:
        step()
        profiler.mark("here")
    profiler.report()
    profiler.save_timeline(tmp_path / "timeline.json")
    assert "Kernels by device time" in capsys.readouterr().out
    assert "aclnnExp" in {event.get("name") for event in json.loads((tmp_path / "timeline.json").read_text())}


def test_a_capture_that_was_exported_as_a_database_counts_as_parsed(corpus):
    captures = corpus / "torch_npu" / "db-level1-2rank"
    before = sorted(captures.rglob("*"))
    parse_profiles(captures)
    assert sorted(captures.rglob("*")) == before


def test_only_the_chosen_card_was_opened():
    events = hollow.read_log(Path(os.environ["HOLLOW_LOG"]))
    assert {event.device for event in events} == {DEVICE}
