"""The state that the stand-ins share inside one process, and the database that their profilers write.

Paths are in hicann/ge v9.1.0.
"""

import atexit
import hashlib
import json
import os
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from standin_graphs import Loaded

MACHINE = Path(os.environ["GE_STANDIN_MACHINE"])
PIPES = ("aic_scalar", "aic_mte2", "aiv_scalar", "aiv_vec", "aiv_mte2", "aiv_mte3")
# Thousands of times any planted kernel time, so that wall time cannot pass for it.
COMPILE_S = 0.01
COLD_FACTOR = 5
BYTES = {0: 4, 1: 2, 2: 1, 3: 4, 9: 8, 12: 1, 27: 2}

state = {"ge": False, "acl": False, "device": None, "context": None, "options": {}}
tasks, ranges, warm = [], [], set()


def log(call, **facts):
    with (MACHINE / "ge_calls.jsonl").open("a") as file:
        file.write(json.dumps({"call": call, "pid": os.getpid(), **facts}) + "\n")


def flags(variable="AUTOFUSE_FLAGS"):
    return dict(item.split("=", 1) for item in os.environ.get(variable, "").split(";") if item)


def fusion_is_on():
    return flags().get("--enable_autofuse") == "true"


def passes():
    return flags().get("--autofuse_enable_pass", "").split(",")


def planted_operators():
    return json.loads((MACHINE / "planted.json").read_text())


def ge_device():
    """Only an option moves GE from device 0 (compiler/api/gelib/gelib.cc:281-296)."""
    return int(state["options"].get("ge.exec.deviceId", 0))


def forces_fp16():
    """compiler/engines/nn_engine/utils/common/fe_context_utils.cc:54-94: inference defaults to fp16."""
    default = "fp16" if state["options"].get("ge.graphRunMode", "1") == "0" else "origin"
    return state["options"].get("ge.exec.precision_mode_v2", default) == "fp16"


def start_range(message):
    assert isinstance(message, str) and 0 < len(message) < 156
    ranges.append([message, time.time_ns(), None])
    return len(ranges)


def end_range(number):
    assert ranges[number - 1][2] is None
    ranges[number - 1][2] = time.time_ns()


def report(what, path):
    """Through C's own buffer, as the library does."""
    import ctypes

    message = f"{what} failed, the error code is 1343225857, the graphPath is {path}"
    ctypes.CDLL(None).puts(os.fsencode(f"[ERROR] [execute_graph.cpp:55] {message}"))


def execute_graph(graph_path, inputs_data, inputs_shape, inputs_dtype, outputs_data):
    """Like the library, it returns nothing, and only prints a failure."""
    import gc

    assert isinstance(graph_path, str) and all(
        isinstance(tensors, list) for tensors in (inputs_data, outputs_data)
    )
    buffers = [memoryview(array) for array in inputs_data]
    name = Path(graph_path).name.removesuffix("_origin_subgraph.air").removesuffix(".txt")
    threads = len(sys._current_frames())
    on, given = fusion_is_on(), os.environ.get("AUTOFUSE_FLAGS")
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    card = int(visible.split(",")[ge_device()]) if visible else ge_device()
    log("execute_graph", name=name, on=on, flags=given, collecting=gc.isenabled(), threads=threads, card=card)
    planted = planted_operators().get(name, {"fault": None, "compile_s": 0})
    fault = planted["fault"] if on else None
    time.sleep(600 if fault == "hangs" else COMPILE_S + planted["compile_s"])
    state["context"] = "GE's own"
    if fault == "crashes":
        os._exit(139)
    if fault == "raises":
        raise RuntimeError("bad cast")
    state["broken"] = state.get("broken") or fault == "breaks_the_device"
    if fault == "silent" or state["broken"]:
        return
    received = []
    for buffer, shape, dtype in zip(buffers, inputs_shape, inputs_dtype, strict=True):
        size = BYTES[dtype]
        for axis in shape:
            size *= axis
        assert buffer.c_contiguous and buffer.nbytes == size, "the library would read other memory"
        received.append([list(shape), dtype, hashlib.sha256(buffer).hexdigest()])
    try:
        graph = Loaded(Path(graph_path))
        if (
            not state["ge"]
            or received != planted.get("inputs", received)
            or len(received) != len(graph.inputs)
        ):
            raise ValueError("the inputs are not the graph's")
        kernels = _planted_kernels(planted) if "inputs" in planted else _run(name, graph, inputs_data)
    except (OSError, ValueError):
        report("RunGraph", graph_path)
        return
    # op_dtype_selection_strategy_force_fp16.cc:34-36 matches fp32 and bf16 as fp16. Fusion absorbs the Casts.
    if not on and (forces_fp16() or planted["fault"] == "casts") and {0, 27} & set(inputs_dtype):
        kernels = [_kernel("Cast", 2), *kernels, _kernel("Cast", 2)]
    if ge_device() != state["device"]:
        # The profiler is watching another device.
        return
    factor = 1 if name in warm else COLD_FACTOR
    warm.add(name)
    for kernel in kernels:
        start = time.time_ns()
        tasks.append((kernel, start, start + round(1000 * factor * kernel["us"])))
        time.sleep(0.001)
    if fault == "fails_late_and_crashes_at_exit":
        atexit.register(os._exit, 139)
    if fault in ("fails_late", "fails_late_and_crashes_at_exit"):
        report("RunGraph", graph_path)


