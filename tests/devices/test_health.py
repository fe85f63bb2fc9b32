import json
import os
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import contextmanager

import psutil
import pytest

from fusebench.config.device import DeviceOptions
from fusebench.devices import ascend, health, host
from fusebench.devices.discovery import Device
from fusebench.devices.health import HealthMonitor, watch
from fusebench.devices.readings import Reading
from fusebench.render.document import Chart, Document, Section, Table, Text
from fusebench.render.html import to_html
from fusebench.reports.health import health_blocks
from tests import standins
from tests.devices import tables

NPU = Device("npu:0", "npu", "npu-0", address=("0", "0"))
CPU = Device("cpu", "cpu", "cpu")
STRANGER = 9_000_001
OURS_ON_THE_HOST = 9_000_002


@pytest.fixture
def watcher(tmp_path, export):
    """`watcher.sees(**values)` takes one sample of a table with those values."""
    export(standins.npu_smi(tmp_path, tables.a2()))
    watcher = HealthMonitor(NPU, DeviceOptions())

    def sees(times=1, **values):
        (tmp_path / "info.txt").write_text(tables.a2(**values))
        for _ in range(times):
            watcher.sample()

    watcher.sees = sees
    return watcher


@contextmanager
def worker(holding=os.devnull):
    with open(holding) as file, subprocess.Popen(["sleep", "600"], stdin=file) as process:  # noqa: PTH123
        file.close()
        yield process.pid
        process.kill()


def test_a_quiet_npu_is_sampled_in_the_background_without_warnings(watcher):
    with watch(NPU, DeviceOptions(sample_s=0.05)) as watching:
        while watching.summary()["sample_count"] < 2:
            time.sleep(0.02)
    summary = json.loads(json.dumps(watching.summary(), allow_nan=False))
    assert (summary["warnings"], summary["shared"], summary["hot"]) == ([], False, False)
    assert len(summary["samples"]) >= 3
    assert summary["peaks"] == {
        "utilization_pct": 88,
        "memory_used_mb": 3100,
        "temperature_c": 45,
        "power_w": 93.5,
        "other_processes": 0,
    }


def test_a_stranger_heat_and_an_alarm_are_each_flagged(watcher):
    watcher.sees()
    watcher.sees(2, pids=[STRANGER], temperature=91, health="Alarm")
    watcher.sees()
    shared, hot, alarm = watcher.summary()["warnings"]
    assert f"npu:0 was shared with other work: python (id {STRANGER})" in shared
    assert "91 °C" in hot
    assert "Alarm" in alarm


def test_our_workers_are_not_strangers_even_while_the_driver_still_lists_a_dead_one(watcher):
    watcher.sees()
    with worker() as first, worker() as second:
        watcher.sees(pids=[first, (OURS_ON_THE_HOST, second)])
    watcher.sees(3, pids=[first, (OURS_ON_THE_HOST, second)])
    assert watcher.summary()["shared"] is False


@pytest.mark.parametrize(("before", "later"), [([], []), ([STRANGER], []), ([], [STRANGER + 5])])
def test_in_a_container_a_worker_with_the_device_open_accounts_for_one_unknown_id(
    tmp_path, watcher, before, later
):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "davinci0").touch()
    watcher.sees(pids=before)
    with worker(holding=f"{ascend.DEVICE_FILES}0"):
        watcher.sees(pids=[*before, OURS_ON_THE_HOST])
        watcher.sees(3, pids=[*before, OURS_ON_THE_HOST, *later])
    watcher.sees(pids=[*before, OURS_ON_THE_HOST, *later])
    assert [other["pid"] for other in watcher.summary()["other_processes"]] == before + later


def test_a_tool_that_fails_is_a_warning_and_leaves_the_flags_unknown(tmp_path, export):
    export(standins.npu_smi(tmp_path, ""))
    with watch(NPU, DeviceOptions()) as watching:
        pass
    summary = watching.summary()
    assert (summary["shared"], summary["hot"], summary["samples"]) == (None, None, [])
    assert "could not be watched" in summary["warnings"][0]
    assert all(isinstance(block, Text) for block in health_blocks(summary))


def test_the_listings_are_read_when_the_table_has_an_unknown_layout(tmp_path, export, corpus):
    listings = {
        kind: (corpus / f"npu_smi/typed-2chip/info_t_{kind}.txt").read_text() for kind in ("usages", "common")
    }
    export(standins.npu_smi(tmp_path, "a layout to come", **listings))
    assert ascend.read(("0", "1"), {}) == Reading(0, 1638.4, 32768, 35, 74)


