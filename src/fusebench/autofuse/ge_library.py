"""Finds the user's ExecuteGraph_C, tells its revision, and checks what that revision needs."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from fusebench import processes
from fusebench.autofuse.context import RunContext
from fusebench.capture import msprof
from fusebench.config.autofuse import Revision
from fusebench.config.profile import MsprofOptions
from fusebench.errors import InputError
from fusebench.worker import ge_replay

_NEEDS: dict[Revision, tuple[str, ...]] = {
    "26.0": ("numpy", "torch", "torch_npu"),
    "26.1": ("numpy", "acl", "mstx", "ge"),
}
# Only the older library starts GE itself, so only it has this symbol.
_STARTS_GE = b"GEInitialize"
_PROBE_LIMIT_S = 120


class NoLibrary(InputError):
    """None was named, and none is on the import path."""


@dataclass(frozen=True)
class Library:
    path: Path
    revision: Revision
    python: str


def find_library(context: RunContext) -> Library:
    options = context.config.replay
    python = options.python or sys.executable
    modules = _modules(python, context)
    path = options.library or modules.get(ge_replay.LIBRARY)
    if path and Path(path).is_dir():
        path = str(Path(path) / f"{ge_replay.LIBRARY}.so")
    if not path or not Path(path).is_file():
        raise (InputError if options.library else NoLibrary)(
            f"{path or 'ExecuteGraph_C.so'} was not found. Build it with `bash build.sh` in msprof-analyze's "
            "misc/autofuse_performance_comparison, then give its path in --library or replay.library, or put "
            "its folder on PYTHONPATH."
        )
    read: Revision = "26.0" if _STARTS_GE in Path(path).read_bytes() else "26.1"
    revision = read if options.revision == "auto" else options.revision
    if missing := [name for name in _NEEDS[revision] if name not in modules]:
        raise InputError(
            f"{path} has the interface of release {revision}, which needs {', '.join(missing)}, and {python} "
            "has none. Set replay.python to the interpreter that it was built for, with CANN's packages."
        )
    if revision == "26.1":
        msprof.find_msprof(context.env)
        msprof.collect_arguments([python], context.run_dir, MsprofOptions())
    return Library(Path(path).absolute(), revision, python)


def _modules(python: str, context: RunContext) -> dict[str, str | None]:
    finished = processes.run([python, ge_replay.__file__], timeout_s=_PROBE_LIMIT_S, env=context.env)
    _, mark, listing = finished.output.partition(ge_replay.PROBE_MARK)
    if not (finished.ok and mark):
        raise InputError(f"replay.python: {python} {finished.ending}. {finished.output[-500:]}".strip())
    modules: dict[str, str | None] = json.loads(listing.splitlines()[0])
    return modules
