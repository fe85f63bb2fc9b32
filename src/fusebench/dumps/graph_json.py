"""Any GE graph file as the JSON that `atc --mode=5` writes, which is not protobuf's standard JSON."""

import json
import math
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding

from fusebench.dumps.graph_file import read_graph_file, within_memory
from fusebench.dumps.messages import BYTES, FLOAT, Message
from fusebench.files import atomic

_MAX_JSON_DEPTH = 20
_MAX_FLOAT_CHARS = 9
_OP_DEPTH = 2
_DROPPED = {"output", "data", "data_offset", "workspace", "workspace_bytes", "weight_size", "size", "bt"}


def read_graph_json(path: Path) -> dict[str, Any]:
    """Reads all but the operators, which `op_json` reads singly: together they take many times the file."""
    model = read_graph_file(path)
    return model if isinstance(model, dict) else _as_atc(model, 0) or {}


def op_json(op: Message | dict[str, Any] | None) -> Any:
    return _as_atc(op, _OP_DEPTH) if hasattr(op, "ListFields") else op


def write_graph_json(source: Path, out: Path) -> None:
    with within_memory(source):
        model = read_graph_json(source)
        with atomic(out) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            json.dump(model, file, indent=2, sort_keys=True, ensure_ascii=False, default=op_json)


def _as_atc(message: Message, depth: int) -> dict[str, Any] | None:
    """Converts a message to atc's JSON, or to None if it is left without members."""
    members: dict[str, Any] = {}
    for field, value in message.ListFields() if depth <= _MAX_JSON_DEPTH else ():
        if field.name in _DROPPED or (hasattr(value, "ListFields") and not value.ListFields()):
            continue
        if field.name == "op" and depth + 1 == _OP_DEPTH:
            members["op"] = list(value)
        elif hasattr(value, "extend"):
            items = [_plain(field, item, depth) for item in value]
            members[field.name] = [None if field.type == FLOAT and not math.isfinite(x) else x for x in items]
        elif field.name in ("s", "expression"):
            members[field.name] = text_encoding.CEscape(value, as_utf8=False)
        elif field.type == FLOAT and len(f"{value:g}") <= _MAX_FLOAT_CHARS:
            members[field.name] = f"{value:g}"
        else:
            members[field.name] = _plain(field, value, depth)
    return members or None


def _plain(field: Any, value: Any, depth: int) -> Any:
    if field.message_type:
        return _as_atc(value, depth + 1)
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else f"UNKNOWN_{value}"
    return value.decode(errors="ignore") if field.type == BYTES else value
