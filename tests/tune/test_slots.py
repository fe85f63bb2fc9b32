import pytest

from fusebench import runs
from fusebench.config.loading import config_from_data
from fusebench.errors import InputError
from fusebench.tune.slots import open_benches
from tests import standins

GPUS = [
    {"uuid": f"GPU-{at}", "name": name, "driver_version": "580.65.06"}
    for at, name in enumerate(["NVIDIA L4", "NVIDIA L4", "NVIDIA H100"])
]


@pytest.fixture
def benches(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", standins.nvidia_smi(tmp_path, GPUS)["PATH"])

    def opened(devices):
        workload = {"kind": "command", "params": {"command": ["true"]}}
        data = {"flow": "tune", "name": "t", "device": "cuda:1", "workload": workload}
        config = config_from_data(data | {"tune": {"devices": devices}})
        return open_benches(config, runs.start_run("tune", "t", config, tmp_path))

    return opened


def test_each_device_has_one_slot_and_the_run_names_the_configs_own(benches):
    found = benches(["cuda:0", "cuda:1", "cuda:0"])
    assert [one.device.name for one in found] == ["cuda:1", "cuda:0"]
    assert runs.load_result(found[0].run_dir).device == "cuda:1"


def test_a_device_of_another_model_is_refused(benches):
    with pytest.raises(InputError, match=r"cuda:2 \(NVIDIA H100\) is not like cuda:1 \(NVIDIA L4\)"):
        benches(["cuda:2"])
