"""A kernel run's folder: filling it from profiles and logs, and reading it back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fusebench import jobs, runs
from fusebench.config.kernel import KernelConfig
from fusebench.config.loading import validate
from fusebench.errors import InputError
from fusebench.files import plain, read_json, to_json, write_text
from fusebench.kernels.comparing import Kernel, Pair, compare, kernels_of
from fusebench.kernels.model import Launch
from fusebench.kernels.prints import TIMING_WARNING, Prints, read_prints, write_prints
from fusebench.kernels.reading import read_launches

DETAILS = "kernels.json"
PRINTS = "prints"


@dataclass(frozen=True)
class Details:
    launches: list[Launch]
    pairs: list[Pair]
    schema_version: int = 1


def analyze_kernel(path: Path, out: Path | None) -> Path:
    launches = read_launches(path)
    with _run(launches[0].name, out, profile=path) as run_dir:
        record_profile(run_dir, launches, path)
    return run_dir


def compare_kernels(baseline: Path, variant: Path, out: Path | None) -> Path:
    before, after = read_launches(baseline), read_launches(variant)
    compare(before, after)  # Refuses unlike sides before a folder is made.
    with _run(after[0].name, out, profile=variant, baseline=baseline) as run_dir:
        record_profile(run_dir, after, variant, (before, baseline))
    return run_dir


def extract_prints(log: Path, out: Path | None) -> Path:
    prints = prints_in(log)
    with _run(log.stem, out, log=log) as run_dir:
        record_prints(run_dir, prints)
    return run_dir


def prints_in(log: Path) -> Prints:
    prints = read_prints(log)
    if not prints.found:
        raise InputError(
            f"{log}: no kernel printed here. There is no line with 'DumpHead:', 'DumpTensor:' or "
            "'[AIV Block n]'. Save the program's standard output, with the kernel's prints on."
        )
    return prints


@contextmanager
def _run(name: str, out: Path | None, **paths: Path) -> Iterator[Path]:
    # Without its build's hash, so that the versions of a kernel share a name in the history.
    name = re.sub("_[0-9a-f]{32}.*", "", name)[:100] or "kernel"
    config = validate(KernelConfig, {"name": name, **{key: str(path) for key, path in paths.items()}})
    with runs.direct_run("kernel", name, config, out) as run_dir:
        yield run_dir
    jobs.write_reports(run_dir)


def record_prints(run_dir: Path, prints: Prints) -> None:
    if prints.found:
        index = write_prints(prints, run_dir / PRINTS)
        runs.update_result(run_dir, {"prints": index, "timing_valid": False, "warnings": [TIMING_WARNING]})


def record_profile(
    run_dir: Path,
    launches: Sequence[Launch],
    origin: Path,
    baseline: tuple[Sequence[Launch], Path] | None = None,
) -> None:
    """Call `record_prints` first, if there is a log."""
    printed = any(map(_ran_with_prints, [run_dir, origin, *([baseline[1]] if baseline else [])]))
    pairs = compare(baseline[0], launches, timed=not printed) if baseline else []
    write_text(run_dir / DETAILS, to_json(Details(list(launches), pairs)))
    fields = {
        "kernels": [_summary(kernel) for kernel in kernels_of(launches)],
        "pairs": [_without(plain(pair), "differences") for pair in pairs] if baseline else None,
        # Without the program's output, nothing tells whether it printed.
        "timing_valid": False if printed else True if origin.parent == run_dir else None,
        "warnings": [TIMING_WARNING] if printed else [],
    }
    runs.update_result(run_dir, fields)


def _ran_with_prints(path: Path) -> bool:
    """Is this a run's folder, or a profile inside one, whose program printed?"""
    folders = [path.absolute(), *path.absolute().parents][:6]
    return any((folder / PRINTS).is_dir() and (folder / runs.RESULT).is_file() for folder in folders)


def _without(data: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in keys}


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
