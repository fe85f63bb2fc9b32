import subprocess
import sys

import pytest

from fusebench.config.device import DeviceOptions
from fusebench.devices.discovery import devices_after, resolve_device
from fusebench.errors import InputError
from tests import standins
from tests.devices import tables

GPUS = [
    {"uuid": "GPU-aa11", "name": "NVIDIA H100, rev 2", "driver_version": "580.65.06"},
    {"uuid": "GPU-bb22", "name": "NVIDIA L4", "driver_version": "580.65.06"},
]


def resolve(name, needs_torch=False, **env):
    return resolve_device(name, DeviceOptions(), env=env, needs_torch=needs_torch)


def packages(folder, **sources):
    """An import path on which these modules hide the installed ones."""
    folder.mkdir()
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    return str(folder)


def test_auto_is_the_cpu_on_a_bare_host_and_starts_no_process(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    device = resolve("auto", needs_torch=True)
    assert (device.name, device.kind, device.lock_id, device.fingerprint["cann"]) == (
        "cpu",
        "cpu",
        "cpu",
        None,
    )


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("npu:0", "Install the Ascend driver.*CANN.*torch_npu"),
        ("cuda", "Install the NVIDIA driver"),
        ("tpu", "Valid"),
    ],
)
def test_an_absent_device_says_what_to_install(name, advice):
    with pytest.raises(InputError, match=advice):
        resolve(name)


def test_an_npu_brings_its_fingerprint_and_canns_environment(ascend_host):
    device = resolve("npu:3")
    assert (device.name, device.lock_id) == ("npu:3", "npu-3")
    assert device.fingerprint == {"device_name": "Ascend910A", "driver": "22.0.3.1", "cann": "9.2.0"}
    assert device.env["ASCEND_HOME_PATH"] == str(ascend_host / "cann")


def test_the_cpu_of_an_ascend_host_gets_canns_environment_too(ascend_host):
    assert "ASCEND_HOME_PATH" in resolve("cpu", needs_torch=True).env


def test_the_lock_follows_the_outer_id_when_devices_are_renumbered(ascend_host):
    device = resolve("npu:1", ASCEND_RT_VISIBLE_DEVICES="4,6")
    assert (device.name, device.lock_id, device.address) == ("npu:1", resolve("npu:6").lock_id, ("6", "0"))


@pytest.mark.parametrize(
    ("name", "visible", "message"),
    [
        ("npu:8", None, "has only npu:0 to npu:7"),
        ("npu:4", "4", "ASCEND_RT_VISIBLE_DEVICES=4 leaves only npu:0"),
        ("npu:0", "", "leaves no device"),
        ("npu:1", "2,9,3", "leaves only npu:0"),
        ("npu:1", "2, 3", "leaves only npu:0"),
        ("npu:0", "3,1", "ascending"),
    ],
)
def test_an_index_out_of_reach_says_which_there_are(ascend_host, name, visible, message):
    with pytest.raises(InputError, match=message):
        resolve(name, **({} if visible is None else {"ASCEND_RT_VISIBLE_DEVICES": visible}))


@pytest.mark.parametrize(
    ("table", "mapping", "name", "expected"),
    [
        (
            tables.a2(card=5),
            "NPU ID  Chip ID  Chip Logic ID  Chip Name\n5 0 0 Ascend 910B4",
            "npu:0",
            "npu-5",
        ),
        (tables.A3, tables.A3_MAP, "npu:1", "npu-5"),
        (tables.A3, "", "npu:1", "npu-5"),
    ],
    ids=["one chip a card", "two chips a card", "no map"],
)
def test_in_a_container_the_lock_is_the_hosts_card(tmp_path, export, table, mapping, name, expected):
    export(standins.npu_smi(tmp_path, table, mapping) | standins.cann(tmp_path / "cann"))
    assert resolve(name).lock_id == expected


def test_device_files_stand_in_for_an_npu_smi_that_fails(tmp_path, export):
    export(standins.npu_smi(tmp_path, "") | standins.cann(tmp_path / "cann"))
    with pytest.raises(InputError, match="dcmi module initialize failed"):
        resolve("npu:0")
    (tmp_path / "dev").mkdir()
    for name in ("davinci10", "davinci2", "davinci_manager"):
        (tmp_path / "dev" / name).touch()
    assert [resolve(name).lock_id for name in ("npu:0", "npu:1")] == ["npu-2", "npu-10"]


def test_an_npu_without_cann_says_so(tmp_path, export):
    export(standins.npu_smi(tmp_path, tables.a2()))
    with pytest.raises(InputError, match=r"CANN was not found\. Install"):
        resolve("npu:0")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"torch_npu": "raise ModuleNotFoundError(name='torch_npu')"}, "has no torch_npu. Install"),
        ({"torch_npu": "raise ImportError('undefined symbol: _ZN3c10')"}, "undefined symbol"),
        ({"torch_npu": "import os; os._exit(9)"}, "exited with status 9"),
    ],
)
def test_an_interpreter_that_cannot_use_the_npu_fails_it_and_auto_says_why(
    ascend_host, caplog, sources, message
):
    path = packages(ascend_host / "broken", torch="", **sources)
    with pytest.raises(InputError, match=message):
        resolve("npu:0", needs_torch=True, PYTHONPATH=path)
    assert resolve("auto", needs_torch=True, PYTHONPATH=path).name == "cpu"
    assert message in caplog.text
    assert resolve("auto", PYTHONPATH=path).name == "npu:0"


