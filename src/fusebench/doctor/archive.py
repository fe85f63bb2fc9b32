"""The self-test's folder as one zip file that is fit to be published."""

import getpass
import json
import re
import socket
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from fusebench import secrets
from fusebench.files import atomic, to_json

MAX_FILE_BYTES = 8 << 20
MAX_TOTAL_BYTES = 24 << 20
_KEPT_LOG_BYTES = 1 << 20
# A shorter name, such as "npu", is hidden only where it stands as a user's or a host's would.
_DISTINCT_LENGTH = 4

T = TypeVar("T")


class Anonymizer:
    """Hides secrets, the names of this user and this host, and the name of anybody's home folder."""

    def __init__(self) -> None:
        names = {Path.home().name, socket.gethostname(), socket.gethostname().partition(".")[0]}
        with suppress(KeyError, OSError):
            names.add(getpass.getuser())
        patterns = [r"(?<=/home/)[\w.@-]+"]
        for name in sorted(names - {""}, key=len, reverse=True):
            word = re.escape(name)
            distinct = len(name) >= _DISTINCT_LENGTH and not name.isdecimal()
            before = "(?<![A-Za-z0-9])" if distinct else "(?:(?<=[/=@~])|(?<=-of-))"
            patterns += [f"{before}{word}(?![A-Za-z0-9])", f"(?<![A-Za-z0-9]){word}(?=@)"]
        self._names = re.compile("|".join(patterns))
        self._binary_names = re.compile("|".join(patterns).encode(errors="surrogateescape"))
        # Binary formats have no word boundaries: in SQLite, a field follows the last without a gap.
        self._long_names = [name.encode(errors="surrogateescape") for name in names if len(name) > 5]
        self._home = re.compile(rf"(?<![\w.]){re.escape(str(Path.home()))}(?=/)")

    def text(self, text: str) -> str:
        return self._hide_names(secrets.mask(text))

    def as_json(self, value: object) -> str:
        """Returns JSON, masked value by value, since masking its text could break an escape or a key."""
        return to_json(self._hide_names(secrets.mask_data(value)), indent=1) + "\n"

    def _hide_names(self, value: T) -> T:
        if isinstance(value, dict):
            return cast(T, {key: self._hide_names(item) for key, item in value.items()})
        if isinstance(value, list):
            return cast(T, list(map(self._hide_names, value)))
        return (
            cast(T, self._names.sub("xxx", self._home.sub("~", value))) if isinstance(value, str) else value
        )

    def data(self, data: bytes) -> bytes | None:
        """Masks a file's bytes, or returns None for a binary file with a secret. Names keep their length."""
        text = data.decode(errors="surrogateescape")
        if b"\0" not in data:
            return self.text(text).encode(errors="surrogateescape")
        if secrets.mask(text) != text:
            return None
        for name in sorted(self._long_names, key=len, reverse=True):
            data = data.replace(name, b"x" * len(name))
        return self._binary_names.sub(lambda found: b"x" * len(found[0]), data)


def write_archive(folder: Path, target: Path) -> None:
    """Zips the folder, small files first. `left-out.txt` lists what was too large or could not be masked."""
    anonymizer, room, left_out = Anonymizer(), MAX_TOTAL_BYTES, []
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    with atomic(target) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(files, key=lambda path: (path.suffix != ".log", path.stat().st_size)):
            name = anonymizer.text(str(path.relative_to(folder))).encode(errors="replace").decode()
            data = _content(path, anonymizer)
            if data is None or len(data) > room:
                left_out.append(f"{name} ({path.stat().st_size:,} bytes)\n")
            else:
                archive.writestr(name, data)
                room -= len(data)
        archive.writestr("left-out.txt", "".join(left_out))


def _content(path: Path, anonymizer: Anonymizer) -> bytes | None:
    size = path.stat().st_size
    with suppress(OSError), path.open("rb") as file:
        if path.suffix == ".log" and size > _KEPT_LOG_BYTES:
            # Whole lines only, since half a secret would not be recognised.
            start = file.read(_KEPT_LOG_BYTES // 2).rpartition(b"\n")[0]
            file.seek(-_KEPT_LOG_BYTES // 2, 2)
            return anonymizer.data(start + b"\n[...]\n" + file.read().partition(b"\n")[2])
        if size <= MAX_FILE_BYTES:
            data = file.read()
            if path.suffix == ".json":
                with suppress(ValueError, RecursionError):
                    return anonymizer.as_json(json.loads(data)).encode(errors="backslashreplace")
            return anonymizer.data(data)
    return None
