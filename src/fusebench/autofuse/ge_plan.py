"""From a Build graph, subgraph files and dumps to the calls that a replay makes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from fusebench.autofuse import ge_subgraph
from fusebench.autofuse.ge_subgraph import Input, descriptor_text
from fusebench.autofuse.operators import Finding, Node, Operator, OperatorError, chosen_names
from fusebench.config.autofuse import AutofuseConfig
from fusebench.dumps import dtypes, layouts
from fusebench.dumps.dump_index import Execution, Tensor, index_dumps
from fusebench.dumps.graph import Descriptor, Op, fits, read_graph
from fusebench.dumps.graph_file import binary_model
from fusebench.errors import InputError
from fusebench.files import safe_name

FUSED_TYPES = ("AscBackend", "FusedAscBackend")
NO_KERNEL_TYPE = "AscBackendNoKernelOp"
# Newest first.
SUBGRAPH_SUFFIXES = ("_origin_subgraph.air", ".txt")

_RECOVERY = (
    'Run the model with AUTOFUSE_DFX_FLAGS="--subgraph_recover=true" (CANN 9.1 or later): GE then writes '
    "<op>_origin_subgraph.air to subgraph_recover/ in the model's working directory."
)


@dataclass(frozen=True)
class Material:
    """What a capture leaves, or the user brings."""

    graphs: Sequence[Path]
    subgraph_dir: Path
    dump_path: Path
    stages: Sequence[tuple[Path, Path]] = ()
    """The graphs before and after each fusion."""


@dataclass(frozen=True)
class ReplayCall:
    operator: Operator
    subgraph: Path
    inputs: Sequence[Input]


@dataclass(frozen=True)
class Inventory:
    """The fused operators, with the files that there are for each."""

    ops: dict[str, Op]
    ambiguous: frozenset[str]
    subgraphs: dict[str, Path]
    dump_root: Path
    executions: dict[str, Execution]
    """With several iterations, the first."""
    stages: Sequence[tuple[Path, Path]]


def build_graphs(path: Path) -> list[Path]:
    """List a graph file, or the Build graphs below a folder. A JSON stands for the txt beside it."""
    if not path.is_dir():
        return [path]
    found = {
        file.with_suffix(""): file
        for suffix in ("txt", "json")
        for file in path.rglob(f"ge_proto_*_Build.{suffix}")
    }
    if not found:
        raise InputError(f"{path}: holds no ge_proto_*_Build.txt. GE writes it when data dump is on.")
    return sorted(found.values())


def find_material(whole_graph: Path, subgraph_dir: Path, dump_path: Path) -> Material:
    graphs = build_graphs(whole_graph)
    return Material(graphs, subgraph_dir, dump_path, ge_subgraph.stage_files(graphs))


def given_material(config: AutofuseConfig) -> Material:
    assert config.whole_graph and config.subgraph_dir and config.dump_path
    return find_material(Path(config.whole_graph), Path(config.subgraph_dir), Path(config.dump_path))


def survey(material: Material, patterns: Sequence[str] = ()) -> Inventory:
    """List the fused operators and their files. Raise InputError if none is usable or a file is damaged."""
    ops, ambiguous = _fused_ops(material.graphs)
    ops = {name: ops[name] for name in chosen_names(sorted(ops), patterns)}
    timed = [name for name, op in ops.items() if op.type in FUSED_TYPES]
    if not timed:
        raise InputError(
            f"operators: only operators of type {NO_KERNEL_TYPE} match, and they have no kernel."
        )
    subgraphs = _subgraphs(material.subgraph_dir, timed)
    dumps = index_dumps(material.dump_path)
    for name in timed:
        if problems := dumps.problems(name):
            raise InputError(problems[0])
    executions = {name: execution for name in timed for execution in dumps.find(name)[:1]}
    inputs = [tensor for execution in executions.values() for tensor in execution.inputs.values()]
    for tensor in inputs:
        _check_whole(tensor)
    if not inputs:
        raise InputError(
            f"{material.dump_path}: holds no inputs of the graph's fused operators, such as {timed[0]}. "
            "Dump with dump_mode 'all', in the same run that wrote the graph."
        )
    return Inventory(ops, ambiguous, subgraphs, dumps.root, executions, material.stages)


def _check_whole(tensor: Tensor) -> None:
    if tensor.raw is None:
        tensor.load()
    elif tensor.raw.dtype.bits:
        tensor.raw.check()


@lru_cache(maxsize=64)
def _fused_in(path: Path, *version: int) -> list[Op]:
    """Read a graph's fused operators. The cache, by time and size, saves parsing it a second time."""
    return [op for op in read_graph(path).ops if op.type in (*FUSED_TYPES, NO_KERNEL_TYPE)]


