"""What the tests of the catalogue on the hollow card share."""

from collections import Counter

import pytest
import torch

from fusebench.worker.backends import create_backend
from fusebench.worker.optimizations.runtime.inline import is_a2_or_later
from tests.hollow import launched, off_the_fast_path

DEVICE = "npu:1"


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """Opens the card. Calling the fixture gives the card another name."""

    def rename(name):
        monkeypatch.setenv("HOLLOW_SOC", name)
        monkeypatch.setattr(torch.npu, "get_device_name", lambda *_: name)
        is_a2_or_later.cache_clear()

    create_backend(DEVICE)
    torch.manual_seed(0)
    yield rename
    is_a2_or_later.cache_clear()


def kernels(arm, reads=0):
    """Return the kernels of a step without the arm's changes, and with them. These must stay on the card."""
    with launched() as before:
        arm.stepper()
    with arm.active():
        arm.step(), arm.step()
        with launched() as after:
            arm.step()
    assert Counter(off_the_fast_path(after)) <= Counter(off_the_fast_path(before) + ["read"] * reads)
    return [Counter(name.removeprefix("aclnn") for name in names) for names in (before, after)]
