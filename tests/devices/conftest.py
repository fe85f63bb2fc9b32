import pytest

from fusebench.devices import ascend, cann, nvidia
from tests import standins


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
    """No accelerator and no CANN, whatever the machine that runs the tests has."""
    monkeypatch.setattr(ascend, "DEVICE_FILES", str(tmp_path / "dev" / "davinci"))
    find_tool, real_tool = nvidia.tool, nvidia.tool()
    monkeypatch.setattr(nvidia, "tool", lambda: None if find_tool() == real_tool else find_tool())
    monkeypatch.setattr(ascend, "_TOOL_FOLDERS", ())
    monkeypatch.setattr(cann, "INSTALL_ROOTS", (str(tmp_path / "Ascend"),))
    monkeypatch.setenv("FUSEBENCH_LOCK_DIR", str(tmp_path / "locks"))
    for name in (
        "ASCEND_HOME_PATH",
        "ASCEND_TOOLKIT_HOME",
        "ASCEND_RT_VISIBLE_DEVICES",
        "CUDA_VISIBLE_DEVICES",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def export(monkeypatch):
    def export(env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)

    return export


@pytest.fixture
def ascend_host(tmp_path, corpus, export):
    export(standins.ascend_machine(tmp_path, corpus))
    return tmp_path
