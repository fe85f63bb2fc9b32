"""What kernels print with `printf` and `dump_tensor`, pulled out of a program's output, core by core."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusebench import secrets
from fusebench.files import atomic, read_text, write_text

MAX_LOG_BYTES = 1 << 30
TIMING_WARNING = (
    "The kernel prints with printf or dump_tensor, which slows it. A timing taken with them on is not valid: "
    "remove them, and run again."
)
_MAX_DIMENSIONS = 8
_UNKNOWN_CORE = "core"

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_PREFIX = re.compile(r"\[(AI[CV]|MIX) Block ([0-9]{1,6})(?:/[0-9]{1,6})?\] ?")
_HEAD = re.compile(r"DumpHead:\s*(?:(AI[CV]|MIX)-|block_id=)([0-9]{1,6})")
_ITEM = re.compile(r"\b(desc|addr|data_type|position|dump_size)\s*=\s*([^\s,]{1,40})")
_SHAPE = re.compile(r"\s*shape is \[([0-9, ]{1,100})\]")
_TOOL_LINE = re.compile(r"(?:\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\S*\s+)?\[(?:INFO|WARN|WARNING|ERROR|DEBUG)\]")
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE)
_DTYPES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bfloat16": "float32",
    "bf16": "float32",
}
_DTYPES |= {name: name for name in ("bool", "float16", "float32", "float64")}
_DTYPES |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True)
class PrintedTensor:
    core: str
    desc: str
    occurrence: int
    data_type: str | None
    position: str | None
    line: int
    values: NDArray[Any]

    @property
    def file_name(self) -> str:
        return f"{self.core}_desc{self.desc}_{self.occurrence}.npy"


@dataclass
class Prints:
    text: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    tensors: list[PrintedTensor] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Text that cannot be assigned to a core, and tensors that are not whole. Neither is written."""

    @property
    def found(self) -> bool:
        return bool(self.text or self.tensors or self.problems)


@dataclass
class _OpenTensor:
    core: str
    items: dict[str, str]
    occurrence: int
    line: int
    shape: tuple[int, ...] | None = None
    parts: list[str] = field(default_factory=list)
    depth: int = 0

    @property
    def desc(self) -> str:
        return re.sub(r"[^A-Za-z0-9-]", "", self.items.get("desc", ""))


def read_prints(log: Path) -> Prints:
    # A program may print any bytes at all.
    return parse_prints(read_text(log, MAX_LOG_BYTES, errors="replace").split("\n"))


def parse_prints(lines: Iterable[str]) -> Prints:
    prints = Prints()
    seen: Counter[tuple[str, str]] = Counter()
    section: str | None = None
    tensor: _OpenTensor | None = None
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line).replace("\u00a0", " ").rstrip()
        if (crowded := len(_PREFIX.findall(line))) > 1:
            # CANN 9.1's simulator prints every core's prefix first, and the texts later, among the host's.
            prints.problems.append(
                f"Line {number}: the prefixes of {crowded} cores stand together, so their text cannot be "
                "assigned to cores. Read it in the log, from that line on."
            )
            line, section = "", None
        prefix = _PREFIX.search(line)
        core = f"{prefix[1].lower()}{int(prefix[2])}" if prefix else None
        line = line[prefix.end() :] if prefix else line
        head, starts = _HEAD.search(line), "DumpTensor:" in line
        if tensor and not head and not starts and core in (None, tensor.core) and _continues(tensor, line):
            if tensor.parts and tensor.depth <= 0:
                _close(tensor, prints)
                tensor = None
            continue
        if tensor:
            prints.problems.append(_problem(tensor, f"it is cut short at line {number}"))
            tensor = None
        # Where lines name their core, one that does not is the host's.
        section = None if prefix or _TOOL_LINE.match(line) else section
        if head:
            section = None if prefix else f"{(head[1] or _UNKNOWN_CORE).lower()}{int(head[2])}"
            prints.text.setdefault(core or section or _UNKNOWN_CORE, [])
        elif starts:
            before, _, rest = line.partition("DumpTensor:")
            if before.strip() and (owner := core or section):
                prints.text[owner].append(before)
            tensor = _OpenTensor(core or section or _UNKNOWN_CORE, dict(_ITEM.findall(rest)), 0, number)
            # A tensor that turns out unreadable keeps its number, so that later ones match another log's.
            tensor.occurrence = seen[tensor.core, tensor.desc]
            seen[tensor.core, tensor.desc] += 1
        elif (owner := core or section) and line and not line.lstrip().startswith("CANN Version:"):
            prints.text[owner].append(line)
    if tensor:
        prints.problems.append(_problem(tensor, "the log ends within it"))
    return prints