def test_a_missing_interpreter_is_named(ascend_host):
    with pytest.raises(InputError, match="Cannot start /absent/python"):
        resolve_device("npu:0", DeviceOptions(), python="/absent/python")


@pytest.mark.parametrize("visible", ["1", "1,0", "GPU-bb", "1,7,0"])
def test_a_gpu_is_locked_by_its_uuid(tmp_path, export, visible):
    export(standins.nvidia_smi(tmp_path, GPUS))
    device = resolve("cuda:0", CUDA_VISIBLE_DEVICES=visible)
    assert device.lock_id == resolve("cuda:1").lock_id == "cuda-GPU-bb22"
    assert device.env == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@pytest.mark.parametrize(("count", "expected"), [(0, "cpu"), (2, "cuda:0")])
def test_auto_takes_a_gpu_only_if_torch_sees_it(tmp_path, export, count, expected):
    export(standins.nvidia_smi(tmp_path, GPUS))
    torch = f"__version__ = '2.9.0'\nclass cuda:\n    device_count = lambda: {count}"
    assert (
        resolve("auto", needs_torch=True, PYTHONPATH=packages(tmp_path / "site", torch=torch)).name
        == expected
    )
    assert resolve("cuda:0").fingerprint["device_name"] == "NVIDIA H100, rev 2"
    assert resolve("auto", CUDA_VISIBLE_DEVICES="-1").name == "cpu"


def test_resolving_an_npu_imports_no_torch_here(ascend_host, export):
    torch = "__version__ = '2.9.0'\nclass npu:\n    device_count = lambda: 8"
    export({"PYTHONPATH": packages(ascend_host / "light", torch=torch, torch_npu="")})
    code = (
        "import sys; from fusebench.devices.discovery import *;"
        "print(resolve_device('auto', DeviceOptions()).name, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["npu:0", "False"]


@pytest.mark.parametrize(
    ("table", "boards", "name"),
    [
        (tables.A3, {"board_chip": tables.board("Ascend910", "9382")}, "Ascend910_9382"),
        (
            tables.A3.replace("Ascend910", "910C1"),
            {"board_chip": tables.board("Ascend910", "9391")},
            "Ascend910_9391",
        ),
        (tables.ONE_CELL_A_FIELD, {"board": tables.board("Ascend950PR", "9579")}, "Ascend950PR_9579"),
        (tables.A3, {}, "Ascend910"),
        (tables.a2(), {}, "Ascend910B4"),
    ],
    ids=["A3", "A3 on an old driver", "950", "no board", "A2"],
)
def test_every_flow_gets_the_name_that_the_runtime_gives_the_chip(tmp_path, export, table, boards, name):
    export(standins.npu_smi(tmp_path, table, **boards) | standins.cann(tmp_path / "cann"))
    assert resolve_device("npu:0", DeviceOptions(), needs_torch=False).fingerprint["device_name"] == name


def test_launch_settings_are_in_the_fingerprint_whoever_set_them(ascend_host, export):
    export({"TASK_QUEUE_ENABLE": "2", "CPU_AFFINITY_CONF": "1"})
    device = resolve_device("npu:0", DeviceOptions(), env={"CPU_AFFINITY_CONF": "2"}, needs_torch=False)
    assert {"TASK_QUEUE_ENABLE": "2", "CPU_AFFINITY_CONF": "2"}.items() <= device.fingerprint.items()
    assert "ASCEND_LAUNCH_BLOCKING" not in device.fingerprint


def test_a_run_is_told_at_its_start_what_canns_compiler_will_miss(
    tmp_path, corpus, export, caplog, monkeypatch
):
    export(standins.ascend_machine(tmp_path, corpus, lacking=["decorator"]))
    monkeypatch.setattr("fusebench.devices.discovery.why_unusable", lambda *_: None)
    resolve_device("npu:0", DeviceOptions())
    assert "pip install decorator" in caplog.text


def test_ranks_take_the_next_devices_and_more_than_there_are_is_refused(ascend_host):
    env = {"ASCEND_RT_VISIBLE_DEVICES": "1,4,6"}
    first = resolve("npu:1", **env)
    assert [(device.name, device.lock_id) for device in devices_after(first, 2, env)] == [("npu:2", "npu-6")]
    with pytest.raises(InputError, match=r"3 ranks need npu:1 to npu:3, but .* only npu:0 to npu:2"):
        devices_after(first, 3, env)
