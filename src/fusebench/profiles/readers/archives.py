"""A packed capture, unpacked into a folder of our own for as long as it is read."""

import lzma
import os
import re
import shutil
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from fusebench import runs
from fusebench.errors import InputError
from fusebench.files import FULL_DISK
from fusebench.profiles.readers.signatures import is_zip
from fusebench.profiles.readers.trace_events import MAX_EXPANSION

MAX_UNPACKED_BYTES = 20 << 30
MAX_MEMBERS = 200_000
MAX_DEPTH = 100
SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ALWAYS_ALLOWED_BYTES = 64 << 20
# Raw data is most of a capture's size, and nothing here reads it.
_WANTED = re.compile(r"\.(csv|json|json\.gz|db|json\.\d+)$", re.IGNORECASE)
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, UnicodeDecodeError)


def is_archive(path: Path) -> bool:
    with suppress(OSError, *_DAMAGE):
        return path.is_file() and (is_zip(path) or _is_tar(path))
    return False


def _is_tar(path: Path) -> bool:
    with tarfile.open(path) as archive:
        return archive.next() is not None


class UnpackedArchive:
    """`folder` stands for the archive, and is removed with the last reference to this object."""

    def __init__(self, archive: Path) -> None:
        self.archive = archive
        self.gaps: list[str] = []
        self.nested_archives: list[str] = []
        """Archives within the archive."""
        self._members = self._bytes = 0
        try:
            own = runs.unpacking_folder()
        except OSError as error:
            raise InputError(
                f"{runs.home()}: cannot unpack {archive.name} here ({error.strerror})."
            ) from None
        remove = weakref.finalize(self, _remove, own, os.getpid())
        self.folder = own / archive.name
        try:
            self.folder.mkdir()
            (self._unzip if is_zip(archive) else self._untar)()
        except BaseException:
            remove()
            raise

    def shown(self, text: object) -> str:
        """Replace our folder's path in a text with the archive's, which the user knows."""
        return str(text).replace(str(self.folder), str(self.archive))

    def refusal(self, error: object) -> str:
        """Word an error for the user. Damage to the archive comes first, as it is the likely cause."""
        message = self.shown(error)
        return " ".join(
            [*(f"{self.archive.parent}{os.sep}{gap}" for gap in self.gaps[:3] if gap not in message), message]
        )

    def _unzip(self) -> None:
        try:
            archive = zipfile.ZipFile(self.archive)
        except (*_DAMAGE, NotImplementedError):
            raise InputError(
                f"{self.archive}: is a cut-off or damaged zip archive with no index. Copy it again."
            ) from None
        with archive:
            # zipfile hands over no more of a member than its declared size.
            for member in archive.infolist():
                self._count(member.file_size)
                if member.flag_bits & 1:
                    raise InputError(f"{self.archive}: is protected by a password. Unpack it yourself.")
            for member in archive.infolist():
                is_link = member.external_attr >> 28 == 0o12
                try:
                    self._write(member.filename, None if is_link else partial(archive.open, member))
                except NotImplementedError:
                    raise InputError(
                        f"{self.archive}: uses a compression method that is not read. Unpack it yourself."
                    ) from None
                except _DAMAGE:
                    # Its checksum fails, so any byte of it may be wrong.
                    self._place(member.filename).unlink(missing_ok=True)
                    self.gaps.append(f"{self.archive.name}: {member.filename} is damaged, and was left out.")

    def _untar(self) -> None:
        try:
            with tarfile.open(self.archive) as archive:
                for member in archive:
                    self._count(member.size)
                    name = member.name + "/" * member.isdir()
                    self._write(name, partial(archive.extractfile, member) if member.isfile() else None)
                # tarfile takes a damaged header for the end, and gzip checks its sum only at the very end.
                rest = archive.fileobj.read(1 << 20)
                if not rest or rest.strip(b"\0"):
                    raise EOFError
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            self.gaps.append(f"{self.archive.name} is a cut-off or damaged archive: files may be missing.")

    def _count(self, size: int) -> None:
        self._members += 1
        self._bytes += size
        if self._members > MAX_MEMBERS:
            excess = f"has more than {MAX_MEMBERS:,} files"
        elif self._bytes > MAX_UNPACKED_BYTES:
            excess = f"unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB"
        elif self._bytes > max(self.archive.stat().st_size * MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES):
            excess = f"expands more than {MAX_EXPANSION} times"
        else:
            return
        raise InputError(f"{self.archive}: {excess}, the limit for an archive. Unpack it yourself.")

    def _place(self, name: str) -> Path:
        # Windows writes backslashes and drive letters. A leading slash is dropped, as tar drops it.
        parts = [part for part in re.split(r"[\\/]", re.sub(r"^[A-Za-z]:", "", name)) if part]
        if ".." in parts:
            raise InputError(f"{self.archive}: the file {name!r} would land outside the archive's folder.")
        if len(parts) > MAX_DEPTH:
            raise InputError(
                f"{self.archive}: its folders are nested over {MAX_DEPTH} deep, which is the limit."
            )
        return self.folder.joinpath(*parts)

    def _write(self, name: str, content: Callable[[], IO[bytes] | None] | None) -> None:
        """Unpack one member.

        Only folders and plain files are ever made, so no later member can be led outside by a link.
        """
        place, is_folder = self._place(name), name.endswith(("/", "\\"))
        if name.lower().endswith(SUFFIXES):
            self.nested_archives.append(name)
        try:
            (place if is_folder else place.parent).mkdir(parents=True, exist_ok=True)
            if is_folder or not _WANTED.search(name):
                return
            if content is None or (source := content()) is None:
                self.gaps.append(f"{self.archive.name}: {name} is a link, and was left out.")
                return
            with source, place.open("wb") as file:
                shutil.copyfileobj(source, file)
        except OSError as error:
            if error.errno is None:
                raise EOFError from error  # How gzip and bz2 report damage.
            advice = " Free some space, or move FUSEBENCH_HOME." if error.errno in FULL_DISK else ""
            raise InputError(
                f"{self.archive}: cannot unpack {name[:200]!r} into {runs.home()} ({error.strerror}).{advice}"
            ) from None


def _remove(folder: Path, owner: int) -> None:
    # A forked reader has a copy of the object, and must leave the files to its parent.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        runs.release(folder)
