"""A replay of one tiny graph with fusion off and on, which needs no model and no TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusebench.autofuse.context import RunContext
from fusebench.autofuse.ge_library import find_library
from fusebench.autofuse.ge_plan import ReplayCall
from fusebench.autofuse.ge_process import replay_once
from fusebench.autofuse.ge_replay import reject_replay
from fusebench.autofuse.ge_subgraph import Input
from fusebench.autofuse.operators import SIDES, Node, Operator
from fusebench.config.autofuse import AutofuseConfig, Replay
from fusebench.devices.discovery import Device
from fusebench.dumps.dtypes import BY_NAME
from fusebench.dumps.messages import message_class
from fusebench.errors import FusebenchError

_NAME = "autofuse_self_test"
_SHAPE = (512, 256)
_LIMIT_S = 300


def check_replay(
    device: Device, folder: Path, library: str | None = None, python: str | None = None
) -> dict[str, object]:
    """Replays (abs(x) + x) * 0.5 in float32, and returns the library and each side's kernels.

    Raises NoLibrary if ExecuteGraph_C is not built, and otherwise FusebenchError with the cause. The caller
    holds the device's lock. Logs and profiles stay in `folder`.
    """
    limits = {"operator_timeout_s": _LIMIT_S, "overhead_timeout_s": _LIMIT_S}
    options = Replay().model_copy(update={"library": library, "python": python, "repeats": 1, **limits})
    context = RunContext(
        AutofuseConfig.model_construct(name=_NAME, replay=options), folder.absolute(), device
    )
    folder.mkdir(parents=True, exist_ok=True)
    found, call = find_library(context), _write_call(context.run_dir)
    seen: dict[str, object] = {"library": str(found.path), "revision": found.revision}
    for side in SIDES:
        replayed = replay_once(context, found, [call], side, "self-test")
        if finding := reject_replay(call.operator, side, replayed, []):
            raise FusebenchError(f"The replay of (abs(x) + x) * 0.5 gave no time. {finding.reason}")
        seen[side] = [
            {"name": kernel.name, "type": kernel.op_type, "duration_us": kernel.duration_us}
            for kernel in replayed.calls[_NAME][0]
        ]
    return seen


def _write_call(folder: Path) -> ReplayCall:
    half = {"t": {"desc": _descriptor(()), "data": np.float32(0.5).tobytes()}}
    ops = [
        _op("x", "Data", {"x": ""}, index={"i": 0}),
        _op("half", "Const", {}, value=half),
        _op("abs", "Abs", {"x": "x:0"}),
        _op("add", "Add", {"x1": "abs:0", "x2": "x:0"}),
        _op("mul", "Mul", {"x1": "add:0", "x2": "half:0"}),
        {
            "name": b"Node_Output",
            "type": b"NetOutput",
            "input": [b"mul:0"],
            "input_desc": [_descriptor(_SHAPE)],
        },
    ]
    model = message_class("Model")(graph=[{"name": _NAME.encode(), "input": [b"x:0"], "op": ops}])
    graph, values = folder / f"{_NAME}_origin_subgraph.air", folder / "input.0.npy"
    graph.write_bytes(model.SerializeToString())
    np.save(values, np.random.default_rng(0).normal(size=_SHAPE).astype(np.float32))
    operator = Operator(_NAME, [Node(kind.lower(), kind) for kind in ("Abs", "Add", "Mul")])
    return ReplayCall(operator, graph, [Input(values, _SHAPE, BY_NAME["DT_FLOAT"].ge_number)])


def _op(name: str, kind: str, reads: dict[str, str], **attrs: Any) -> dict[str, Any]:
    """Describe an operator as GE saves it, with the port names that its definition gives."""
    for side, ports in (("input", list(reads)), ("output", ["y"])):
        if ports:
            attrs[f"_{side}_name_key"] = {"list": {"s": [port.encode() for port in ports]}}
            attrs[f"_{side}_name_value"] = {"list": {"i": range(len(ports))}}
    return {
        "name": name.encode(),
        "type": kind.encode(),
        "input": [source.encode() for source in reads.values()],
        "input_desc": [_descriptor(() if source == "half:0" else _SHAPE) for source in reads.values()],
        "output_desc": [_descriptor(() if kind == "Const" else _SHAPE)],
        "attr": [{"key": key.encode(), "value": value} for key, value in attrs.items()],
    }


def _descriptor(shape: Sequence[int]) -> dict[str, Any]:
    origin = {
        b"origin_shape": {"list": {"i": shape, "val_type": "VT_LIST_INT"}},
        b"origin_format": {"s": b"ND"},
        b"origin_data_type": {"s": b"DT_FLOAT"},
    }
    attrs = [{"key": key, "value": value} for key, value in origin.items()]
    return {"dtype": "DT_FLOAT", "shape": {"dim": shape}, "layout": b"ND", "attr": attrs}
