"""A kernel run's folder: filling it from profiles and logs, and reading it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fusebench import runs
from fusebench.custom_kernels.comparing import Kernel, KernelPair, compare, kernels_of
from fusebench.custom_kernels.model import Launch
from fusebench.custom_kernels.prints import TIMING_WARNING, Prints, read_prints, write_prints
from fusebench.errors import InputError
from fusebench.files import plain, read_json, to_json, write_text
from fusebench.result import KernelResult

DETAILS = "kernels.json"
PRINTS = "prints"


@dataclass(frozen=True)
class Details:
    launches: list[Launch]
    pairs: list[KernelPair]
    schema_version: int = 1


def prints_in(log: Path) -> Prints:
    prints = read_prints(log)
    if not prints.found:
        raise InputError(
            f"{log}: no kernel printed here. There is no line with 'DumpHead:', 'DumpTensor:' or "
            "'[AIV Block n]'. Save the program's standard output, with the kernel's prints on."
        )
    return prints


def record_prints(run_dir: Path, prints: Prints) -> None:
    if prints.found:
        index = write_prints(prints, run_dir / PRINTS)
        with runs.edit_result(run_dir, KernelResult) as result:
            result.prints, result.timing_valid, result.warnings = index, False, [TIMING_WARNING]


def record_profile(
    run_dir: Path,
    launches: Sequence[Launch],
    origin: Path,
    baseline: tuple[Sequence[Launch], Path] | None = None,
) -> None:
    """Store launches, and their comparison with a baseline. Call `record_prints` first if there is a log."""
    printed = any(map(_ran_with_prints, [run_dir, origin, *([baseline[1]] if baseline else [])]))
    pairs = compare(baseline[0], launches, timed=not printed) if baseline else []
    write_text(run_dir / DETAILS, to_json(Details(list(launches), pairs)))
    brief = [{key: value for key, value in pair.items() if key != "differences"} for pair in plain(pairs)]
    with runs.edit_result(run_dir, KernelResult) as result:
        result.kernels = [_summary(kernel) for kernel in kernels_of(launches)]
        result.pairs = brief if baseline else None
        # Without the program's output, nothing tells whether it printed.
        result.timing_valid = False if printed else True if origin.parent == run_dir else None
        result.warnings = [TIMING_WARNING] if printed else []


def _ran_with_prints(path: Path) -> bool:
    """Tell whether this is a run's folder, or a profile inside one, whose program printed."""
    folders = [path.absolute(), *path.absolute().parents][:6]
    return any((folder / PRINTS).is_dir() and (folder / runs.RESULT).is_file() for folder in folders)


def _summary(kernel: Kernel) -> dict[str, Any]:
    launch = kernel.typical
    kept = ("bound", "pipes", "balance", "figures", "rooflines", "insight_file", "warnings", "advice")
    return {
        **plain(launch.info),
        "name": launch.name,
        "source": launch.source,
        "launches": len(kernel.launches),
        "duration_us": kernel.duration_us,
        "min_duration_us": min(kernel.durations_us, default=None),
        "max_duration_us": max(kernel.durations_us, default=None),
        **{key: plain(getattr(launch, key)) for key in kept},
        "instructions": plain(launch.instructions[:20]),
        "lines": plain(launch.lines[:20]),
    }


def read_details(run_dir: Path) -> Details:
    path = run_dir / DETAILS
    if not path.exists():
        return Details([], [])
    try:
        return msgspec.convert(read_json(path), Details)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: damaged, or written by a newer fusebench ({error}).") from None
