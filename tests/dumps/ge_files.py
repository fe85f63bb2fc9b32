"""Writes raw dumps and GE graphs for tests. The corpus checks the field numbers that both sides use."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from google.protobuf import text_format

from fusebench.dumps import dtypes, layouts
from fusebench.dumps.messages import message_class

TIME_US = 1767681027598365
_FORMATS = {name: number for number, name in layouts.BY_NUMBER.items()}
_NAMES = {np.dtype(d.stored or d.npy): d.name for d in reversed(dtypes.DTYPES[1:]) if d.is_plain or d.stored}
assert _NAMES[np.dtype(ml_dtypes.bfloat16)] == "DT_BF16"


@dataclass
class Stored:
    """A tensor with more to say than a bare array has."""

    array: np.ndarray
    layout: str = "ND"
    original_shape: tuple | None = None
    origin: tuple | None = None
    """(name, output index), and optionally the origin's layout."""
    dtype: str | None = None
    shape: tuple | None = None
    groups: int = 0
    size: int | None = None
    """What the header claims, if not the array's size."""


def dump_bytes(name, inputs=(), outputs=(), *, time_us=TIME_US, generation=2, buffers=(), spaces=()):
    dump = message_class("Dump")(dump_time=time_us, op_name=name.encode())
    entries = []
    for kind, tensors in ((dump.input, inputs), (dump.output, outputs)):
        for tensor in tensors:
            stored = tensor if isinstance(tensor, Stored) else Stored(np.asarray(tensor))
            dtype = dtypes.BY_NAME[stored.dtype or _NAMES[stored.array.dtype]]
            entry = kind.add(data_type=dtype.file_number, format=_FORMATS[stored.layout])
            entry.sub_format, entry.size = stored.groups, stored.size or 0
            entry.shape.dim.extend(stored.array.shape if stored.shape is None else stored.shape)
            entry.original_shape.dim.extend(stored.original_shape or ())
            if stored.origin:
                origin, entry.original_op.output_index, *layout = stored.origin
                entry.original_op.name = origin.encode()
                entry.original_op.format = _FORMATS[layout[0] if layout else "ND"]
            entries.append((entry, stored.array.tobytes()))
    entries += [(dump.buffer.add(), data) for data in buffers] + [(dump.space.add(), data) for data in spaces]
    for entry, data in entries:
        if generation == 1:
            entry.data = data
        else:
            entry.size = entry.size or len(data)
    # Field 1 is the version, which the product does not read.
    header = f"\n\x03{generation}.0".encode() + dump.SerializeToString()
    if generation == 1:
        return header
    return len(header).to_bytes(8, "little") + header + b"".join(data for _, data in entries)


def write_dump(folder, op_type, name, inputs=(), outputs=(), *, time_us=TIME_US, task=1, **options):
    """Write one dump as GE names it: under a hash, listed in mapping.csv, if the name is too long."""
    folder.mkdir(parents=True, exist_ok=True)
    mangled = name.translate(str.maketrans(" ./\\", "____"))
    file_name = f"{op_type}.{mangled}.{task}.59.{time_us}"
    if len(file_name) > 255:
        hashed = str(10**18 + len(list(folder.iterdir())))
        with (folder / "mapping.csv").open("a") as mapping:
            mapping.write(f"{hashed},{file_name}\n")
        file_name = hashed
    (folder / file_name).write_bytes(dump_bytes(name, inputs, outputs, time_us=time_us, **options))
    return folder / file_name


def desc(shape, dtype="DT_FLOAT", layout="ND", origin=None, **attrs):
    """A tensor descriptor for `op`. `origin` is (name, output index)."""
    if origin:
        attrs |= {"_datadump_origin_name": origin[0], "_datadump_origin_output_index": origin[1]}
    return {"dtype": dtype, "shape": {"dim": list(shape)}, "layout": layout, "attr": _attrs(attrs)}


def described(array, **options):
    return desc(array.shape, _NAMES[array.dtype], **options)


def op(name, op_type, sources=(), inputs=(), outputs=(), **attrs):
    """An operator for `write_graph`. `sources` are such as "x:0"; attrs are plain values or lists."""
    fields = {"input": list(sources), "input_desc": list(inputs), "output_desc": list(outputs)}
    return {"name": name, "type": op_type, "attr": _attrs(attrs), **fields}


def write_graph(path, *graphs, binary=False, name=None):
    """Each graph is a list of `op`. Text, as in ge_proto_*.txt, or binary, as in .air."""
    blocks = [
        {
            "name": name or f"g{n}",
            "op": ops,
            "input": [f"{op['name']}:0" for op in ops if op["type"] == "Data"],
        }
        for n, ops in enumerate(graphs)
    ]
    model = message_class("Model")(graph=_encoded(blocks))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString() if binary else text_format.MessageToString(model).encode())
    return path


def rewrite(path, data):
    """For loops of thousands: ext4 waits for the disk whenever a file is truncated and rewritten."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def text_to_binary(text):
    return text_format.Parse(text, message_class("Model")()).SerializeToString()


def _encoded(value):
    if isinstance(value, dict):
        return {key: item if key in ("dtype", "val_type") else _encoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encoded, value))
    return value.encode() if isinstance(value, str) else value


def _attrs(attrs):
    return [{"key": key, "value": _value(value)} for key, value in attrs.items()]


def _value(value):
    if isinstance(value, list | tuple):
        pairs = [next(iter(_value(item).items())) for item in value]
        kind = pairs[0][0] if pairs else "i"
        name = {"s": "STRING", "i": "INT", "f": "FLOAT", "b": "BOOL"}[kind]
        return {"list": {kind: [item for _, item in pairs], "val_type": f"VT_LIST_{name}"}}
    if isinstance(value, np.ndarray):
        return {"t": {"desc": described(value), "data": value.tobytes()}}
    if isinstance(value, str):
        return {"s": value.encode()}
    return {{bool: "b", int: "i", float: "f"}[type(value)]: value}