def _fused_ops(graphs: Sequence[Path]) -> tuple[dict[str, Op], frozenset[str]]:
    """Return the fused operators by name, and the names that differ in meaning between graphs."""
    found = [op for path in graphs for op in _fused_in(path, path.stat().st_mtime_ns, path.stat().st_size)]
    if not any(op.type in FUSED_TYPES for op in found):
        where = graphs[0] if len(graphs) == 1 else f"{graphs[0]} and {len(graphs) - 1} more"
        raise InputError(
            f"{where}: no fused operator (type {' or '.join(FUSED_TYPES)}). Give the Build graph of a run "
            'with AUTOFUSE_FLAGS="--enable_autofuse=true". Reductions and concats fuse only if it also has '
            "--autofuse_enable_pass=reduce,concat."
        )
    forms = Counter(
        {(op.name, op.original_names, *map(descriptor_text, op.inputs)): op.name for op in found}.values()
    )
    return {op.name: op for op in found}, frozenset(name for name, count in forms.items() if count > 1)


def _subgraphs(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"{folder}: not a folder of subgraph files. {_RECOVERY}")
    # Looked up in a listing, so that a name in the graph cannot point outside the folder.
    paths = sorted(folder.rglob("*"), key=lambda path: -len(path.parts))
    files = {path.name: path for path in paths if path.name.endswith(SUBGRAPH_SUFFIXES) and path.is_file()}
    found = {
        name: files[name + suffix]
        for suffix in SUBGRAPH_SUFFIXES[::-1]
        for name in names
        if name + suffix in files
    }
    if not found:
        raise InputError(
            f"{folder}: holds no subgraph file of a fused operator, such as {names[0]}. {_RECOVERY}"
        )
    return found


def plan_replay(found: Inventory, folder: Path) -> tuple[list[ReplayCall], list[Finding]]:
    """Write each call's graph and inputs below `folder`. Return the calls, and what cannot be replayed."""
    calls, skipped = [], []
    unfused_graphs = ge_subgraph.read_unfused_graphs(found.stages, (*FUSED_TYPES, NO_KERNEL_TYPE))
    for number, (name, op) in enumerate(found.ops.items()):
        operator = Operator(name, _listed_nodes(op))
        if op.type == NO_KERNEL_TYPE:
            skipped.append(Finding(operator, None, "It has no kernel, so there is nothing to time."))
            continue
        try:
            if name in found.ambiguous:
                raise OperatorError("Two graphs have different operators of this name. Give one graph.")
            source, own = _subgraph_of(found, name), folder.absolute() / f"{number}-{safe_name(name)}"
            operator = Operator(name, _drawn_nodes(source, op))
            dumped, target = _inputs(op, found.executions.get(name), own), own / source.name
            inputs = ge_subgraph.write_replayable(source, target, dumped, unfused_graphs.get(name, ()))
            calls.append(ReplayCall(Operator(name, _drawn_nodes(target, op)), target, inputs))
        except OperatorError as error:
            skipped.append(Finding(operator, "failed", str(error)))
    return calls, skipped


def _subgraph_of(found: Inventory, name: str) -> Path:
    if (path := found.subgraphs.get(name)) is None:
        raise OperatorError("There is no subgraph file for it. Take the graph and subgraphs from one run.")
    try:
        read_graph(path)
    except InputError as error:
        raise OperatorError(str(error)) from None
    if binary_model(path.read_bytes()) is None:
        raise OperatorError(f"{path} is text, and the library loads only binary graphs. {_RECOVERY}")
    return path


