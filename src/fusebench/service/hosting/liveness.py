"""Telling a live process from a dead one on this machine.

A process keeps a marker file locked. The kernel drops the lock however the process ends, and unlike a
process id a lock means the same after a reboot and across containers.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fusebench import runs


def _folder() -> Path:
    return runs.home() / "active"


@contextmanager
def marked_alive(facts: Mapping[str, object], *, leave_marker: bool = False) -> Iterator[None]:
    """Mark this process as alive. If it dies inside the block, `dead_processes` gives `facts`.

    With `leave_marker` it also does once the block has ended.
    """
    _folder().mkdir(parents=True, exist_ok=True)
    draft = _folder() / f"{os.urandom(8).hex()}.new"
    marker = draft.with_suffix(".json")
    with draft.open("w", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump({"schema_version": 1, **facts}, file)
        file.flush()
        # Renamed only when locked and whole, so that it is never taken for a dead one.
        draft.replace(marker)
        try:
            yield
        finally:
            if not leave_marker:
                marker.unlink(missing_ok=True)


def dead_processes() -> Iterator[dict[str, Any]]:
    """Yield the facts of each dead process. Its marker goes once the caller asks for the next."""
    for marker in sorted(_folder().glob("*.json")):
        try:
            file = marker.open("r+", encoding="utf-8")
        except OSError:
            continue
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                continue
            facts = None
            with suppress(ValueError):
                facts = json.load(file)
            # A process that ended well removed its marker before it let go of the lock.
            if marker.exists() and isinstance(facts, dict):
                yield facts
            marker.unlink(missing_ok=True)
