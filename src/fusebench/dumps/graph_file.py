"""Reads a GE graph file in text, binary or JSON form. Binary ones are also named .txt, so content decides."""

import json
import logging
import mmap
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from fusebench.dumps.dtypes import BY_NAME
from fusebench.dumps.messages import Message, message_class
from fusebench.errors import InputError
from fusebench.files import decode_text, reading

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 512 << 20
"""Without the weights."""
MAX_BINARY_BYTES = 2 << 30
"""Protobuf's own limit."""

# GE prints one field a line. Weights can take gigabytes, and only their presence is ever used.
_WEIGHTS = re.compile(rb'\n *(?:data|bt): "([^\r\n]{4096,})"(?=[\r\n])')
# A binary graph has control characters among its first bytes. So has text in UTF-16.
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")
_WHICH_FILE = "Give the ge_proto_*_Build.txt that DUMP_GE_GRAPH=2 writes, its JSON, or an .air file."


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{path}: there is not enough memory for this graph. Free some, or use atc."
        ) from None


def read_graph_file(path: Path) -> Message | dict[str, Any]:
    """Reads a `Model` with at least one operator, or such a model as atc's JSON."""
    with reading(path), within_memory(path):
        model = _parse(path, _read(path))
    if isinstance(model, dict) and isinstance(model.get("graph"), list):
        if any(isinstance(graph, dict) and graph.get("op") for graph in model["graph"]):
            return model
    elif any(graph.op for graph in getattr(model, "graph", ())):
        return model
    raise InputError(f"{path}: holds no GE graph with operators. {_WHICH_FILE}")


def read_model(path: Path) -> Message:
    model = read_graph_file(path)
    if isinstance(model, dict):
        raise InputError(
            f"{path}: is JSON, which has lost the graph's constants. Give the file that GE wrote."
        )
    return model


def binary_model(data: bytes) -> Message | None:
    with suppress(DecodeError):
        if (model := message_class("Model").FromString(data)).graph:
            return model
    return None


def _read(path: Path) -> bytes:
    """Reads the file. The weights of a text graph stay on disk."""
    with path.open("rb") as file:
        head, size = file.read(4096), path.stat().st_size
        if len(head) < 4096 or _CONTROL.search(head):
            if size > MAX_BINARY_BYTES:
                raise InputError(f"{path}: larger than 2 GB, the limit for a binary graph.")
            return head + file.read()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            cuts = [0, *(at for weights in _WEIGHTS.finditer(whole) for at in weights.span(1)), len(whole)]
            kept = list(zip(cuts[::2], cuts[1::2], strict=True))
            if sum(end - start for start, end in kept) > MAX_TEXT_BYTES:
                raise InputError(
                    f"{path}: has more than {MAX_TEXT_BYTES >> 20} MB of text besides its weights, the limit "
                    "for a graph. Compile a part of the model."
                )
            return b"-".join(whole[start:end] for start, end in kept)


def _parse(path: Path, data: bytes) -> Any:
    if model := binary_model(data):
        return model
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        text = "\0"
    if any(character < " " and not character.isspace() for character in text[:4096]):
        raise InputError(f"{path}: neither text nor a whole binary GE graph. {_WHICH_FILE}")
    try:
        if text[:4096].lstrip().startswith(("{", "[")):
            return json.loads(text)
        with warnings.catch_warnings():
            # The decoder of escapes only warns about a bad one.
            warnings.filterwarnings("error", ".*invalid (octal )?escape")
            return _text_model(path, text)
    except DeprecationWarning as error:
        raise InputError(f"{path}: damaged ({error}). {_WHICH_FILE}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for a graph. {_WHICH_FILE}") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}). Convert the graph again.") from None
    except text_format.ParseError as error:
        line = error.GetLine() or 1
        cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:200].rstrip(".")
        raise InputError(f"{path}, line {line}: damaged or truncated ({cause}). {_WHICH_FILE}") from None


def _text_model(path: Path, text: str) -> Message:
    newer = {name[1] for name in re.finditer(r"dtype\s*:\s*(DT_[A-Z0-9_]+)", text)} - set(BY_NAME)
    make = message_class("Model", tuple(sorted(newer)))
    try:
        return text_format.MergeLines(_lines(text), make())
    except text_format.ParseError as error:
        if not (unknown := re.search(r'has no field named (".*")', str(error))):
            raise
    model = text_format.MergeLines(_lines(text), make(), allow_unknown_field=True)
    if any(graph.op for graph in model.graph):
        logger.warning("%s: left out fields that are not known, such as %s", path, unknown[1])
    return model


def _lines(text: str) -> Iterator[str]:
    return (line[1] for line in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text))
