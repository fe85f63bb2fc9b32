"""The events of a Chrome trace of any size, a batch at a time, without those that are damaged."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from fusebench.errors import InputError
from fusebench.files import read_text, reading
from fusebench.profiles.readers.signatures import describe_other_format
from fusebench.worker.text import encoding_of

_CHUNK_BYTES = 1 << 20
MAX_EVENT_BYTES = 32 << 20
MAX_EXPANSION = 500
_MAX_UTF16_BYTES = 512 << 20
_START = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[|"traceEvents"\s*:\s*\[')
_BOUNDARY = re.compile(rb"\}\s*,\s*(?=\{)")
_SEPARATOR = re.compile(r"[\s,]*")
_EVENT_START = re.compile(r'\{\s*"(?:ph|name|cat|pid|tid|ts|dur|id|args|bp)"')
_PHASE = re.compile(r'"ph"\s*:')
_CATEGORY = re.compile(r'"cat"\s*:\s*"([^"]*)"')
_LIST_END = re.compile(r'\}\s*(?=\]\s*(?:\}?\s*\Z|,\s*"))')
_USUAL_EVENT_CHARS = 4096
# An error this near the end of the text may be a word or an escape that the next chunk completes.
_LONGEST_TOKEN = 12
_NO_SHAPES = Raw(b"null")
_NO_EVENTS = "not a trace: it is no JSON array and has no 'traceEvents'."


class Args(Struct, gc=False):
    """The few arguments that are used. The decoder skips the rest, call stacks above all."""

    name: Any = None
    task_type: Any = field(default=None, name="Task Type")
    link_task: Any = field(default=None, name="task type")
    shapes: Raw = field(default=_NO_SHAPES, name="Input Dims")
    dtypes: Raw = field(default=_NO_SHAPES, name="Input type")
    correlation: Any = None
    device: Any = None
    collective: Any = field(default=None, name="Collective name")
    group: Any = field(default=None, name="Process Group Name")
    mhz: Any = field(default=None, name="MHz")
    size: Any = field(default=None, name="Bytes")
    allocated: Any = field(default=None, name="Total Allocated")
    reserved: Any = field(default=None, name="Total Reserved")
    device_id: Any = field(default=None, name="Device Id")


class Event(Struct, gc=False):
    ph: str = ""
    name: str = ""
    cat: str | None = None
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: int | float | str | None = None
    dur: float | str | None = None
    id: int | float | str | None = None
    args: Args | None = None


_BATCH = msgspec.json.Decoder(list[Event])
_ONE = msgspec.json.Decoder(Event)
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def open_trace(path: Path) -> io.BufferedIOBase:
    """Open a trace in an encoding that keeps ASCII as it is, since the events are cut apart as bytes."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if encoding_of(start).lower().startswith(("utf-16", "utf-32")):
        return io.BytesIO(read_text(path, _MAX_UTF16_BYTES).encode())
    return path.open("rb")


