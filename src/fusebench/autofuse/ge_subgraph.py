"""Makes a subgraph that GE recovered take the inputs of its fused operator.

GE gives the subgraph a Data node for every edge that enters it. The fused operator takes a tensor once
however often it is read, and takes no scalar constants or reduction axes. So the copy that is replayed has
one Data node for each tensor, which a fused kernel then loads once, and has its constants back.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusebench.autofuse.operators import OperatorError
from fusebench.dumps import dtypes
from fusebench.dumps.graph import Descriptor, Op, Port, fits, port, read_graph
from fusebench.dumps.graph_file import read_model
from fusebench.dumps.messages import Message

BEFORE, AFTER = "AutoFuser_AfterPatternFusion", "AutoFuser_AscBackendPostProcess"
STAGE_DUMPS = {"DUMP_GE_GRAPH": "1", "DUMP_GRAPH_LEVEL": f"{BEFORE}|{AFTER}"}
"""Makes GE write the graph that subgraphs are cut from, with its constants, and the one just after fusion."""

_STAGE_FILE = re.compile(rf"ge_proto_[0-9]+_(.*)({BEFORE}|{AFTER})\.txt")
_CONSTANTS = (b"Const", b"Constant")
_RECAPTURE = (
    f"Run the model with DUMP_GE_GRAPH=1 and DUMP_GRAPH_LEVEL='{BEFORE}|{AFTER}', and leave those two graphs "
    "beside the Build graph."
)


@dataclass(frozen=True)
class Input:
    path: Path
    """An npy file whose values are the device's bytes."""
    shape: tuple[int, ...]
    dtype: int
    """As `ge::DataType` numbers it."""

    @property
    def type_name(self) -> str:
        return dtypes.BY_GE_NUMBER[self.dtype].name

    @property
    def text(self) -> str:
        return _text(self.type_name, self.shape)


@dataclass(frozen=True)
class UnfusedGraph:
    """Where one fused operator stood before fusion."""

    nodes: Mapping[str, Message]
    """All of that graph's, by name."""
    ports: Sequence[Port | None]
    """The output in that graph that each input of the fused operator stands for."""


@dataclass(frozen=True)
class _Constant:
    node: Message


_Feed = Input | _Constant


def stage_files(build_graphs: Iterable[Path]) -> list[tuple[Path, Path]]:
    """List the graphs before and after each fusion, from the folders of the Build graphs."""
    pairs = []
    for folder in sorted({graph.parent for graph in build_graphs}):
        latest: dict[str, Path] = {}
        for path in sorted(folder.glob("ge_proto_*_AutoFuser_*.txt")):
            if (name := _STAGE_FILE.fullmatch(path.name)) and name[2] == BEFORE:
                latest[name[1]] = path
            elif name and name[1] in latest:
                pairs.append((latest.pop(name[1]), path))
    return pairs


def read_unfused_graphs(
    stages: Iterable[tuple[Path, Path]], types: Sequence[str]
) -> dict[str, list[UnfusedGraph]]:
    """Find where each operator of these fused types stood. A graph that was compiled twice gives two."""
    found = defaultdict(list)
    for before, after in stages:
        fused = [op for op in read_graph(after).ops if op.type in types]
        origins = {(op.name, at): desc.origin for op in fused for at, desc in enumerate(op.outputs)}
        graphs = read_model(before).graph if fused else ()
        nodes = {_name(node): node for graph in graphs for node in graph.op}
        for op in fused:
            found[op.name].append(
                UnfusedGraph(nodes, [source and origins.get(source, source) for source in op.sources])
            )
    return dict(found)


def write_replayable(
    source: Path, target: Path, inputs: Mapping[int, Input], unfused_graphs: Sequence[UnfusedGraph]
) -> list[Input]:
    """Returns what to pass to `target`, in order. `inputs` is by the fused operator's index."""
    model, view = read_model(source), read_graph(source).graphs[0]
    data = sorted((op for op in view.ops if op.type == "Data"), key=lambda op: op.attrs.get("index") or 0)
    ways = [
        [_trace_feed(op, view.name, view.ops, inputs, unfused) for op in data] for unfused in unfused_graphs
    ]
    if any(list(map(_content, way)) != list(map(_content, ways[0])) for way in ways):
        raise OperatorError("Two compilations give it different inputs or constants. Capture a single one.")
    feeds = ways[0] if ways else _by_type_and_shape(data, list(inputs.values()))
    passed = _rewire(model.graph[0], {op.name: feed for op, feed in zip(data, feeds, strict=True)})
    target.write_bytes(model.SerializeToString())
    return passed


def descriptor_text(desc: Descriptor) -> str:
    return _text(desc.dtype, desc.shape)


