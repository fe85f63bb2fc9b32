"""Cuts a TensorFlow model into fusable groups, and saves each graph with its real inputs and outputs."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import xla_groups
from .errors import WorkloadError
from .references import load_function
from .xla_replay import GRAPH, SIGNATURE, tensorflow_on

MANIFEST = "groups.json"
WHOLE = "whole_model"

_PASSES_ON = ("Identity", "IdentityN")
_READS_SHAPE = ("Shape", "ShapeN", "Size", "Rank")
# Scalars stay constants, as they are in the model. Larger floats are weights, and are passed in.
_MOST_INLINE_FLOATS = 1


def build(device: str, folder: str, on: str, model: dict[str, Any]) -> Callable[[], None]:
    """Build a step that is the capture, so that it runs under a worker's limits."""
    return lambda: capture(tensorflow_on(on), model, on, Path(folder))


def capture(tf: Any, model: dict[str, Any], device: str, folder: Path) -> None:
    function, examples = _saved_model(tf, model) if model["saved_model"] else _factory(tf, model, device)
    frozen, feeds = _freeze(tf, function, examples)
    results = [_source(tensor) for tensor in frozen.outputs]
    nodes = _nodes(frozen.graph)
    varying = {node.name for node in nodes if node.varies}
    cuts = [_Cut(frozen.graph, group, nodes, results) for group in xla_groups.find_groups(nodes)]
    wanted = {tensor.name: tensor for cut in cuts for tensor in (*cut.sources, *cut.outputs)}
    wanted |= {tensor.name: tensor for tensor in frozen.outputs}
    with tf.compat.v1.Session(graph=frozen.graph) as session:
        values = session.run(wanted, feeds) | feeds
    groups = [cut.save(tf, number, folder, values, varying) for number, cut in enumerate(cuts)]
    _save(
        folder / WHOLE,
        frozen.graph.as_graph_def(),
        {placeholder.name: placeholder for placeholder in frozen.inputs},
        frozen.outputs,
        values,
    )
    stateful = sorted({op.type for op in frozen.graph.get_operations() if _is_random(op)})
    (folder / MANIFEST).write_text(json.dumps({"version": 1, "groups": groups, "random_types": stateful}))


def _factory(tf: Any, model: dict[str, Any], device: str) -> tuple[Callable[..., Any], Any]:
    built = load_function(model["factory"])(device, **model["params"])
    if not (isinstance(built, tuple) and len(built) == 2 and callable(built[0])):
        raise WorkloadError(f"{model['factory']} must return (a tf.function, its example inputs)")
    function, examples = built
    if getattr(function, "_jit_compile", None):
        function = tf.function(function.python_function)
    if isinstance(examples, dict):
        return lambda given: function(**given), examples
    return lambda given: function(*given), list(examples) if isinstance(examples, list | tuple) else [
        examples
    ]


def _saved_model(tf: Any, model: dict[str, Any]) -> tuple[Callable[..., Any], Any]:
    try:
        loaded = tf.saved_model.load(model["saved_model"])
    except OSError as error:
        raise WorkloadError(f"{model['saved_model']}: not a SavedModel ({error})") from None
    if model["signature"] not in loaded.signatures:
        found = ", ".join(loaded.signatures) or "none; save it with signatures="
        raise WorkloadError(f"model.signature: there is no '{model['signature']}'. The model has: {found}")
    specs = loaded.signatures[model["signature"]].structured_input_signature[1]
    if unknown := sorted(set(model["inputs"]) - set(specs)):
        known = ", ".join(sorted(specs))
        raise WorkloadError(f"model.inputs: the model has no input '{unknown[0]}', only {known}")
    examples = {name: _example(name, spec, model["inputs"].get(name)) for name, spec in sorted(specs.items())}
    return lambda given: loaded.signatures[model["signature"]](**given), examples


