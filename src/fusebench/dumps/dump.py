"""One raw datadump file. Only its header is read; a tensor stays on disk until it is asked for."""

import math
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from google.protobuf.message import DecodeError

from fusebench.dumps import dtypes, layouts, wire
from fusebench.dumps.dtypes import Array, DType
from fusebench.dumps.layouts import Shape
from fusebench.dumps.messages import Message, message_class
from fusebench.errors import InputError
from fusebench.files import reading

Kind = Literal["input", "output"]

MAX_HEADER_BYTES = 16 << 20
MAX_FIELDS = 20_000
MAX_RANK = 32
_NANO_MAGIC = b"\x5a" * 4
_RECOPY = "Copy the file again, or dump again with enough free disk."
# In the order of their payloads.
_PARTS = ("input", "output", "buffer", "space")


@dataclass(frozen=True)
class Payload:
    offset: int
    size: int


@dataclass(frozen=True)
class RawTensor:
    path: Path
    kind: Kind
    index: int
    dtype: DType
    layout: str
    shape: Shape
    """As stored, with any padding."""
    payload: Payload
    original_shape: Shape | None = None
    groups: int = 0
    origin: tuple[str, int] | None = None
    """The operator and output of the user's graph that this output stands for."""
    origin_layout: str | None = None

    @property
    def place(self) -> str:
        return f"{self.path}, {self.kind} {self.index}"

    def check(self) -> None:
        """Raise InputError unless the payload holds a whole tensor of numbers."""
        needed = self.dtype.byte_size(math.prod(self.shape))
        if needed is None:
            raise InputError(f"{self.place}: {self.dtype.name} has no known form as an array of numbers.")
        if min(self.shape, default=0) < 0 or math.prod(size or 1 for size in self.shape) >= 1 << 56:
            raise InputError(f"{self.place}: {self.shape} is not the shape of a real tensor. Dump it again.")
        if needed > self.payload.size:
            raise InputError(
                f"{self.place}: {self.dtype.name} of shape {self.shape} needs {needed:,} bytes, but the "
                f"payload is shorter ({self.payload.size:,}). Dump it again."
            )

    def load(self) -> Array:
        """Returns the values in the stored shape, read-only, as the converted npy would hold them."""
        self.check()
        elements = math.prod(self.shape)
        size = self.dtype.byte_size(elements) or 0
        try:
            raw = (
                np.memmap(self.path, np.uint8, "r", self.payload.offset, (size,))
                if size
                else np.empty(0, "u1")
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path}: truncated or removed while it was read ({error}).") from None
        # Each mapping holds a file descriptor, so small ones are not kept.
        raw = np.asarray(raw) if size > 1 << 20 else np.array(raw)
        return dtypes.decode(raw, self.dtype, elements).reshape(self.shape)


@dataclass(frozen=True)
class RawDump:
    path: Path
    op_name: str
    """Unmangled; empty in old files."""
    time_us: int
    inputs: tuple[RawTensor, ...]
    outputs: tuple[RawTensor, ...]
    buffers: tuple[Payload, ...]
    spaces: tuple[Payload, ...]


def read_dump(path: Path) -> RawDump:
    """Reads the header of a dump of either generation, and checks it against the file's size."""
    with reading(path), path.open("rb", buffering=0) as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(8)
        if size < 8:
            raise InputError(f"{path}: truncated, with only {size} bytes. {_RECOPY}")
        if start.startswith(_NANO_MAGIC):
            raise InputError(f"{path}: a 'nano' dump, which is not supported. Convert it with msaccucmp.")
        if start.startswith(b"\x93NUMPY"):
            raise InputError(f"{path}: already an npy file, not a raw dump.")
        claimed = int.from_bytes(start, "little")
        if claimed <= min(size - 8, MAX_HEADER_BYTES):
            return _second_generation(path, file.read(claimed), size)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            return _first_generation(path, whole, claimed)


