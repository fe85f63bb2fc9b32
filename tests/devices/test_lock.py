import logging
import os
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusebench.devices.discovery import Device
from fusebench.devices.lock import hold, lock_folder
from fusebench.errors import FusebenchError

NPU = Device("npu:0", "npu", "npu-4")
HOLDER = """
import subprocess, sys
from fusebench.devices.discovery import Device
from fusebench.devices.lock import hold
with hold(Device("npu:4", "npu", "npu-4"), 0, "nightly \\x1b[2J"):
    child = subprocess.Popen(["cat"], close_fds=False)
    print("held", flush=True)
    child.wait()
"""


def test_a_killed_holder_frees_the_device_though_its_child_lives(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fusebench")
    env = {**os.environ, "FUSEBENCH_HOME": str(tmp_path / "another-home")}
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as holder:
        assert holder.stdout.readline() == b"held\n"
        named = rf"npu:0 is still held by nightly \[2J \(process {holder.pid},"
        with pytest.raises(FusebenchError, match=named) as refused, hold(NPU, 0.3, "mine"):
            pass
        assert refused.value.exit_code == 1
        holder.kill()
        with hold(NPU, 60, "mine"):
            assert "mine" in (lock_folder() / "npu-4.lock").read_text()
        holder.stdin.close()


def test_a_waiter_says_whom_it_waits_for_and_then_gets_its_turn(caplog):
    caplog.set_level(logging.INFO, "fusebench")

    def wait():
        with hold(NPU, 60, "second"):
            return "got it"

    with ThreadPoolExecutor() as pool:
        with hold(NPU, 0, "first"):
            waiter = pool.submit(wait)
            while "Waiting for npu:0, which is held by first" not in caplog.text:
                assert not waiter.done()
                time.sleep(0.01)
        assert waiter.result() == "got it"


def test_holders_never_overlap():
    inside = threading.Lock()

    def take_turn(number):
        with hold(NPU, 60, str(number)):
            alone = inside.acquire(blocking=False)
            time.sleep(0.01)
            inside.release()
            return alone

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(take_turn, range(12)))


def test_other_devices_stay_free_and_an_error_releases():
    with pytest.raises(KeyError), hold(NPU, 0, "a"), hold(Device("npu:0", "npu", "npu-5"), 0, "b"):
        raise KeyError
    with hold(NPU, 0, "c"):
        assert sorted(path.name for path in lock_folder().iterdir()) == ["npu-4.lock", "npu-5.lock"]


def test_other_users_can_use_the_files_whatever_our_umask():
    before = os.umask(0o077)
    try:
        with hold(NPU, 0, "a"):
            modes = [
                stat.S_IMODE(path.stat().st_mode) for path in (lock_folder(), lock_folder() / "npu-4.lock")
            ]
    finally:
        os.umask(before)
    assert modes == [0o1777, 0o666]


def test_a_link_in_the_locks_place_never_changes_its_target(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("kept")
    lock_folder().mkdir()
    (lock_folder() / "npu-4.lock").symlink_to(notes)
    (lock_folder() / "cpu.lock").hardlink_to(notes)
    with pytest.raises(FusebenchError, match="Set FUSEBENCH_LOCK_DIR"), hold(NPU, 0, "a"):
        pass
    with hold(Device("cpu", "cpu", "cpu"), 0, "a"):
        pass
    assert notes.read_text() == "kept"
