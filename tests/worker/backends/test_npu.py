import sys

import pytest

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import WorkloadError


def test_without_torch_npu_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(WorkloadError, match=r"Cannot import torch_npu.*Install CANN"):
        create_backend("npu:0")
