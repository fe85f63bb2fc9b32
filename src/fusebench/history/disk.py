"""Keeping the pages, traces and downloads in the home within their bounds. Results are never touched."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fusebench import runs
from fusebench.autofuse.operators import SIDES
from fusebench.config.history import load_settings
from fusebench.errors import FusebenchError

logger = logging.getLogger(__name__)

# Where the flows keep what a profiler wrote.
_TRACES = ("profiles", "profile", *SIDES)
# Reports are rebuilt from the tables. XLA's outputs and HLO lie where GE's traces do, and are results.
_KEPT = (".parquet", ".html", ".xlsx", ".npy", ".hlo.txt")
# A kernel's counters are small, and later runs read them as their baseline.
_KEPT_OF_KERNELS = (*_KEPT, ".csv")
_CACHE_UNUSED_S = 7 * 86400


def keep_within_bounds(current: Path) -> None:
    """Delete the oldest pages, traces and downloads that pass their bounds, but nothing of `current`."""
    try:
        settings = load_settings()
        others = [run_dir for run_dir in runs.home().glob("runs/*") if not run_dir.is_symlink()]
        others = sorted((run_dir for run_dir in others if run_dir.name != current.name), reverse=True)
        _bound_pages(others, settings.pages_gb * 1e9 - _size(_pages(current)))
        _bound_traces(others, settings.traces_gb * 1e9 - _size(trace_files(current)))
        _bound_cache(settings.cache_gb * 1e9)
    except (FusebenchError, OSError) as error:
        logger.warning("Old pages, traces and downloads were not deleted: %s", error)


def _size(files: list[Path]) -> int:
    return sum(status.st_size for status in _statuses(files))


def _statuses(files: list[Path]) -> Iterator[os.stat_result]:
    for file in files:
        # Another run may be deleting it.
        with suppress(FileNotFoundError):
            yield file.lstat()


def _files_below(folder: Path) -> list[Path]:
    if folder.is_symlink():
        return []
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _pages(run_dir: Path) -> list[Path]:
    if not (run_dir / runs.HTML).exists():
        return []
    return [*run_dir.glob(f"operators/*/{runs.HTML}"), run_dir / runs.HTML]


def _bound_pages(run_dirs: list[Path], room: float) -> None:
    """Keep the pages that were drawn last, so one that somebody had drawn again is new."""
    drawn = [(page.st_mtime, run_dir) for run_dir in run_dirs for page in _statuses([run_dir / runs.HTML])]
    for _, run_dir in sorted(drawn, reverse=True):
        room -= _size(pages := _pages(run_dir))
        if room < 0 and not runs.is_claimed(run_dir) and (run_dir / runs.RESULT).exists():
            for page in pages:
                page.unlink(missing_ok=True)


def trace_files(run_dir: Path) -> list[Path]:
    """List a run's raw profiles."""
    if not any((run_dir / name).exists() for name in (*_TRACES, runs.CAPTURE)):
        return []
    with suppress(FusebenchError):
        flow = runs.read_result(run_dir).get("flow")
        # A program's captured models and calls go too. An autofuse run keeps its dumps under that name.
        names = _TRACES if flow == "autofuse" else (*_TRACES, runs.CAPTURE)
        kept = _KEPT_OF_KERNELS if flow == "kernel" else _KEPT
        return [
            file for name in names for file in _files_below(run_dir / name) if not file.name.endswith(kept)
        ]
    return []


def delete_traces(run_dir: Path) -> int:
    """Delete a run's raw profiles, and return the bytes freed."""
    freed = _size(files := trace_files(run_dir))
    for file in files:
        file.unlink(missing_ok=True)
        with suppress(OSError):
            os.removedirs(file.parent)
    return freed


def _bound_traces(run_dirs: list[Path], room: float) -> None:
    excess = []
    for run_dir in run_dirs:
        room -= (size := _size(trace_files(run_dir)))
        if size and room < 0 and not runs.is_claimed(run_dir):
            excess.append(run_dir)
    if not excess:
        return
    # Only now, so that a quick command does not wait for SQLAlchemy.
    from fusebench.history.shifts import evidence_runs
    from fusebench.history.store import open_store

    with open_store() as store:
        evidence = evidence_runs(store)
    if freed := sum(delete_traces(run_dir) for run_dir in excess if run_dir.name not in evidence):
        logger.info("Deleted %s MB of the oldest traces, to stay within traces_gb.", f"{freed / 1e6:,.0f}")


def _bound_cache(room: float) -> None:
    """Delete the downloads that were read longest ago. One that was read this week may be in use."""
    entries = []
    for entry in runs.home().glob("cache/*/*"):
        if statuses := list(_statuses(_files_below(entry))):
            used_s = max(max(status.st_atime, status.st_mtime) for status in statuses)
            entries.append((used_s, sum(status.st_size for status in statuses), entry))
    for used_s, size, entry in sorted(entries, reverse=True):
        room -= size
        if room < 0 and time.time() - used_s > _CACHE_UNUSED_S:
            logger.info("Deleting %s, to stay within cache_gb.", entry)
            # Renamed first, since an entry under its own name is taken to be whole.
            shutil.rmtree(entry.rename(entry.with_name(f"deleted-{os.urandom(4).hex()}")), ignore_errors=True)
