"""A small typed view of a GE graph, the same whether it was read from text, JSON or a binary file."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.text_encoding import CUnescape

from fusebench.dumps.graph_file import within_memory
from fusebench.dumps.graph_json import op_json, read_graph_json
from fusebench.dumps.layouts import Shape
from fusebench.errors import InputError

Port = tuple[str, int]
"""An operator's name and the index of one of its outputs."""
Attrs = Mapping[str, Any]
"""Text, numbers, booleans and lists of them. Other values (tensors, graphs) keep the form of atc's JSON."""


@dataclass(frozen=True)
class Descriptor:
    """What the graph says of one input or output."""

    dtype: str
    """A name such as DT_FLOAT16; a newer GE can have some that `dtypes.BY_NAME` lacks."""
    shape: Shape
    """As stored. -1 is a dynamic axis and (-2,) an unknown rank."""
    layout: str
    origin_shape: Shape | None = None
    origin_layout: str | None = None
    origin: Port | None = None
    """The output of the user's graph that this one stands for."""

    @property
    def unused(self) -> bool:
        """Tells whether this is an optional input that is not connected."""
        return self.dtype == "DT_UNDEFINED" and self.layout in ("FORMAT_RESERVED", "RESERVED", "")


@dataclass(frozen=True)
class Op:
    name: str
    type: str
    sources: tuple[Port | None, ...]
    """What feeds each input, None if nothing does. Control edges are left out."""
    inputs: tuple[Descriptor, ...]
    outputs: tuple[Descriptor, ...]
    original_names: tuple[str, ...] = ()
    """The operators of the user's graph that this one replaced."""
    original_types: tuple[str, ...] = ()
    attrs: Attrs = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    name: str
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class GraphFile:
    path: Path
    graphs: tuple[Graph, ...]
    """Dynamic shapes and control flow give a model several."""

    @property
    def ops(self) -> Iterator[Op]:
        return (op for graph in self.graphs for op in graph.ops)


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    """Tells whether a real shape is one of those that a descriptor's shape allows."""
    if tuple(declared) == (-2,):
        return True
    return len(shape) == len(declared) and all(
        want in (-1, size) for size, want in zip(shape, declared, strict=True)
    )


def read_graph(path: Path) -> GraphFile:
    """Reads a graph, or raises InputError for a file that is damaged or holds no operator."""
    model = read_graph_json(path)
    try:
        with within_memory(path), warnings.catch_warnings():
            # Old releases of atc leave backslashes in text unescaped.
            warnings.simplefilter("ignore", DeprecationWarning)
            graphs = tuple(
                Graph(str(graph.get("name", "")), tuple(_op(op_json(op) or {}) for op in graph.get("op", ())))
                for graph in model["graph"]
                if graph
            )
    except (AttributeError, TypeError, KeyError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not laid out as atc's JSON is ({error}). Convert it again.") from None
    return GraphFile(path, graphs)


def _op(op: dict[str, Any]) -> Op:
    attrs = _attrs(op)
    sources = [port(entry) for entry in op.get("input", ()) if not entry.endswith(":-1")]
    return Op(
        name=str(op.get("name", "")),
        type=str(op.get("type", "")),
        sources=tuple(sources),
        inputs=tuple(_descriptor(entry or {}) for entry in op.get("input_desc", ())),
        outputs=tuple(_descriptor(entry or {}) for entry in op.get("output_desc", ())),
        original_names=tuple(map(str, attrs.get("_datadump_original_op_names") or ())),
        original_types=tuple(map(str, attrs.get("_datadump_original_op_types") or ())),
        attrs=attrs,
    )


def port(entry: str) -> Port | None:
    name, _, index = entry.rpartition(":")
    if name and index.isdecimal():
        return name, int(index)
    return (entry, 0) if entry else None


def _descriptor(descriptor: dict[str, Any]) -> Descriptor:
    attrs = _attrs(descriptor)
    shape, name = attrs.get("origin_shape"), attrs.get("_datadump_origin_name")
    known = shape is not None and (shape or attrs.get("origin_shape_initialized", True))
    layout = attrs.get("origin_format")
    return Descriptor(
        dtype=str(descriptor.get("dtype", "DT_UNDEFINED")),
        shape=tuple(map(int, (descriptor.get("shape") or {}).get("dim", ()))),
        layout=str(descriptor.get("layout", "")),
        origin_shape=tuple(map(int, shape or ())) if known else None,
        origin_layout=str(layout) if layout else None,
        origin=(str(name), int(attrs.get("_datadump_origin_output_index") or 0)) if name else None,
    )


def _attrs(owner: dict[str, Any]) -> dict[str, Any]:
    return {entry.get("key", ""): _value(entry.get("value")) for entry in owner.get("attr", ()) if entry}


def _value(value: dict[str, Any] | None) -> Any:
    if not value:
        return None
    kind, inner = next(iter(value.items()))
    if kind in ("s", "expression"):
        try:
            return CUnescape(inner).decode(errors="replace")
        except ValueError:
            return inner
    if kind == "f":
        return float(inner)
    if kind == "list":
        return next((items for name, items in (inner or {}).items() if name != "val_type"), [])
    return inner
