"""The names of dump files and of the npy files made from them, and the folders that hold them."""

import logging
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fusebench.errors import InputError
from fusebench.files import read_text

logger = logging.getLogger(__name__)

MAPPING = "mapping.csv"
OVERFLOW_PREFIX = "Opdebug.Node_OpDebug."
_MAX_NAME_BYTES = 255
_DUMP = re.compile(r"([^.]+)\.(.+?)((?:\.[0-9]{1,20}){2,7})")
_HASHED = re.compile(r"[0-9]{1,20}")
_SHORT = re.compile(r"[0-9a-f]+(?:\.npy|\.bin)?")


@dataclass(frozen=True)
class DumpName:
    op_type: str
    op_name: str
    """Mangled."""
    task: int
    time_us: int


def mangle(name: str) -> str:
    """Returns an operator's name or type as it appears in a file name. Different names can give the same."""
    return re.sub(r"[ ./\\]", "_", name)


def parse_dump_name(name: str) -> DumpName | None:
    """Parses `<type>.<name>.<task>[.<stream>].<time>`, which FFTS+ follows with four more numbers."""
    match = _DUMP.fullmatch(name)
    if not match:
        return None
    numbers = [int(number) for number in match[3].split(".")[1:]]
    return DumpName(match[1], match[2], numbers[0], numbers[-5] if len(numbers) > 5 else numbers[-1])


def is_dump_name(name: str) -> bool:
    return bool(_DUMP.fullmatch(name) or _HASHED.fullmatch(name))


def shorten(name: str) -> str:
    """Returns the name that msaccucmp gives to a file whose own would be too long."""
    if len(os.fsencode(name)) < _MAX_NAME_BYTES:
        return name
    text = name.encode(errors="replace").decode()
    return uuid.uuid3(uuid.NAMESPACE_DNS, text).hex + name[name.rindex(".") :]


def read_mapping(folder: Path) -> dict[str, str]:
    """Maps each hashed file name in `folder` to the name that was meant, which is never used as a path."""
    path = folder / MAPPING
    if not path.is_file():
        return {}
    mapping, damaged = {}, []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t]", line.strip(" ,;\t"), maxsplit=1)]
        if len(cells) == 2 and _SHORT.fullmatch(cells[0]):
            mapping[cells[0]] = cells[1]
        elif any(character.isdigit() for character in cells[0]) and line.count(".") > 3:
            damaged.append(number)
    if damaged:
        logger.warning(
            "%s, line %d: no hash starts it; a spreadsheet may have rounded it. Copy the file again, "
            "or npy files with hashed names cannot be traced to their operators.",
            path,
            damaged[0],
        )
    return mapping


def walk(source: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder at or below `source` with its files, in order. Hidden entries are passed over."""
    if source.is_file():
        yield source.parent, [source.name]
        return
    if not source.is_dir():
        raise InputError(f"{source}: no such file or folder.")
    waiting, seen = [source], set()
    while waiting:
        folder = waiting.pop()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as scan:
                entries = sorted((entry for entry in scan if entry.name[0] != "."), key=lambda e: e.name)
            waiting += [folder / entry.name for entry in reversed(entries) if entry.is_dir()]
            names = [entry.name for entry in entries if entry.is_file()]
        except OSError as error:
            raise InputError(f"{folder}: cannot be listed ({error.strerror}).") from None
        yield folder, names