def _inputs(op: Op, execution: Execution | None, folder: Path) -> dict[int, Input]:
    if execution is None:
        raise OperatorError("There is no dump of it. Dump an iteration in which it runs.")
    tensors = execution.inputs
    used = {index: desc for index, desc in enumerate(op.inputs) if not desc.unused}
    if list(tensors) not in (list(used), list(range(len(used))), list(range(len(op.inputs)))):
        raise OperatorError(
            f"The graph gives it {len(used)} inputs, but its dump has {list(tensors) or 'none'}. "
            "Dump with dump_mode 'all', in the same run that wrote the graph."
        )
    # A dump may or may not keep the places of unconnected inputs.
    places = used if len(tensors) > len(used) else tensors
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {}
    for (index, desc), place in zip(used.items(), places, strict=True):
        try:
            array = _device_array(desc, tensors[place])
        except ValueError as error:
            raise OperatorError(
                f"Input {index}, {descriptor_text(desc)} in the graph: {error} ({tensors[place].path})."
            ) from None
        np.save(path := folder / f"input.{index}.npy", array, allow_pickle=False)
        inputs[index] = Input(path, array.shape, dtypes.BY_NAME[desc.dtype].ge_number)
    return inputs


def _device_array(desc: Descriptor, tensor: Tensor) -> dtypes.Array:
    """Load an input contiguously, in its logical shape, with exactly the bytes that the library reads."""
    dtype = dtypes.BY_NAME.get(desc.dtype)
    if dtype is None or dtype.bits is None or dtype.name == "DT_UNDEFINED":
        raise ValueError(f"{desc.dtype} cannot be replayed")
    if tensor.raw and tensor.raw.dtype != dtype:
        raise ValueError(f"its dump is {tensor.raw.dtype.name}")
    array = tensor.load()
    logical = desc.shape if desc.origin_shape is None else desc.origin_shape
    if tensor.rearranged:
        array = _shaped(array, logical)
    else:
        # The library passes every input as ND, and the subgraph expects the model's own order.
        raw = tensor.raw if tensor.raw and layouts.is_blocked(tensor.raw.layout) else None
        shape = (raw and raw.original_shape) or desc.origin_shape
        stored = _shaped(array, desc.shape)
        array = layouts.to_logical(stored, (raw or desc).layout, shape, origin=desc.origin_layout)
    converted = dtypes.to_device(array, dtype)
    # Python's buffer protocol, which the library uses, does not know bfloat16 or fp8.
    return converted.view(f"u{converted.itemsize}") if dtype.stored else converted


def _shaped(array: dtypes.Array, declared: Sequence[int]) -> dtypes.Array:
    """Give an array the declared shape, unless its own fits. msaccucmp gives a scalar the shape (1,)."""
    if fits(array.shape, declared):
        return array
    if min(declared, default=0) >= 0 and array.ndim <= 1 and array.size == math.prod(declared):
        return array.reshape(declared)
    raise ValueError(f"its dump has the shape {array.shape}")


def _listed_nodes(op: Op) -> list[Node]:
    """List an operator's contents as the Build graph tells them: names and types, but no edges."""
    types = (*op.original_types, *["?"] * len(op.original_names))
    ports = [
        Node(f"input {at}", "", (), "input", descriptor_text(desc))
        for at, desc in enumerate(op.inputs)
        if not desc.unused
    ]
    return [*ports, *(Node(name, kind) for name, kind in zip(op.original_names, types, strict=False))]


def _drawn_nodes(subgraph: Path, fused: Op) -> list[Node]:
    """List a subgraph's nodes under the model's own names, and without constants."""
    graph = read_graph(subgraph).graphs[0]
    by_name = {op.name: op for op in graph.ops if op.type != "Const"}
    labels = {name: name.removeprefix(f"{graph.name}/") for name in by_name}

    def output_text(name: str, index: int) -> str:
        return "".join(map(descriptor_text, by_name[name].outputs[index : index + 1])) or "?"

    nodes = [
        Node(labels[op.name], "", (), "input", output_text(op.name, 0))
        for op in graph.ops
        if op.type == "Data"
    ]
    for op in by_name.values():
        sources = [source for source in op.sources if source and source[0] in by_name]
        if op.type == "NetOutput":
            for at, (name, index) in enumerate(sources):
                nodes.append(
                    Node(f"{labels[op.name]}:{at}", "", [labels[name]], "output", output_text(name, index))
                )
        elif op.type != "Data":
            nodes.append(Node(labels[op.name], op.type, [labels[name] for name, _ in sources]))
    return nodes if any(node.role == "operator" for node in nodes) else _listed_nodes(fused)
