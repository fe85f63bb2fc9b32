"""What GE does with graphs: it fuses them, dumps them, cuts subgraphs out, and loads and runs a file.

Paths are in hicann/ge v9.1.0, and `autofuse/` is compiler/graph/optimize/autofuse/autofuse/.
"""

from dataclasses import dataclass

import numpy as np

from fusebench.dumps.messages import message_class
from tests.dumps.ge_files import described, op, write_dump, write_graph

# autofuse/autofuser.cpp:154 and 187. The first is the graph that subgraphs are cut from.
BEFORE = "ge_proto_00000040_graph_1_AutoFuser_AfterPatternFusion.txt"
AFTER = "ge_proto_00000041_graph_1_AutoFuser_AscBackendPostProcess.txt"
BUILD = "ge_proto_00000094_graph_1_Build.txt"
KERNELS = {
    "Abs": np.abs,
    "Add": np.add,
    "AddV2": np.add,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "ReduceMean": lambda x, axes: x.mean(tuple(np.ravel(axes)), keepdims=True),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Square": np.square,
    "Sub": np.subtract,
}
# By the number in a graph file (graph_metadef/proto/ge_ir.proto).
_NUMPY = {1: np.float32, 2: np.float16, 7: np.int32}


@dataclass(eq=False)
class Node:
    name: str
    type: str
    value: np.ndarray
    reads: tuple = ()

    def op(self, weights=True, renamed=None):
        """graph_metadef/graph/serialization/model_serialize.cc:291-297 drops a constant's value."""
        sources = [f"{(renamed or {}).get(read, read.name)}:0" for read in self.reads]
        value = {"value": self.value} if self.type == "Const" and weights else {}
        inputs = [described(read.value) for read in self.reads]
        return op(self.name, self.type, sources, inputs, [described(self.value)], **value)


def apply(name, op_type, *reads):
    return Node(name, op_type, np.asarray(KERNELS[op_type](*(read.value for read in reads))), reads)


def in_order(node, found=None):
    found = [] if found is None else found
    if node not in found:
        for read in node.reads:
            in_order(read, found)
        found.append(node)
    return found


def fusions(nodes, passes):
    """Runs of two or more (liftings.cpp:30). Reductions are opt-in (loop_api.cpp:104)."""
    apart = {"Data", "Const", "MatMul", *(() if "reduce" in passes else ("ReduceMean",))}
    groups = []
    for node in (node for node in nodes if node.type not in apart):
        joined = [group for group in groups if any(read in group for read in node.reads)]
        groups = [group for group in groups if group not in joined] + [[*sum(joined, []), node]]  # noqa: RUF017
    return [group for group in groups if len(group) > 1]


def loads(group):
    """A fused operator's inputs.

    It takes a tensor once (autofuse/lowering/asc_lowerer/asc_overrides.h:238-245), inlines a scalar constant
    unless that is fp16 (loop_api.cpp:155-213), and reads axes as it compiles (lowering_impl.cpp:683-716).
    """
    found = {}
    for node in group:
        for read in node.reads[:1] if node.type == "ReduceMean" else node.reads:
            inlined = read.type == "Const" and read.value.ndim == 0 and read.value.dtype != np.float16
            if read not in group and not inlined:
                found[read] = None
    return list(found)


def write_subgraph(folder, name, members):
    """autofuse/lowering/asc_ir_lowerer.cpp:121-158. `members` are as `op` gives them; the last is the output.

    In graph_metadef/graph/utils/graph_utils.cc, each incoming edge gets a Data node of its own, ordered by
    producer and going through the members by name (3708-3761, 5064-5076). It has `_parent_node_index` and no
    `index` (4513-4541). Every name gets the subgraph's in front (4793-4802).
    """
    title, inside, edges = f"{name}_origin_subgraph", {f"{member['name']}:0" for member in members}, {}
    ops = [
        member | {"name": f"{title}/{member['name']}", "input": list(member["input"])} for member in members
    ]
    for copy in sorted(ops, key=lambda copy: copy["name"]):
        for at, source in enumerate(copy["input"]):
            if source in inside:
                copy["input"][at] = f"{title}/{source}"
            else:
                edges.setdefault(source, []).append((copy, at))
    output = op(f"{title}/Node_Output", "NetOutput", [f"{ops[-1]['name']}:0"], ops[-1]["output_desc"])
    for number, (reader, at) in enumerate(edge for readers in edges.values() for edge in readers):
        port = [reader["input_desc"][at]]
        ops.append(op(f"{title}/Data_{number}", "Data", [""], port, port, _parent_node_index=number))
        reader["input"][at] = f"{title}/Data_{number}:0"
    return write_graph(folder / f"{title}.air", [*ops, output], binary=True, name=title)


