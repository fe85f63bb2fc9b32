"""The TensorFlow 2 adapter with GE behind it. It writes a file only if the real one would.

It follows tf_adapter_2.x/python/npu_device/ of hicann/tensorflow 82957b9, and hicann/ge v9.1.0. On a machine
with planted operators it leaves their files; on any other, those of the script's own graph.
"""

import os
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from standin_device import MACHINE, flags, fusion_is_on, log, passes, planted_operators
from standin_graphs import compile_model, fusions, in_order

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
_compiled = []


def global_options():
    return _options


def open():
    dump = replace(_options.dump_config)
    assert not dump.enable_dump or (Path(dump.dump_path).is_dir() and not dump.enable_dump_debug)
    # base/common/dump/dump_properties.cc:39-67
    sets = [list(map(int, part.split("-"))) for part in (dump.dump_step or "0").split("|")]
    assert len(sets) <= 100 and all(len(bounds) == 1 or bounds[0] < bounds[1] for bounds in sets)
    _opened.append(dump)
    variables = {
        name: os.environ.get(name) for name in ("AUTOFUSE_FLAGS", "AUTOFUSE_DFX_FLAGS", "ASCEND_DEVICE_ID")
    }
    log("open", on=fusion_is_on(), dumps=dump.enable_dump, dump_step=dump.dump_step, **variables)
    return SimpleNamespace(as_default=lambda: None)


def run_iteration(trace):
    (dump,), number = _opened, len(_iterations)
    _iterations.append(number)
    if number == 0:
        time.sleep(0.05)
        _compiled.append(_compile(trace, dump))
    if dump.enable_dump and (dump.dump_step is None or str(number) in dump.dump_step.split("|")):
        assert dump.dump_mode == "all", "these dumps have inputs, which no other mode writes"
        shutil.copytree(
            _compiled[0] / "dump", Path(dump.dump_path, f"20260101000000/0/ge_default_1/1/{number}")
        )
    time.sleep(STEP_S[fusion_is_on()])


def _compile(trace, dump):
    made = MACHINE / ("on" if fusion_is_on() else "off")
    if not planted_operators():
        made, nodes = Path(tempfile.mkdtemp(dir=MACHINE)), in_order(trace())
        # graph_metadef/graph/utils/graph_utils.cc:1090
        weights = os.environ.get("DUMP_GE_GRAPH") == "1"
        compile_model(made, nodes, fusions(nodes, passes()) if fusion_is_on() else [], weights)
    # graph_utils.cc:767-796
    folder = Path(os.environ.get("DUMP_GRAPH_PATH", "."), f"pid_{os.getpid()}_deviceid_0")
    if "NPU_COLLECT_PATH" in os.environ:
        folder = Path(os.environ["NPU_COLLECT_PATH"], f"extra-info/graph/{os.getpid()}_0")
    for graph in (made / "graphs").iterdir():
        if _is_dumped(graph.stem.split("_", 5)[-1], dump):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(graph, folder)
    if fusion_is_on() and flags("AUTOFUSE_DFX_FLAGS").get("--subgraph_recover") == "true":
        shutil.copytree(made / "subgraphs", "subgraph_recover", dirs_exist_ok=True)
    return made


def _is_dumped(stage, dump):
    """graph_utils.cc:1016-1075. With data dump on, Build always is (graph_manager.cc:4249)."""
    level = os.environ.get("DUMP_GRAPH_LEVEL", "2")
    named = any(word in stage for word in level.split("|"))
    asked = (level == "1" or stage == "Build") if level.isdigit() else named
    return (stage == "Build" and dump.enable_dump) or ("DUMP_GE_GRAPH" in os.environ and asked)
