"""Notes the files that a process opens, in a journal that it shares with its children.

It wraps `open`. An audit hook could never be taken off again, and would slow the steps that are timed later.
"""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "FUSEBENCH_JOURNAL"
OPENED, WRITTEN, NAMESAKE = "opened", "written", "namesake"

_noted: set[tuple[str, ...]] = set()


class _NotingOpen:
    """An object, since a function would become a method where a class keeps `open` as an attribute."""

    def __init__(self, wrapped: Any) -> None:
        self.__wrapped__, self.__name__ = wrapped, "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if VARIABLE in os.environ and isinstance(file, (str, bytes, os.PathLike)):
            note(os.fsdecode(file), OPENED if "r" in mode else WRITTEN)
        return self.__wrapped__(file, mode, *args, **kwargs)


def start() -> None:
    vars(builtins)["open"] = vars(io)["open"] = _NotingOpen(builtins.open)
    atexit.register(note_loaded)


def stop() -> None:
    os.environ.pop(VARIABLE, None)
    if isinstance(builtins.open, _NotingOpen):
        vars(builtins)["open"] = vars(io)["open"] = builtins.open.__wrapped__


def note(path: str, how: str = NAMESAKE) -> None:
    """Append `how`, the working directory and `path` to the journal, each ended by a null byte."""
    try:
        entry = (how, "" if os.path.isabs(path) else os.getcwd(), path)
        if entry in _noted or "\0" in path:
            return
        _noted.add(entry)
        journal = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(journal, os.fsencode("\0".join(entry) + "\0"))
        finally:
            os.close(journal)
    except (OSError, KeyError, UnicodeError):
        # Nobody reads the journal any more, and the program must not notice.
        return


def _imported_files() -> set[str]:
    # Through __dict__, since lazy modules import things when asked for an attribute.
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    return {os.path.abspath(file) for file in files if isinstance(file, str)}


def note_loaded() -> None:
    """Note the imported modules, and what native code has mapped, such as libraries and safetensors."""
    if VARIABLE not in os.environ:
        return
    files = _imported_files()
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            files |= {line[line.index("/") : -1] for line in maps if "/" in line}
    for file in files:
        note(file, OPENED)