def _example(name: str, spec: Any, path: str | None) -> Any:
    if path is None:
        if not (spec.dtype.is_floating and spec.shape.is_fully_defined()):
            raise WorkloadError(
                f"the input '{name}' is {spec.dtype.name} of shape {spec.shape}, so noise cannot stand in "
                f"for it. Set model.inputs.{name} to an npy file"
            )
        noise = np.random.default_rng(list(name.encode())).standard_normal(spec.shape.as_list())
        return np.asarray(noise).astype(spec.dtype.as_numpy_dtype)
    array = np.load(path, allow_pickle=False)
    converted = array.astype(spec.dtype.as_numpy_dtype)
    if not spec.shape.is_compatible_with(array.shape) or not (
        spec.dtype.is_floating or np.array_equal(converted, array)
    ):
        raise WorkloadError(
            f"{path}: holds {array.dtype} of shape {array.shape}, but the input '{name}' is "
            f"{spec.dtype.name} of shape {spec.shape}"
        )
    return converted


def _freeze(tf: Any, function: Callable[..., Any], examples: Any) -> tuple[Any, dict[str, Any]]:
    """Make one flat graph with these shapes and constant weights, and a value for each input."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    leaves = tf.nest.flatten(examples)
    # Anything else, such as training=False, is part of the trace.
    fed = {at: tf.convert_to_tensor(leaf) for at, leaf in enumerate(leaves) if hasattr(leaf, "__array__")}
    if not fed or not all(_is_numeric(tensor) for tensor in fed.values()):
        raise WorkloadError("the model's inputs must be tensors or arrays of numbers, and at least one")

    def flat(*tensors: Any) -> list[Any]:
        given = dict(enumerate(leaves)) | dict(zip(fed, tensors, strict=True))
        outputs = function(tf.nest.pack_sequence_as(examples, list(given.values())))
        return [output for output in tf.nest.flatten(outputs, expand_composites=True) if output is not None]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype, f"input_{at}") for at, tensor in fed.items()]
    concrete = tf.function(flat, autograph=False).get_concrete_function(*specs)
    _refuse_what_cannot_be_frozen(concrete.graph.as_graph_def())
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False, aggressive_inlining=True)
    return frozen, {
        placeholder.name: tensor.numpy()
        for placeholder, tensor in zip(frozen.inputs, fed.values(), strict=True)
    }


def _refuse_what_cannot_be_frozen(graph: Any) -> None:
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    owners = [*nodes, *graph.library.function]
    if any("_XlaMustCompile" in owner.attr and owner.attr["_XlaMustCompile"].b for owner in owners):
        raise WorkloadError(
            "part of the model has jit_compile=True, so XLA cannot be switched off. Remove that"
        )
    for node in nodes:
        if node.op.startswith(("ResourceApply", "ResourceScatter", "Assign")):
            raise WorkloadError(
                f"the model changes a variable ({node.op} '{node.name}'), so it cannot be replayed. "
                "Give its forward pass, with training=False and no stateful random generator"
            )


def _is_numeric(tensor: Any) -> bool:
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex)


def _is_random(op: Any) -> bool:
    return bool(op.op_def.is_stateful) and any(
        word in op.type for word in ("Random", "Normal", "Multinomial")
    )


def _source(tensor: Any) -> Any:
    """Return the tensor behind the identities that inlining leaves."""
    while tensor.op.type in _PASSES_ON:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def _nodes(graph: Any) -> list[xla_groups.XlaNode]:
    """List the nodes in topological order, in which an imported graph creates its operations."""
    nodes: dict[str, xla_groups.XlaNode] = {}
    for op in graph.get_operations():
        if op.type in _PASSES_ON or not op.outputs:
            continue
        producers = [_source(tensor).op.name for tensor in op.inputs]
        # A producer that is not listed yet closes a loop.
        varies = any(name not in nodes or nodes[name].varies for name in producers)
        if op.type in _READS_SHAPE and all(tensor.shape.is_fully_defined() for tensor in op.inputs):
            varies = False
        varies = varies or op.type == "Placeholder" or op.op_def.is_stateful
        numeric = all(map(_is_numeric, (*op.inputs, *op.outputs)))
        nodes[op.name] = xla_groups.XlaNode(
            op.name, op.type if numeric else f"{op.type} of objects", producers, varies
        )
    return list(nodes.values())


class _Cut:
    """A group with the tensors that cross its edge."""

    def __init__(
        self,
        graph: Any,
        group: Sequence[xla_groups.XlaNode],
        nodes: Sequence[xla_groups.XlaNode],
        results: list[Any],
    ) -> None:
        self.group = group
        self.ops = [graph.get_operation_by_name(node.name) for node in group]
        inside = {node.name for node in group}
        read = (_source(tensor) for op in self.ops for tensor in op.inputs)
        self.sources = list({tensor.name: tensor for tensor in read if tensor.op.name not in inside}.values())
        used = {name for node in nodes if node.varies and node.name not in inside for name in node.producers}
        used |= {tensor.op.name for tensor in results}
        self.outputs = [op.outputs[0] for op in self.ops if op.name in used] or [self.ops[-1].outputs[0]]

    def save(
        self, tf: Any, number: int, folder: Path, values: dict[str, Any], varying: set[str]
    ) -> dict[str, Any]:
        name = xla_groups.group_name(number, self.group)
        inputs, renamed = {}, {}
        with tf.Graph().as_default() as edge:
            for at, source in enumerate(self.sources):
                value, label = values[source.name], f"fusebench_source_{at}"
                is_weight = not source.dtype.is_integer and np.size(value) > _MOST_INLINE_FLOATS
                if source.op.name in varying or is_weight:
                    inputs[tf.compat.v1.placeholder(source.dtype, np.shape(value), label).name] = source
                else:
                    tf.constant(value, source.dtype, name=label)
                renamed[source.name] = label
        graph = edge.as_graph_def()
        for op in self.ops:
            node = graph.node.add()
            node.CopyFrom(op.node_def)
            node.input[:] = [renamed.get(_source(tensor).name, _source(tensor).name) for tensor in op.inputs]
            node.device = ""
            for key in [key for key in node.attr if key.startswith("_")]:
                del node.attr[key]
        _save(folder / name, graph, inputs, self.outputs, values)
        return {"name": name, "nodes": self._drawing(list(inputs.values()), values)}

    def _drawing(self, inputs: list[Any], values: dict[str, Any]) -> list[dict[str, Any]]:
        def port(tensor: Any, role: str, name: str, producers: list[str]) -> dict[str, Any]:
            text = f"{tensor.dtype.name}[{','.join(map(str, np.shape(values[tensor.name])))}]"
            return {"name": name, "type": "", "producers": producers, "role": role, "tensor": text}

        known = {tensor.name: tensor.name for tensor in inputs} | {
            op.outputs[0].name: op.name for op in self.ops
        }
        read = [[_source(tensor).name for tensor in op.inputs] for op in self.ops]
        return [
            *(port(tensor, "input", tensor.name, []) for tensor in inputs),
            *(
                {
                    "name": op.name,
                    "type": op.type,
                    "producers": [known[name] for name in names if name in known],
                }
                for op, names in zip(self.ops, read, strict=True)
            ),
            *(port(tensor, "output", tensor.name, [tensor.op.name]) for tensor in self.outputs),
        ]


def _save(
    folder: Path, graph: Any, inputs: dict[str, Any], outputs: Sequence[Any], values: dict[str, Any]
) -> None:
    """Save a graph. `inputs` maps each of its placeholders to the model's tensor that feeds it."""
    folder.mkdir(parents=True)
    (folder / GRAPH).write_bytes(graph.SerializeToString())
    for kind, tensors in (("input", inputs.values()), ("output", outputs)):
        for index, tensor in enumerate(tensors):
            if _is_numeric(tensor):
                array = np.asarray(values[tensor.name])
                # npy cannot name bfloat16 and its kin; float32 holds them exactly.
                array = array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
                np.save(folder / f"{kind}.{index}.npy", array, allow_pickle=False)
    signature = {
        "inputs": [{"name": name, "dtype": tensor.dtype.name} for name, tensor in inputs.items()],
        "outputs": [tensor.name for tensor in outputs],
    }
    (folder / SIGNATURE).write_text(json.dumps(signature))
