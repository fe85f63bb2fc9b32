"""Where downloads are kept, and the lock that lets one process at a time add to an entry."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fusebench.errors import FusebenchError
from fusebench.files import read_json, safe_name, write_json
from fusebench.runs import home

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class FetchError(FusebenchError):
    """A download failed, and the cache cannot stand in for it."""


def cache_folder(kind: str) -> Path:
    return home() / "cache" / kind


def entry_folder(kind: str, name: str) -> Path:
    """Return the folder of one repository. The digest keeps names that look alike apart."""
    digest = hashlib.sha256(name.encode()).hexdigest()[:12]
    return cache_folder(kind) / f"{safe_name(name.rstrip('/').rpartition('/')[2])}-{digest}"


@contextmanager
def locked(entry: Path, what: str) -> Iterator[None]:
    """Hold an entry's lock. The kernel releases it when its holder dies."""
    entry.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry / "lock")
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another run that is fetching %s", what)
        held = lock.acquire()
    with held:
        yield


def recall(entry: Path) -> dict[str, str]:
    """Return the commit that each name stood for when it was last downloaded whole."""
    try:
        stored = read_json(entry / "names.json")
        return dict(stored["names"]) if stored["version"] == FORMAT_VERSION else {}
    except (FusebenchError, KeyError, TypeError, ValueError):
        return {}


def remember(entry: Path, name: str, commit: str) -> None:
    write_json(entry / "names.json", {"version": FORMAT_VERSION, "names": recall(entry) | {name: commit}})
