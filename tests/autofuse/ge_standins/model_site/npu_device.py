"""The TensorFlow 2 adapter with GE behind it. It writes a planted file only if the real one would."""

import os
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from standin_device import MACHINE, flags, fusion_is_on, log

STEP_S = {False: 0.012, True: 0.002}


@dataclass(slots=True)
class _DumpConfig:
    enable_dump: bool = False
    enable_dump_debug: bool = False
    dump_path: str = ""
    dump_mode: str = "output"
    dump_step: str | None = None


_options = SimpleNamespace(dump_config=_DumpConfig())
_opened = []
_iterations = []


def global_options():
    return _options


def open():
    dump = replace(_options.dump_config)
    assert not dump.enable_dump or (Path(dump.dump_path).is_dir() and not dump.enable_dump_debug)
    _opened.append(dump)
    variables = {
        name: os.environ.get(name) for name in ("AUTOFUSE_FLAGS", "AUTOFUSE_DFX_FLAGS", "ASCEND_DEVICE_ID")
    }
    log("open", on=fusion_is_on(), dumps=dump.enable_dump, dump_step=dump.dump_step, **variables)
    return SimpleNamespace(as_default=lambda: None)


def run_iteration():
    (dump,), number = _opened, len(_iterations)
    _iterations.append(number)
    planted = MACHINE / ("on" if fusion_is_on() else "off")
    if number == 0:
        _compile(planted, dump)
    if dump.enable_dump and (dump.dump_step is None or str(number) in dump.dump_step.split("|")):
        assert dump.dump_mode == "all", "the planted dumps have inputs, which no other mode writes"
        shutil.copytree(planted / "dump", Path(dump.dump_path, f"20260101000000/0/ge_default_1/1/{number}"))
    time.sleep(STEP_S[fusion_is_on()])


def _compile(planted, dump):
    time.sleep(0.05)
    if dump.enable_dump:
        root = os.environ.get("ASCEND_DUMP_PATH") or os.environ.get("DUMP_GRAPH_PATH", ".")
        shutil.copytree(planted / "graphs", Path(root, f"pid_{os.getpid()}_deviceid_0"))
    if fusion_is_on() and flags("AUTOFUSE_DFX_FLAGS").get("--subgraph_recover") == "true":
        shutil.copytree(planted / "subgraphs", "subgraph_recover", dirs_exist_ok=True)
