import subprocess
import sys

import pytest

from fusebench.config.validation import validate
from fusebench.config.variant import Variant
from fusebench.errors import InputError
from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.traits import catalogue
from fusebench.worker.workloads.base import Workload


def test_the_host_checks_every_entrys_options_without_torch():
    script = "import sys, fusebench.config.variant; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"threads": 0}, "greater than 0"),
        ({"name": "threads"}, "needs 'count'"),
        ({"autocast": {"frozen": True}}, "an option of torch_compile, not of autocast"),
        ({"step_cache": {"layers": "blocks"}}, "not of step_cache"),
        ({"fused_gate": {"layers": []}}, "at least 1"),
    ],
)
def test_an_option_is_checked_by_its_type_and_its_owner(entry, message):
    with pytest.raises(InputError, match=message):
        validate(Variant, {"name": "v", "optimizations": [entry]})


def test_the_settings_worth_trying_are_valid():
    tried = [
        {"name": name, **one} for name, traits in catalogue().items() for one in traits.get("tries", [{}])
    ]
    for one in tried:
        options = {key: value for key, value in one.items() if key != "devices"}
        assert Variant(name="v", optimizations=[options]).optimizations[0].name == one["name"]


def test_conflicts_and_unsuited_devices_are_refused(monkeypatch):
    traits = catalogue()["autocast"] | {"conflicts": ["torch_compile"], "devices": ["npu"]}
    monkeypatch.setitem(catalogue(), "autocast", traits)
    with pytest.raises(InputError, match="autocast cannot be combined with torch_compile"):
        validate(Variant, {"name": "v", "optimizations": ["torch_compile", "autocast"]})
    with pytest.raises(NotApplied, match="it is for npu"):
        LoadedSide(Workload(lambda: int, int), create_backend("cpu"), [{"name": "autocast"}])