def test_a_gpu_is_watched_through_nvidia_smi(tmp_path, export):
    apps = [{"pid": STRANGER, "process_name": "<b>a, b</b>"}, {"pid": os.getpid()}]
    gpu = {"uuid": "GPU-b", "utilization.gpu": 97, "memory.used": 900, "temperature.gpu": 70, "apps": apps}
    export(standins.nvidia_smi(tmp_path, [{"uuid": "GPU-a", "temperature.gpu": 99}, gpu]))
    with watch(Device("cuda:0", "cuda", "b", address=("GPU-b",)), DeviceOptions(hot_c=70)) as watching:
        pass
    summary = watching.summary()
    assert summary["other_processes"] == [{"pid": STRANGER, "name": "<b>a, b</b>"}]
    assert (summary["hot"], summary["peaks"]["temperature_c"], summary["samples"][0]["power_w"]) == (
        True,
        70,
        None,
    )
    assert "<b>a, b" not in to_html(Document("", [Section("", health_blocks(summary))]))


def test_a_long_run_keeps_few_samples_and_its_true_peak(monkeypatch):
    temperatures = iter([40] * 101 + [95] + [40] * 100)
    monkeypatch.setattr(health, "MAX_SAMPLES", 20)
    monkeypatch.setattr(host, "family", list)
    monkeypatch.setattr(ascend, "read", lambda *_: Reading(temperature_c=next(temperatures)))
    watcher = HealthMonitor(NPU, DeviceOptions())
    for _ in range(202):
        watcher.sample()
    summary = watcher.summary()
    assert 10 <= len(summary["samples"]) <= 20
    assert (summary["sample_count"], summary["peaks"], summary["hot"]) == (202, {"temperature_c": 95}, True)


@pytest.mark.parametrize(
    ("ours_s", "others_pct"),
    [([0, 10, 20, 30], 0), ([0, 4, 8, 12], 30), ([50, 60, 5, 15], 0)],
    ids=["all ours", "shared", "a descendant is orphaned"],
)
def test_a_cpu_is_shared_by_the_load_that_is_not_ours(monkeypatch, ours_s, others_pct):
    # Two cores over three spans of 10 s, one of them always busy.
    times = namedtuple("times", "user idle")
    clocks, ours = iter([times(at, 0), times(0, at)] for at in (0, 10, 20, 30)), iter(ours_s)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: next(clocks))
    monkeypatch.setattr(host, "_cpu_s", lambda _: next(ours))
    watcher = HealthMonitor(CPU, DeviceOptions())
    for _ in range(3):
        watcher.sample()
    summary = watcher.summary()
    assert (summary["peaks"]["utilization_pct"], summary["others_pct"]) == (50, others_pct)
    assert (
        summary["shared"]
        == any("30% of its cores" in text for text in summary["warnings"])
        == (others_pct > 0)
    )


def test_a_busy_descendant_and_prefects_server_are_ours_and_another_program_is_not(monkeypatch):
    spin = "import time\nwhile time.process_time() < 0.25: pass\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    marks = ("child", "prefect.server.api.server:create_app", "stranger")
    child, server, stranger = (
        subprocess.Popen([sys.executable, "-S", "-c", spin, mark], **pipes) for mark in marks
    )
    with child, server, stranger:
        assert {child.pid, os.getpid()} <= {process.pid for process in host.family()}
        monkeypatch.setattr(host, "family", lambda: [psutil.Process(child.pid)])
        three = [psutil.Process(process.pid) for process in (child, server, stranger)]
        monkeypatch.setattr(psutil, "process_iter", lambda: three)
        for process in (child, server, stranger):
            process.stdout.readline()
        load = host.HostLoad()
        monkeypatch.setattr(load, "_at_start", {})
        assert [pid for pid, _ in load.busiest_others()] == [stranger.pid]


def test_the_report_charts_each_measure_that_was_reported(watcher):
    watcher.sees(3, pids=[STRANGER])
    table, chart = health_blocks(watcher.summary())
    assert (type(table), type(chart)) == (Table, Chart)
    assert table.rows == [[88, 3100, 45, 93.5, 1]]
    assert [trace["y"] for trace in chart.traces] == [[value] * 3 for value in table.rows[0]]
