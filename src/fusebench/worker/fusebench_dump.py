"""Turns on Ascend's data dump in a TensorFlow script. One file, for Python 3.7 and up: copy it freely.

TensorFlow 1.15:    session = tf.Session(config=fusebench_dump.session_config(config))
TensorFlow 2.6.5:   fusebench_dump.configure_npu_device(), before npu_device.open()
To time the model:  with fusebench_dump.step(): ...

fusebench puts this file on the script's import path and says through the environment whether and where
to dump. In any other run nothing is dumped or recorded, unless a path is passed.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DUMP_PATH = "FUSEBENCH_DUMP_PATH"
DUMP_STEP = "FUSEBENCH_DUMP_STEP"
STEP_TIMES = "FUSEBENCH_STEP_TIMES"

_OPTIMIZER = "NpuOptimizer"


def session_config(config: Any = None, path: str | None = None, steps: str | None = None) -> Any:
    """Set `config`, or a new ConfigProto, to run on the NPU and to dump. It is for TensorFlow 1.15."""
    if config is None:
        import tensorflow as tf

        config = tf.compat.v1.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    existing = [optimizer for optimizer in rewrites.custom_optimizers if optimizer.name == _OPTIMIZER]
    optimizer = existing[0] if existing else rewrites.custom_optimizers.add(name=_OPTIMIZER)
    rewrites.remapping = rewrites.OFF
    rewrites.memory_optimization = rewrites.NO_MEM_OPT
    optimizer.parameter_map["use_off_line"].b = True
    for name, value in _options(path, steps).items():
        if isinstance(value, bool):
            optimizer.parameter_map[name].b = value
        else:
            optimizer.parameter_map[name].s = os.fsencode(value)
    return config


def configure_npu_device(path: str | None = None, steps: str | None = None) -> None:
    """Set TensorFlow 2.6.5 to dump. Call it before `npu_device.open()`, which reads the options once."""
    import npu_device

    for name, value in _options(path, steps).items():
        setattr(npu_device.global_options().dump_config, name, value)


@contextmanager
def step() -> Iterator[None]:
    """Time one iteration. Fetch a result inside the block, so that the device has finished."""
    started = time.perf_counter()
    yield
    elapsed_s = time.perf_counter() - started
    if os.environ.get(STEP_TIMES):
        with Path(os.environ[STEP_TIMES]).open("a") as file:
            file.write(f"{elapsed_s!r}\n")


def _options(path: str | None, steps: str | None) -> dict[str, bool | str]:
    if os.environ.get(STEP_TIMES):
        # Dumping would be most of the time that is being measured.
        return {"enable_dump": False}
    path = os.environ.get(DUMP_PATH) or path
    if not path:
        return {}
    folder = Path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "enable_dump": True,
        # The two exclude each other.
        "enable_dump_debug": False,
        "dump_path": str(folder),
        # The default leaves out the inputs, which a replay needs.
        "dump_mode": "all",
        "dump_step": os.environ.get(DUMP_STEP) or steps or "0",
    }