def compile_model(folder, nodes, groups, weights=True):
    """Leaves graphs/, subgraphs/ and dump/ in `folder`. Returns the fused operators' names."""
    names = {}
    for number, group in enumerate(groups):
        kind = "reduce" if any(member.type == "ReduceMean" for member in group) else "pointwise"
        # autofuse/lowering/lowerings.cpp, CreateAscbackendName
        names[group[-1]] = f"autofuse_{kind}_{number}_" + "_".join(member.type for member in group)
        write_subgraph(folder / "subgraphs", names[group[-1]], [member.op() for member in group])
    ends, fused = {group[-1]: group for group in groups}, []
    for number, node in enumerate(nodes):
        if node in ends:
            group, reads = ends[node], loads(ends[node])
            # autofuse/fusion/autofuse_attrs.h:280 and asc_ir_lowerer.cpp, SetDataDumpAttrForAscBackend
            made = op(
                names[node],
                "AscBackend",
                [f"{names.get(read, read.name)}:0" for read in reads],
                [described(read.value) for read in reads],
                [described(node.value, origin=(node.name, 0))],
                _datadump_original_op_names=[member.name for member in group],
                _datadump_original_op_types=[member.type for member in group],
            )
        elif any(node in group for group in groups):
            continue
        else:
            made, reads = node.op(weights, names), node.reads
        fused.append(made)
        if reads:
            tensors = [read.value for read in reads], [node.value]
            write_dump(folder / "dump", made["type"], made["name"], *tensors, time_us=10**15 + number)
    write_graph(folder / "graphs" / BUILD, fused)
    if groups:
        write_graph(folder / "graphs" / BEFORE, [node.op(weights) for node in nodes])
        write_graph(folder / "graphs" / AFTER, fused)
    return list(names.values())


class Loaded:
    """A file as Graph::LoadFromFile and Session::AddGraph take it. ValueError where they fail."""

    def __init__(self, path):
        graph = message_class("Model").FromString(path.read_bytes()).graph[0]
        self.ops = {op.name: op for op in graph.op}
        # model_serialize.cc:695-726
        named = [*graph.input, *graph.output, *(source for op in graph.op for source in op.input)]
        if any(source.rpartition(b":")[0] not in self.ops for source in named if source):
            raise ValueError("an edge names no node")
        # compiler/graph/manager/graph_manager.cc:745-790
        data = [op for op in graph.op if op.type == b"Data"]
        indexes = [getattr(_attr(op, b"index"), "i", -1) for op in data]
        valid = sorted(indexes) == list(range(len(data)))
        self.inputs = dict(zip((op.name for op in data), indexes if valid else range(len(data)), strict=True))
        idle = (b"Data", b"Const", b"NetOutput")
        self.kernels = {op.name.decode(): op.type.decode() for op in graph.op if op.type not in idle}

    def fuses(self, passes):
        """A reduction whose axes are not constant is not fused (lowering_impl.cpp:694)."""
        axes = [self._read(op, 1) for op in self.ops.values() if op.type == b"ReduceMean"]
        return len(self.kernels) > 1 and all(axis.type == b"Const" and "reduce" in passes for axis in axes)

    def run(self, arrays):
        # compiler/graph/preprocess/graph_prepare.cc:2350
        if len(arrays) < len(self.inputs):
            raise ValueError("a Data node has no input")
        (output,) = (op for op in self.ops.values() if op.type == b"NetOutput")
        return self._value(self._read(output, 0), arrays)

    def _read(self, node, at):
        return self.ops[node.input[at].rpartition(b":")[0]]

    def _value(self, node, arrays):
        if node.type == b"Data":
            return arrays[self.inputs[node.name]]
        if node.type == b"Const":
            # graph_prepare.cc:2271-2295: a value of the right size
            if _attr(node, b"value") is None:
                raise ValueError("a Const has no value")
            tensor = _attr(node, b"value").t
            return np.frombuffer(tensor.data, _NUMPY[tensor.desc.dtype]).reshape(tuple(tensor.desc.shape.dim))
        reads = [self._value(self._read(node, at), arrays) for at in range(len(node.input))]
        return np.asarray(KERNELS[node.type.decode()](*reads))


def _attr(node, key):
    return next((entry.value for entry in node.attr if entry.key == key), None)
