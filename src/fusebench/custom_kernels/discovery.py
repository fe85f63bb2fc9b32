"""Finding the output of `msprof op` and `msprof op simulator`, by its files rather than its name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fusebench.files import natural_key

# OPPROF_*/device0/<kernel>/<launch>/simulator/<core>/, and two folders above it.
MAX_DEPTH = 8
MAX_FOLDERS = 100_000
KINDS = (
    "OpBasicInfo",
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "L2Cache",
    "ResourceConflictRatio",
)
COUNTER_FILE = re.compile(rf"({'|'.join(KINDS)})(?:_\d+)?\.csv", re.IGNORECASE)
SIMULATOR_FILE = re.compile(r"(core\d+\.[a-z]+\d*)_(instr|code)_exe(?:_\d+)?\.csv", re.IGNORECASE)
_MODEL_PROFILE = re.compile(r"PROF_.*|.*_ascend_pt|ASCEND_PROFILER_OUTPUT|mindstudio_profiler_output")


def is_kernel_profile(path: Path) -> bool:
    """Tell whether this is output of `msprof op`, or a folder that holds some and no model profile."""
    if path.is_file():
        return _is_kernel_file(path.name)
    if path.absolute().name.startswith("OPPROF_"):
        return path.is_dir()
    found = False
    for folder, names in walk(path):
        if _MODEL_PROFILE.fullmatch(folder.name):
            return False
        found = found or folder.name.startswith("OPPROF_") or any(map(_is_kernel_file, names))
    return found


def holds_kernel_files(root: Path) -> bool:
    return any(_is_kernel_file(name) for _, names in walk(root) for name in names)


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names, in a stable order. Links to folders are not followed."""
    for count, (folder, children, names) in enumerate(os.walk(root)):
        if count >= MAX_FOLDERS:
            return
        deep = len(Path(folder).relative_to(root).parts) >= MAX_DEPTH
        children[:] = [] if deep else sorted(set(children) - {"__MACOSX", "dump"}, key=natural_key)
        yield Path(folder), sorted(names)


def _is_kernel_file(name: str) -> bool:
    return bool(COUNTER_FILE.fullmatch(name) or SIMULATOR_FILE.fullmatch(name))