def _continues(tensor: _OpenTensor, line: str) -> bool:
    if not line:
        return True
    if not tensor.parts and (shape := _SHAPE.match(line)):
        tensor.shape = tuple(int(size) for size in re.findall("[0-9]+", shape[1]))
        return True
    if not re.match(r"\s*(?:[-+\[\],.0-9]|inf|nan|true|false)" if tensor.parts else r"\s*\[", line, re.I):
        return False
    tensor.parts.append(line)
    tensor.depth += line.count("[") - line.count("]")
    return True


def _problem(tensor: _OpenTensor, cause: str) -> str:
    return f"Line {tensor.line}: the tensor desc={tensor.desc} of {tensor.core} is left out, as {cause}."


def _close(tensor: _OpenTensor, prints: Prints) -> None:
    try:
        values = _values(tensor)
    except ValueError as error:
        prints.problems.append(_problem(tensor, str(error)))
        return
    kind, position = tensor.items.get("data_type"), tensor.items.get("position")
    prints.tensors.append(
        PrintedTensor(tensor.core, tensor.desc, tensor.occurrence, kind, position, tensor.line, values)
    )


def _values(tensor: _OpenTensor) -> NDArray[Any]:
    shape, words = _nested(re.findall(r"[\[\]]|[^\s,\[\]]+", "\n".join(tensor.parts)))
    places = len(words)
    while words and words[-1] == "-":
        words.pop()
    size = tensor.items.get("dump_size", "")
    if tensor.shape is not None and math.prod(tensor.shape) != places:
        raise ValueError(f"its shape is {list(tensor.shape)} and it has {places} values")
    # With a shape, what lies beyond the shape is not printed; newer releases then say so.
    may_be_fewer = places == len(words) and (tensor.shape is not None or len(shape) > 1)
    if re.fullmatch("[0-9]+", size) and len(words) != int(size) and not (may_be_fewer and places < int(size)):
        raise ValueError(f"it has {len(words)} values and its dump_size is {size}")
    values = _array(words, tensor.items.get("data_type", ""))
    # Padding with NaN would fail an accuracy check, and with 0 would invent values.
    return values.reshape(shape) if places == len(words) else values


def _nested(tokens: list[str]) -> tuple[tuple[int, ...], list[str]]:
    """Return the shape and the values of a bracketed list, which must be rectangular."""
    quoted = ",".join(token if token in ("[", "]") else json.dumps(token) for token in tokens)
    if "[," * (_MAX_DIMENSIONS + 1) in quoted:
        raise ValueError(f"it has more than {_MAX_DIMENSIONS} dimensions")
    try:
        nested = np.array(json.loads(quoted.replace("[,", "[").replace(",]", "]")), object)
    except (ValueError, RecursionError):
        raise ValueError("its brackets do not match") from None
    if any(isinstance(word, list) for word in nested.flat):
        raise ValueError("its rows differ in length, or its brackets in depth")
    return nested.shape, list(nested.flat)


def _array(words: list[str], data_type: str) -> NDArray[Any]:
    dtype = np.dtype(_DTYPES.get(re.sub("^dt_|_t$", "", data_type.lower()), "float64"))
    words = [{"true": "1", "false": "0"}.get(word.lower(), word) for word in words]
    for word in words:
        if not _NUMBER.fullmatch(word):
            raise ValueError(f"'{word[:20]}' is not a number")
    if dtype.kind == "f":
        wide = np.array([float(word) for word in words])
        with np.errstate(over="ignore"):
            narrow = wide.astype(dtype)
        if (np.isinf(narrow) == np.isinf(wide)).all():
            return narrow
    elif all(re.fullmatch(r"[-+]?[0-9]{1,20}(\.0*)?", word) for word in words):
        numbers = [int(word.partition(".")[0]) for word in words]
        low, high = (0, 255) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if all(low <= number <= high for number in numbers):
            return np.array(numbers, dtype)
    raise ValueError(f"its values are not all {data_type}")


def write_prints(prints: Prints, folder: Path) -> dict[str, Any]:
    """Write each core's text and tensors, and return their index."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = {core: secrets.mask("\n".join(lines)).split("\n") for core, lines in prints.text.items() if lines}
    for core, lines in texts.items():
        write_text(folder / f"{core}.txt", "\n".join(lines) + "\n")
    for tensor in prints.tensors:
        with atomic(folder / tensor.file_name) as partial:
            np.save(partial, tensor.values, allow_pickle=False)
    return {
        "folder": folder.name,
        "text": [
            {"core": core, "file": f"{core}.txt", "lines": len(lines), "first_line": lines[0][:200]}
            for core, lines in texts.items()
        ],
        "tensors": [_entry(tensor) for tensor in prints.tensors],
        "problems": prints.problems,
    }


def _entry(tensor: PrintedTensor) -> dict[str, Any]:
    finite = tensor.values[np.isfinite(tensor.values)]
    return {
        "file": tensor.file_name,
        **{
            key: getattr(tensor, key)
            for key in ("core", "desc", "occurrence", "data_type", "position", "line")
        },
        "shape": list(tensor.values.shape),
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "nan_or_inf": tensor.values.size - finite.size,
    }
