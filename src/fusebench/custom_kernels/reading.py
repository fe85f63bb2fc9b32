"""Every launch in a folder of `msprof op`, whichever of its layouts it has."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fusebench.custom_kernels.counters import BasicInfo, read_basic_info, read_cores
from fusebench.custom_kernels.device_summary import summarize
from fusebench.custom_kernels.discovery import COUNTER_FILE, KINDS, SIMULATOR_FILE, walk
from fusebench.custom_kernels.model import Launch
from fusebench.custom_kernels.simulator import read_simulation
from fusebench.errors import InputError

_KINDS = {kind.lower(): kind for kind in KINDS}
_INSIGHT = "visualize_data.bin"

KeyT = TypeVar("KeyT")


def read_launches(path: Path) -> list[Launch]:
    """Read every launch below `path`. A file stands for its folder, as a launch's files belong together."""
    if not path.exists():
        raise InputError(f"{path}: no such folder.")
    root = (path.parent if path.is_file() else path).absolute()
    counted: dict[Path, dict[str, Path]] = defaultdict(dict)
    simulated: dict[Path, dict[tuple[str, str], Path]] = defaultdict(dict)
    for folder, names in walk(root):
        for name in names:
            if found := COUNTER_FILE.fullmatch(name):
                _put(counted[folder], _KINDS[found[1].lower()], folder / name)
            elif found := SIMULATOR_FILE.fullmatch(name):
                above = folder.parent if folder.name == found[1] and folder != root else folder
                _put(simulated[above], (found[1], found[2].lower()), folder / name)
        if path.is_file():
            break
    launches = [_on_device(folder, files) for folder, files in counted.items()]
    launches += [_in_simulator(folder, tables) for folder, tables in simulated.items()]
    if not launches:
        raise InputError(
            f"{root}: incomplete. It has neither OpBasicInfo.csv nor a simulator's core*_instr_exe.csv, so "
            "msprof op recorded no kernel or did not finish. "
            "Check kernel_name (--kernel-name), and run it again."
        )
    seen: Counter[tuple[str, str]] = Counter()
    for at, launch in enumerate(launches):
        launches[at] = replace(launch, index=seen[launch.source, launch.name])
        seen[launch.source, launch.name] += 1
    return launches


def _put(files: dict[KeyT, Path], key: KeyT, path: Path) -> None:
    earlier = files.setdefault(key, path)
    if earlier != path:
        raise InputError(
            f"{path.parent}: {earlier.name} and {path.name} are of different launches. Keep one."
        )


def _on_device(folder: Path, files: dict[str, Path]) -> Launch:
    info = read_basic_info(files.pop("OpBasicInfo")) if "OpBasicInfo" in files else BasicInfo()
    launch = summarize(info.name or _name_from(folder), info, read_cores(files))
    return replace(launch, insight_file=_insight_file(folder))


def _in_simulator(folder: Path, tables: dict[tuple[str, str], Path]) -> Launch:
    # The trace of all cores repeats those in the cores' own folders.
    per_core = [_trace(core) for core in dict.fromkeys(path.parent for path in tables.values())]
    traces = [trace for trace in ([_trace(folder)] if _trace(folder) else per_core) if trace]
    name = _name_from(folder.parent if folder.name == "simulator" else folder)
    return replace(read_simulation(name, tables, traces), insight_file=_insight_file(folder))


def _trace(folder: Path) -> Path | None:
    return min(
        (path for path in folder.iterdir() if re.fullmatch(r"trace(_\d+)?\.json", path.name)), default=None
    )


def _name_from(folder: Path) -> str:
    """Take a kernel's name from the folders <kernel>/<launch>. A single simulated kernel has none."""
    return folder.parent.name if folder.name.isdigit() else "kernel"


def _insight_file(folder: Path) -> str | None:
    return str(folder / _INSIGHT) if (folder / _INSIGHT).is_file() else None
