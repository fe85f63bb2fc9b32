"""As much of torch_npu as finding a device needs, on a host of any size. All else runs on tests/hollow."""

import os
import sys
from types import SimpleNamespace

_INSTALLED = 8

if not os.path.isdir(os.environ.get("ASCEND_OPP_PATH", "")) or (  # noqa: PTH112
    os.environ["ASCEND_HOME_PATH"] not in os.environ.get("LD_LIBRARY_PATH", "")
):
    raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")


def _device_count():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return _INSTALLED if visible is None else len([word for word in visible.split(",") if word])


sys.modules["torch"].npu = SimpleNamespace(device_count=_device_count)
