import json
import shutil
import sqlite3
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from fusebench.config.device import DeviceOptions
from fusebench.devices.discovery import resolve_device
from fusebench.doctor import archive
from fusebench.doctor.checks import DeviceChecks
from fusebench.doctor.self_test import with_self_test
from fusebench.doctor.survey import survey
from fusebench.doctor.views import doctor_document
from tests import hollow, standins
from tests.autofuse import ge_standins
from tests.custom_kernels import msprof_op_standin
from tests.devices import tables

pytestmark = pytest.mark.slow

SECRET = "canary-0123456789"


def statuses(findings):
    return {check["name"]: check["status"] for check in findings["self_test"]["checks"]}


def members(path):
    with zipfile.ZipFile(path) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def test_on_an_ascend_host_a_crash_hides_no_other_check_and_the_archive_has_the_evidence(tmp_path):
    env = {"HOLLOW_FAULT": "aclnnConvolution", "HOLLOW_LOG": tmp_path / "kernels.log", "LOGNAME": "zhangsan"}
    env |= {"HF_TOKEN": SECRET, "ASCEND_WORK_PATH": f"{tmp_path}/zhangsan/{SECRET}", "UNRELATED": "private"}
    command = [
        sys.executable,
        "-m",
        "fusebench",
        "doctor",
        "--self-test",
        "--json",
        "--out",
        tmp_path / "out",
    ]
    findings = json.loads(hollow.run(*command, env=env, status=1))
    found = statuses(findings)
    assert {name: status for name, status in found.items() if status != "passed"} == {
        **dict.fromkeys(("convolution, 2-D", "convolution, 3-D", "1x1 convolution as matmul"), "failed"),
        **dict.fromkeys(("compile", "profile as a database", "GE replay"), "skipped"),
        **dict.fromkeys(("msprof op", "msprof op simulator"), "skipped"),
    }, findings["self_test"]
    assert {"two groups of ranks", "fused RMSNorm, bfloat16", "Profiler", "msprof"} <= set(found)
    assert [device["temperature_c"] for device in findings["devices"]] == [None, 40, 40]
    assert findings["cann"]["version"] == "9.1.0"
    assert findings["archive"] in doctor_document(findings).sections[-1].blocks[-1].text
    assert {"worker.log", "msprof.log"} <= set(json.loads(Path(findings["report"]).read_text())["logs"])

    files = members(findings["archive"])
    assert statuses(json.loads(files["report.json"])) == found
    assert b"SideFault" in files["tracebacks/convolution_2-D.txt"]
    assert b"--task-time=l1" in files["commands.txt"]
    assert b"910B4" in files["machine/npu-smi_info.txt"]
    assert json.loads(files["machine/packages.json"])["torch_npu"] == "2.13.0"
    assert "device=None" in json.loads(files["machine/signatures.json"])[0]["torch_npu.npu.synchronize"]
    environment = json.loads(files["machine/environment.json"])
    assert environment["ASCEND_WORK_PATH"].endswith("/xxx/***") and "UNRELATED" not in environment
    for ending in ("kernels.log", "kernel_details.csv", "ascend_toolkit_install.info"):
        assert any(name.endswith(ending) for name in files), ending
    assert not any(word in data for data in files.values() for word in (SECRET.encode(), b"zhangsan"))


def test_msprof_op_and_its_simulator_are_tried_and_read(ascend_host, corpus):
    msprof_op_standin.install(ascend_host / "cann", corpus)
    (ascend_host / "cann" / "tools" / "simulator" / "Ascend910A").mkdir()
    device = resolve_device("npu:1", DeviceOptions(), needs_torch=False)
    # An interpreter that does nothing, since the stand-in replays a real capture.
    checks = DeviceChecks(device, shutil.which("true"), ascend_host)
    assert checks.kernel().startswith("read ") and checks.kernel(simulated=True).startswith("read ")


def test_the_ge_replay_is_tried_even_where_torch_cannot_load(tmp_path, corpus, export):
    env, _ = ge_standins.ge_machine(tmp_path, corpus)
    export(env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{ge_standins.library().parent}:{tmp_path}"})
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    findings = with_self_test(survey(), None, tmp_path / "out")
    tried = {name: status for name, status in statuses(findings).items() if status != "skipped"}
    assert tried == {"health": "passed", "load": "failed", "GE replay": "passed"}, findings["self_test"]
    assert "undefined symbol" in findings["problems"][0]
    files = members(findings["archive"])
    assert b"undefined symbol" in files["worker.log"] and "ge/replay.json" in files


def test_an_npu_without_cann_fails_the_self_test_with_an_archive(tmp_path, export):
    export(standins.npu_smi(tmp_path, tables.a2()))
    findings = with_self_test(survey(), None, tmp_path / "out")
    (check,) = findings["self_test"]["checks"]
    assert (check["status"], "CANN was not found" in check["detail"]) == ("failed", True)
    assert b"910B4" in members(findings["archive"])["machine/npu-smi_info.txt"]


def test_an_interrupted_self_test_still_writes_its_archive(tmp_path, monkeypatch):
    def hang(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(DeviceChecks, "load", hang)
    report = json.loads(members(with_self_test(survey(), "cpu", tmp_path)["archive"])["report.json"])
    assert report["self_test"]["checks"][0]["detail"] == "interrupted"


@pytest.mark.long
def test_the_self_test_runs_for_real_on_the_cpu(tmp_path):
    findings = with_self_test(survey(), "cpu", tmp_path)
    assert list(statuses(findings).values()) == ["passed"] * 16, findings["self_test"]


def test_the_archive_masks_every_kind_of_file_and_leaves_each_one_readable(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "zhangsan")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setattr("socket.gethostname", lambda: "npu")
    (folder := tmp_path / "in").mkdir()
    (folder / "zhangsan_1.log").write_bytes(
        b"\xff npu:0 of zhangsan@npu in /home/lisi/x\n" + b"filler\n" * 10**6 + b"end"
    )
    (folder / "a.json").write_text(json.dumps({"said": 'one\nzhangsan "https://h/?token=abc"'}))
    (folder / "secret.bin").write_bytes(b"\0" + SECRET.encode())
    (folder / "large.bin").write_bytes(bytes(archive.MAX_FILE_BYTES + 1))
    (folder / "link").symlink_to(__file__)
    with closing(sqlite3.connect(folder / "a.db")) as database:
        database.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES ('by', 'zhangsan');")
    archive.write_archive(folder, tmp_path / "out.zip")
    files = members(tmp_path / "out.zip")
    assert set(files) == {"xxx_1.log", "a.json", "a.db", "left-out.txt"}
    assert files["xxx_1.log"].startswith(b"\xff npu:0 of xxx@xxx in /home/xxx/x\n")
    assert files["xxx_1.log"].endswith(b"end") and len(files["xxx_1.log"]) < 2 << 20
    assert json.loads(files["a.json"]) == {"said": 'one\nxxx "https://h/?token=***"'}
    assert files["left-out.txt"].split()[::3] == [b"secret.bin", b"large.bin"]
    (tmp_path / "a.db").write_bytes(files["a.db"])
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        assert database.execute("SELECT * FROM t").fetchall() == [("by", "xxxxxxxx")]
