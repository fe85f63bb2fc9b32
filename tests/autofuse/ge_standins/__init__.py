"""A machine on which engine ge runs: strict stand-ins that compile slowly and record planted kernel times."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

from tests import standins
from tests.autofuse.ge_standins.site.standin_graphs import AFTER, BEFORE, BUILD, write_subgraph
from tests.capture import msprof_standin
from tests.dumps.ge_files import desc, described, op, write_dump, write_graph

HERE = Path(__file__).parent
USER_FLAGS = "--autofuse_enable_pass=reduce,concat"
GRAPH = BUILD
# ge::DataType's numbers, written out so that the product's table is checked against them.
DTYPES = {"float32": 0, "float16": 1, "int32": 3, "bfloat16": 27}


def kernel(op_type, us, pipes=(0, 0, 0.1, 0.2, 0.3, 0.4), name=None):
    """Without `pipes` it is an AI CPU kernel."""
    return {"name": name or op_type.lower(), "type": op_type, "us": us, "pipes": pipes}


def values(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape) * 4).astype(dtype)


@dataclass
class Fused:
    """A planted operator."""

    name: str
    inputs: list = field(default_factory=lambda: [values((2, 3))])
    off: list = field(default_factory=lambda: [kernel("Exp", 3), kernel("Neg", 1)])
    on: list = field(default_factory=lambda: [kernel("AscBackend", 2)])
    type: str = "AscBackend"
    declared: list | None = None
    """The Build graph's input descriptors, where they are not simply those of `inputs`."""
    dumped: list | None = None
    """The dump's inputs, where they are not simply `inputs`."""
    graph: int = 0
    needs_pass: str | None = None
    fault: str | None = None
    """always_fused, casts; or, if fused: hangs, crashes, raises, silent, fails_late, breaks_the_device."""
    compile_s: float = 0
    output_error: float = 0
    unfused_inputs: list | None = None


ABS_ADD = Fused(
    "autofuse_pointwise_0_Abs_Add",
    [values((4, 8), np.float16, seed) for seed in (1, 2)],
    [kernel("Abs", 1.2, (0, 0, 0.4, 0.008, 0.351, 0.032)), kernel("Add", 1.3, (0, 0, 0.453, 0.02, 0.4, 0.1))],
    [kernel("AscBackend", 4.58, (0, 0, 1.823, 0.092, 0.368, 0.136), name="te_generated_0")],
)
REDUCE = Fused(
    "autofuse_reduce_1_Square_Mean",
    [values((5, 8), ml_dtypes.bfloat16)],
    [kernel("Square", 6), kernel("ReduceMean", 30, pipes=None)],
    [kernel("AscBackend", 9)],
    declared=[desc([-1, 8], "DT_BF16")],
    graph=1,
    needs_pass="reduce",
)
CONCAT = Fused(
    "autofuse_fused_3_Concat.v2",
    [values((2, 2), seed=seed) for seed in range(12)],
    [kernel("Relu", 4), kernel("ConcatV2", 6)],
    [kernel("FusedAscBackend", 10)],
    type="FusedAscBackend",
)
MODEL = (ABS_ADD, REDUCE, CONCAT)
NO_KERNEL = "autofuse_5_Reshape"


def ge_machine(folder, corpus, operators=MODEL, revision="26.1", cann="9.1.0"):
    """The environment and the `--set` overrides under which the preset tf-autofuse-ge runs on stand-ins.

    `folder/on` holds what a capture would leave: graphs/, subgraphs/ and dump/. With no planted `operators`,
    the script's own graph is compiled and fused instead.
    """
    plant(folder, operators)
    tables = ((corpus / f"{standins.TABLE}{ending}.txt").read_text() for ending in ("", "_mapping"))
    env = standins.npu_smi(folder, *tables) | standins.cann(folder / "cann", cann)
    msprof_standin.install(folder / "cann" / "bin")
    sites = [
        HERE / "site",
        HERE / "model_site",
        *[HERE / "site_26_0"] * (revision == "26.0"),
        HERE.parents[2],
    ]
    env |= {
        "PYTHONPATH": os.pathsep.join(map(str, sites)),
        "GE_STANDIN_MACHINE": str(folder),
        "AUTOFUSE_FLAGS": USER_FLAGS,
        "OPENBLAS_NUM_THREADS": "1",
    }
    return env, [f"replay.library={library(revision)}", "replay.passes=3", "capture.min_free_gb=0"]


def library(revision="26.1"):
    return HERE / f"library_{revision.replace('.', '_')}" / "ExecuteGraph_C.py"


def calls(folder, name):
    log = folder / "ge_calls.jsonl"
    return [
        call
        for call in map(json.loads, log.read_text().splitlines() if log.exists() else [])
        if call["call"] == name
    ]


def plant(folder, operators):
    graphs = [[op("dense", "MatMul", outputs=[desc([2])]), op(NO_KERNEL, "AscBackendNoKernelOp")], []]
    unfused, before, planted = [], [], {}
    for number, operator in enumerate(operators):
        chain = [f"scope{number}/{step['name']}" for step in operator.off]
        types = [step["type"] for step in operator.off]
        output, ports = values((3, 4), seed=100 + number), [described(array) for array in operator.inputs]
        fused_from = {"_datadump_original_op_names": chain, "_datadump_original_op_types": types}
        result = desc(output.shape, origin=(chain[-1], 0))
        declared = operator.declared or ports
        sources = [f"x{number}_{at}:0" for at in range(len(declared))]
        graphs[operator.graph].append(
            op(operator.name, operator.type, sources, declared, [result], **fused_from)
        )
        reads = [
            source for source, port in zip(sources, declared, strict=True) if port["dtype"] != "DT_UNDEFINED"
        ]
        before += [op(source.removesuffix(":0"), "Data") for source in reads]
        inner, arrays = [], operator.unfused_inputs or operator.inputs
        for at, (name, kind) in enumerate(zip(chain, types, strict=True)):
            inner.append(op(name, kind, reads, list(map(described, arrays)), [described(output)]))
            write_dump(folder / "off/dump", kind, name, arrays, [output], time_us=10**15 + 100 * number + at)
            reads, arrays = [f"{name}:0"], [output]
        unfused += inner
        before += inner
        write_subgraph(folder / "on/subgraphs", operator.name, inner)
        outputs = [output + np.float32(operator.output_error)]
        write_dump(
            folder / "on/dump",
            operator.type,
            operator.name,
            operator.dumped or operator.inputs,
            outputs,
            time_us=10**15 + number,
        )
        expected = [
            [list(array.shape), DTYPES[array.dtype.name], hashlib.sha256(array.tobytes()).hexdigest()]
            for array in operator.inputs
        ]
        kept = ("off", "on", "needs_pass", "fault", "compile_s")
        planted[operator.name] = {"inputs": expected, **{key: getattr(operator, key) for key in kept}}
    write_graph(folder / "on/graphs" / GRAPH, *filter(None, graphs))
    write_graph(folder / "on/graphs" / BEFORE, before)
    write_graph(folder / "on/graphs" / AFTER, *filter(None, graphs))
    write_graph(folder / "on/graphs/ge_proto_00000007_graph_0_Build.txt", [op("init", "Variable")])
    write_graph(folder / "off/graphs" / GRAPH, unfused)
    (folder / "planted.json").write_text(json.dumps(planted))