def _kernel(op_type, us):
    return {"name": op_type.lower(), "type": op_type, "us": us, "pipes": (0, 0, 0.1, 0.2, 0.3, 0.4)}


def _planted_kernels(planted):
    fuses = fusion_is_on() and planted["needs_pass"] in (None, *passes())
    return planted["on" if fuses or planted["fault"] == "always_fused" else "off"]


def _run(name, graph, arrays):
    """An unfused operator takes 2 us. A fused one takes 1 us, and 1 more for each tensor that it loads."""
    log("output", name=name, sha256=hashlib.sha256(graph.run(arrays).tobytes()).hexdigest())
    if fusion_is_on() and graph.fuses(passes()):
        return [_kernel("AscBackend", 1 + len(graph.inputs))]
    # A profile names a kernel after its node (runtime/v1/graph/load/model_manager/davinci_model.cc).
    return [_kernel(op_type, 2) | {"name": node} for node, op_type in graph.kernels.items()]


def write_database(path):
    strings = {}

    def text(value):
        return strings.setdefault(value, len(strings))

    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(
            """PRAGMA synchronous = OFF;
            CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT);
            CREATE TABLE TASK (startNs, endNs, deviceId, connectionId, globalTaskId, taskType, streamId);
            CREATE TABLE COMPUTE_TASK_INFO (name, globalTaskId, blockDim, taskType, opType);
            CREATE TABLE TASK_PMU_INFO (globalTaskId, name, value);
            CREATE TABLE MSTX_EVENTS (startNs, endNs, eventType, rangeId, message, globalTid, connectionId);
            """
        )
        for number, (kernel, start, end) in enumerate(tasks):
            core = text("AI_VECTOR_CORE" if kernel["pipes"] else "AI_CPU")
            db.execute(
                "INSERT INTO TASK VALUES (?,?,?,?,?,?,2)", (start, end, state["device"], number, number, core)
            )
            described = (text(kernel["name"]), number, core, text(kernel["type"]))
            db.execute("INSERT INTO COMPUTE_TASK_INFO VALUES (?,?,8,?,?)", described)
            for pipe, us in zip(PIPES, kernel["pipes"] or (), strict=False):
                db.execute(
                    "INSERT INTO TASK_PMU_INFO VALUES (?,?,?)", (number, text(f"{pipe}_time"), 1000 * us)
                )
        for number, (message, start, end) in enumerate(ranges):
            db.execute(
                "INSERT INTO MSTX_EVENTS VALUES (?,?,2,?,?,1,4294967295)", (start, end, number, text(message))
            )
        db.executemany(
            "INSERT INTO STRING_IDS VALUES (?,?)", [(key, value) for value, key in strings.items()]
        )
