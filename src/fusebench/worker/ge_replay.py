"""One side of one replay pass: calls ExecuteGraph_C for each operator, with an MSTX range around each call.

A script that needs only Python 3.7, numpy and the vendor's modules: `python ge_replay.py JOB.json`.
Started without a job, it prints where this interpreter finds those modules.
"""

from __future__ import annotations

import faulthandler
import gc
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

LIBRARY = "ExecuteGraph_C"
MODULES = (LIBRARY, "numpy", "acl", "mstx", "ge", "torch", "torch_npu")
PROBE_MARK = "fusebench-modules "

_DOMAIN = "autofuse"

if TYPE_CHECKING:
    # From a message to a context manager that is an MSTX range. Python 3.7 could not evaluate this.
    Marker = Callable[[str], Any]


def _check(call: str, code: int | None) -> None:
    if code:
        raise RuntimeError(f"{call} returned {code}")


@contextmanager
def _under_msprof(job: dict[str, Any]) -> Iterator[Marker]:
    # Revision 26.1: starting and stopping GE is the caller's job, and msprof is our parent.
    # The vendor's modules must be imported in this order.
    acl, mstx, ge_global = map(importlib.import_module, ("acl", "mstx", "ge.ge_global"))
    index = job["device_index"]
    with ExitStack() as undo:
        # Inference would default to fp16. A subgraph already has the types that the model ran in.
        options = {
            "ge.exec.deviceId": str(index),
            "ge.graphRunMode": "0",
            "ge.exec.precision_mode_v2": "origin",
        }
        _check("ge_initialize", ge_global.GeApi.ge_initialize(options))
        undo.callback(ge_global.GeApi.ge_finalize)
        _check("acl.init", acl.init())
        undo.callback(acl.finalize)
        _check("acl.rt.set_device", acl.rt.set_device(index))
        undo.callback(acl.rt.reset_device, index)
        context, code = acl.rt.create_context(index)
        _check("acl.rt.create_context", code)
        undo.callback(acl.rt.destroy_context, context)
        stream, code = acl.rt.ctx_get_current_default_stream()
        _check("acl.rt.ctx_get_current_default_stream", code)

        @contextmanager
        def marked(message: str) -> Iterator[None]:
            # GE's session leaves its own context current, and the range's stream belongs to ours.
            _check("acl.rt.set_context", acl.rt.set_context(context))
            mark = mstx.range_start(message, stream)
            try:
                yield
            finally:
                _check("acl.rt.set_context", acl.rt.set_context(context))
                mstx.range_end(mark)

        yield marked


@contextmanager
def _under_torch_npu(job: dict[str, Any]) -> Iterator[Marker]:
    # Revision 26.0: the library starts and stops GE in every call.
    _, torch_npu = map(importlib.import_module, ("torch", "torch_npu"))
    profiler, mstx = torch_npu.profiler, torch_npu.npu.mstx
    torch_npu.npu.set_device(job["device_index"])
    stream = torch_npu.npu.current_stream()
    recording = profiler.profile(
        activities=[profiler.ProfilerActivity.NPU],
        on_trace_ready=profiler.tensorboard_trace_handler(job["profile_dir"]),
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=profiler.AiCMetrics.PipeUtilization,
            export_type=[profiler.ExportType.Db],
            # Its newer name is mstx, which torch_npu 2.6.0 does not take.
            msprof_tx=True,
            mstx_domain_include=[_DOMAIN],
        ),
    )

    @contextmanager
    def marked(message: str) -> Iterator[None]:
        mark = mstx.range_start(message, stream, domain=_DOMAIN)
        try:
            yield
        finally:
            mstx.range_end(mark, domain=_DOMAIN)

    recording.start()
    try:
        yield marked
    finally:
        recording.stop()


def _load_library(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(LIBRARY, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python extension")
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return library


def _replay(library: Any, operator: dict[str, Any], warmup: int, marked: Marker) -> None:
    import numpy as np

    inputs = operator["inputs"]
    arrays = [np.load(entry["path"], allow_pickle=False) for entry in inputs]
    shapes, dtypes = [entry["shape"] for entry in inputs], [entry["dtype"] for entry in inputs]
    # The library reads Python objects after giving up the interpreter lock. So nothing else may run
    # meanwhile: no collector, no Python thread, and the arrays outlive the call.
    gc.disable()
    try:
        for _ in range(warmup):
            library.execute_graph(operator["subgraph"], arrays, shapes, dtypes, [])
        for message in operator["ranges"]:
            with marked(message):
                library.execute_graph(operator["subgraph"], arrays, shapes, dtypes, [])
    finally:
        gc.enable()


def _note(journal: TextIO, **entry: object) -> None:
    print(json.dumps(entry), file=journal, flush=True)


def run(job: dict[str, Any]) -> None:
    """Replay the operators. The journal notes each start and end, so that a crash names its operator."""
    session = _under_torch_npu if job["revision"] == "26.0" else _under_msprof
    with Path(job["log"]).open("ab") as log:
        # The library prints its failures and returns as if all were well. The caller reads them here.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # Now, so that the first operator's time limit does not pay for it.
    importlib.import_module("numpy")
    with Path(job["journal"]).open("a") as journal, Path(job["watchdog"]).open("a") as watchdog:
        with session(job) as marked:
            library = _load_library(job["library"])
            for operator in job["operators"]:
                _note(journal, started=operator["name"])
                # This watchdog is a C thread, so it fires even inside the library.
                faulthandler.dump_traceback_later(job["operator_timeout_s"], exit=True, file=watchdog)
                error = None
                try:
                    _replay(library, operator, job["warmup"], marked)
                except Exception as raised:
                    error = f"{type(raised).__name__}: {raised}"
                faulthandler.cancel_dump_traceback_later()
                _note(journal, ended=operator["name"], error=error)
        _note(journal, finished=True)


def probe() -> None:
    specs = {name: importlib.util.find_spec(name) for name in MODULES}
    print(PROBE_MARK + json.dumps({name: spec.origin for name, spec in specs.items() if spec}))


if __name__ == "__main__":
    # Our neighbours in this folder must not shadow the vendor's modules.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    if sys.argv[1:]:
        run(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
    else:
        probe()