def _second_generation(path: Path, data: bytes, file_size: int) -> RawDump:
    end = 8 + len(data)
    payloads: dict[str, list[Payload]] = {part: [] for part in _PARTS}
    try:
        header = message_class("Dump").FromString(data)
        if not data or sum(len(getattr(header, part)) for part in _PARTS) > MAX_FIELDS:
            raise DecodeError(f"it has more than {MAX_FIELDS:,} entries" if data else "it is empty")
        for part in _PARTS:
            for entry in getattr(header, part):
                payloads[part].append(Payload(end, entry.size))
                end += entry.size
        dump = _dump(path, header, payloads)
    except DecodeError as error:
        raise InputError(f"{path}: the header is damaged ({error}). {_RECOPY}") from None
    if end > file_size:
        raise InputError(
            f"{path}: truncated: its header describes {end:,} bytes, but the file has {file_size:,}. "
            + _RECOPY
        )
    return dump


def _first_generation(path: Path, whole: mmap.mmap, claimed: int) -> RawDump:
    """Reads a file that is one message with the payloads inside it. Protobuf gets all but those."""
    header, seen = message_class("Dump")(), count()
    payloads: dict[str, list[Payload]] = {part: [] for part in _PARTS}
    parts = {header.DESCRIPTOR.fields_by_name[part].number: part for part in _PARTS}

    def merge(message: Message, start: int, end: int) -> Payload:
        payload, data = Payload(0, 0), message.DESCRIPTOR.fields_by_name.get("data")
        for number, at, value, stop in wire.fields(whole, start, end):
            if next(seen) > 10 * MAX_FIELDS:
                raise DecodeError
            if message is header and number in parts:
                payloads[parts[number]].append(merge(getattr(header, parts[number]).add(), value, stop))
            elif data and number == data.number:
                payload = Payload(value, stop - value)
            elif stop - at <= MAX_HEADER_BYTES:
                message.MergeFromString(whole[at:stop])
        return payload

    with suppress(DecodeError):
        merge(header, 0, len(whole))
        if header.input or header.output:
            return _dump(path, header, payloads)
    if claimed <= len(whole) - 8:
        raise InputError(f"{path}: its header passes the limit of {MAX_HEADER_BYTES >> 20} MB. {_RECOPY}")
    raise InputError(
        f"{path}: truncated, or not a dump: its header claims {claimed:,} bytes, but the file has "
        f"{len(whole):,}. {_RECOPY}"
    )


def _dump(path: Path, header: Message, payloads: dict[str, list[Payload]]) -> RawDump:
    def tensors(kind: Kind) -> tuple[RawTensor, ...]:
        pairs = enumerate(zip(getattr(header, kind), payloads[kind], strict=True))
        return tuple(_tensor(path, kind, index, *pair) for index, pair in pairs)

    name, extras = (
        header.op_name.decode(errors="replace"),
        map(tuple, (payloads["buffer"], payloads["space"])),
    )
    return RawDump(path, name, header.dump_time, tensors("input"), tensors("output"), *extras)


def _layout(number: int) -> str:
    return layouts.BY_NUMBER.get(number, f"format {number}")


def _tensor(path: Path, kind: Kind, index: int, entry: Message, payload: Payload) -> RawTensor:
    if max(len(entry.shape.dim), len(entry.original_shape.dim)) > MAX_RANK:
        raise DecodeError(f"a shape has more than {MAX_RANK} axes")
    code, shape, original_shape = entry.data_type, tuple(entry.shape.dim), tuple(entry.original_shape.dim)
    dtype = dtypes.BY_FILE_NUMBER.get(code) or DType(f"data type {code}", code, -1)
    # Without a type there are only bytes; and an unused optional input has neither shape nor bytes.
    if code == 0 or (not shape and payload.size == 0):
        shape = (payload.size,)
    layout, groups = _layout(entry.format), entry.sub_format
    tensor = RawTensor(path, kind, index, dtype, layout, shape, payload, original_shape or None, groups)
    if kind == "output" and (original := entry.original_op).name:
        origin = (original.name.decode(errors="replace"), original.output_index)
        return replace(tensor, origin=origin, origin_layout=_layout(original.format))
    return tensor