class TraceFile:
    """After iteration, `surroundings` is the text around the events, `fault` says if an unknown part of the
    file was lost, and `malformed` counts the single events that were, by category.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.surroundings = ""
        self.fault = ""
        self.malformed: Counter[str] = Counter()
        self._closed = False

    def __iter__(self) -> Iterator[list[Event]]:
        chunks = self._chunks()
        pending = self._after_start(chunks)
        stuck_at = 0
        for chunk in chunks:
            if self._closed:
                pending = (pending + chunk)[:_CHUNK_BYTES]
                continue
            pending += chunk
            if len(pending) >= 2 * stuck_at:
                events, pending = self._decode(pending)
                stuck_at = 0 if events else len(pending)
                yield events
            if len(pending) > MAX_EVENT_BYTES:
                events, pending = self._decode_slowly(pending, give_up=True)
                stuck_at = 0
                yield events
            if len(pending) > MAX_EVENT_BYTES:
                self.fault = (
                    f"{self.path.name} has an event of over {MAX_EVENT_BYTES >> 20} MB, or is damaged: "
                    "only the events before that were read."
                )
                return
        if not self._closed:
            events, pending = self._decode(pending)
            yield events
        if not self._closed:
            events, pending = self._decode_slowly(pending, give_up=True)
            yield events
        if self._closed:
            self.surroundings += (after := pending.decode(errors="replace"))
            if _PHASE.search(after):
                self.fault = (
                    f"{self.path.name} has more events after the end of its list, which were not read."
                )
        else:
            self.fault = f"{self.path.name} is cut off or damaged: only the events before that were read."

    def _chunks(self) -> Iterator[bytes]:
        with reading(self.path):
            allowed = max(self.path.stat().st_size * MAX_EXPANSION, 2 * MAX_EVENT_BYTES)
            try:
                with open_trace(self.path) as file:
                    # read1 hands over all that precedes the cut in a truncated archive.
                    while chunk := file.read1(_CHUNK_BYTES):
                        allowed -= len(chunk)
                        if allowed < 0:
                            raise InputError(
                                f"{self.path}: expands more than {MAX_EXPANSION} times. Unpack it first."
                            )
                        yield chunk
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self.fault = f"{self.path.name} is a cut-off or damaged archive."

    def _after_start(self, chunks: Iterator[bytes]) -> bytes:
        head = b""
        for chunk in chunks:
            searched, head = len(head), head + chunk
            if found := _START.search(head, max(0, searched - 64)):
                self.surroundings = head[: found.start()].decode(errors="replace")
                return head[found.end() :]
            if len(head) > MAX_EVENT_BYTES:
                break
        if self.fault:
            raise InputError(
                f"{self.path}: is a cut-off or damaged archive, with no event before the damage."
            )
        cause = describe_other_format(self.path, reads_gzip=True)
        raise InputError(f"{self.path}: {cause or _NO_EVENTS}")

    def _decode(self, pending: bytes) -> tuple[list[Event], bytes]:
        """Return the whole events at the start of `pending`, and the rest."""
        # A cut inside a string or a nested value cannot give valid JSON, so one that decodes is right.
        cuts = list(_BOUNDARY.finditer(pending, max(0, len(pending) - (16 << 10))))
        for cut in cuts[:-3:-1]:
            try:
                whole = memoryview(pending)[: cut.start() + 1]
                return _BATCH.decode(b"".join((b"[", whole, b"]"))), pending[cut.end() :]
            except (ValueError, RecursionError):
                continue
        return self._decode_slowly(pending)

    def _decode_slowly(self, pending: bytes, give_up: bool = False) -> tuple[list[Event], bytes]:
        """Decode event by event, accepting control bytes and invalid UTF-8, and skipping what is no JSON.

        An event that runs to the end of `pending` waits for the next chunk, unless we are to `give_up` on it.
        """
        text, at, events = pending.decode(errors="surrogateescape"), 0, []
        while True:
            at = _SEPARATOR.match(text, at).end()  # type: ignore[union-attr]
            if text.startswith("]", at):
                self._closed = True
                break
            try:
                value, end = _object_at(text, at)
                events.append(_ONE.decode(_valid_utf8(json.dumps(value, ensure_ascii=False))))
            except msgspec.DecodeError:
                self._lose(text[at:end])
            except (ValueError, RecursionError) as error:
                unfinished = _is_unfinished(error)
                resumed = _next_event(text, at + 1) if give_up or not unfinished else None
                if resumed is None and give_up and not unfinished:
                    resumed = max((found.end() for found in _LIST_END.finditer(text, at)), default=None)
                if resumed is None:
                    break
                self._lose(text[at : (end := resumed)])
            at = end
        return events, text[at:].encode(errors="surrogateescape")

    def _lose(self, text: str) -> None:
        categories = _CATEGORY.findall(text)
        self.malformed.update(categories + [""] * (max(len(_PHASE.findall(text)), 1) - len(categories)))


def _object_at(text: str, at: int) -> tuple[dict[str, Any], int]:
    # An error counts the lines before it, so each event is tried in a short text of its own.
    try:
        value, length = _LENIENT.raw_decode(text[at : at + _USUAL_EVENT_CHARS])
    except ValueError as error:
        if not _is_unfinished(error):
            raise
        value, length = _LENIENT.raw_decode(text[at:])
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value, at + length


def _is_unfinished(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - _LONGEST_TOKEN
    )


def _next_event(text: str, at: int) -> int | None:
    """Find where the next sound event starts. An object within a damaged event has no phase."""
    for start in _EVENT_START.finditer(text, at):
        with suppress(ValueError, RecursionError):
            if "ph" in _object_at(text, start.start())[0]:
                return start.start()
    return None


def _valid_utf8(text: str) -> str:
    def spelt(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\\\u{code:04x}"

    return text if text.isascii() else re.sub("[\ud800-\udfff]", spelt, text)