def _trace_feed(
    data: Op, graph: str, ops: Sequence[Op], inputs: Mapping[int, Input], unfused: UnfusedGraph
) -> _Feed:
    """Follows the edge that a Data node stands for, in the graph from before fusion."""
    reader = next((op for op in ops if (data.name, 0) in op.sources), data)
    name = reader.name.removeprefix(f"{graph}/")
    original = unfused.nodes.get(name)
    edges = [edge for edge in original.input if not edge.endswith(b":-1")] if original else []
    if (
        not original
        or len(edges) != len(reader.sources)
        or original.type.decode(errors="ignore") != reader.type
    ):
        raise OperatorError(f"Its node {name} is not in the graph from before fusion. Take all from one run.")
    source = port(edges[reader.sources.index((data.name, 0))].decode(errors="ignore"))
    producer = unfused.nodes.get(source[0]) if source else None
    constant = producer is not None and producer.type in _CONSTANTS
    if constant and _has_value(producer):
        return _Constant(producer)
    what = f"Its node {name} reads {source[0] if source else 'nothing'}"
    if source not in unfused.ports:
        if constant:
            raise OperatorError(f"{what}, a constant that was dumped without its value. {_RECAPTURE}")
        raise OperatorError(f"{what}, which the fused operator does not take, so its values were not dumped.")
    given = inputs.get(unfused.ports.index(source))
    if given is None or not _matches(given, data):
        found = given.text if given else "nothing"
        raise OperatorError(
            f"{what} as {_declared_text(data)}, but its dump has {found}. Take all from one run."
        )
    return given


def _has_value(constant: Message) -> bool:
    """Tell whether a constant's value was read. Large weights are not, but are dumped as inputs."""
    tensor = _value(constant)
    dtype = dtypes.BY_FILE_NUMBER.get(tensor.desc.dtype) if tensor else None
    return dtype is not None and dtype.byte_size(math.prod(tensor.desc.shape.dim)) == len(tensor.data)


def _value(constant: Message) -> Message:
    return next((entry.value.t for entry in constant.attr if entry.key == b"value"), None)


def _content(feed: _Feed) -> Input | bytes:
    return feed if isinstance(feed, Input) else bytes(_value(feed.node).data)


def _by_type_and_shape(data: Sequence[Op], inputs: Sequence[Input]) -> list[_Feed]:
    """Pair inputs with Data nodes by type and shape, if no other pairing gives other kernels or sizes."""
    readers: dict[tuple[Input, ...], list[str]] = defaultdict(list)
    for op in data:
        readers[tuple(given for given in inputs if _matches(given, op))].append(op.name)
    feeds: dict[str, Input] = {}
    for matching, names in readers.items():
        # Integers can be indices or axes, so there it matters which is which.
        floats = len({(given.dtype, given.shape) for given in matching}) == 1 and _is_float(matching[0])
        if len(matching) == len(names) and (len(names) == 1 or floats):
            feeds |= zip(names, matching, strict=True)
        elif len(matching) == 1 and floats and matching[0].shape:
            # Only a scalar can be a constant that the fused operator does not take.
            feeds |= dict.fromkeys(names, matching[0])
    if len(feeds) < len(data) or not sum(map(len, readers)) == len(set(feeds.values())) == len(inputs):
        raise OperatorError(
            f"Its subgraph takes ({', '.join(map(_declared_text, data))}), and its dump has "
            f"({', '.join(given.text for given in inputs)}). They cannot be paired with "
            f"certainty, since a tensor may be read twice or be a constant. {_RECAPTURE}"
        )
    return [feeds[op.name] for op in data]


def _rewire(graph: Message, feeds: Mapping[str, _Feed]) -> list[Input]:
    """Merge the Data nodes that share a feed: the first stays or becomes the constant, and the rest go."""
    nodes = {_name(node): node for node in graph.op}
    passed: list[Input] = []
    kept: dict[Input | str, bytes] = {}
    merged: dict[bytes, bytes] = {}
    del graph.input[:]
    for name, feed in feeds.items():
        node, key = nodes[name], feed if isinstance(feed, Input) else _name(feed.node)
        if key in kept:
            merged[node.name + b":0"] = kept[key]
            continue
        kept[key] = node.name + b":0"
        if isinstance(feed, Input):
            index = next((entry for entry in node.attr if entry.key == b"index"), None)
            (index or node.attr.add(key=b"index")).value.i = len(passed)
            passed.append(feed)
            graph.input.append(kept[key])
        else:
            place = node.name, node.id
            node.ParseFromString(feed.node.SerializeToString())
            # Constant is the name in a training graph, and the replay is none.
            (node.name, node.id), node.type = place, b"Const"
            del node.input[:]
    for at, node in reversed(list(enumerate(graph.op))):
        node.input[:] = [merged.get(edge, edge) for edge in node.input]
        if node.name + b":0" in merged:
            del graph.op[at]
    return passed


def _name(node: Message) -> str:
    return str(node.name.decode(errors="ignore"))


def _is_float(given: Input) -> bool:
    return "FLOAT" in given.type_name or given.type_name in ("DT_BF16", "DT_DOUBLE")


def _declared(data: Op) -> Descriptor | None:
    return next((desc for desc in (*data.outputs, *data.inputs) if desc.dtype != "DT_UNDEFINED"), None)


def _matches(given: Input, data: Op) -> bool:
    desc = _declared(data)
    shapes = [shape for shape in (desc.shape, desc.origin_shape) if shape is not None] if desc else []
    return desc is None or (
        given.type_name == desc.dtype and any(fits(given.shape, shape) for shape in shapes)
    )


def _declared_text(data: Op) -> str:
    desc = _declared(data)
    return descriptor_text(desc) if desc else "?"


def _text(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype.removeprefix('DT_').lower()}[{','.join(map(str, shape))}]"
