"""Reading the two sides of a comparison."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fusebench import runs
from fusebench.config.analyze import AdviceThresholds
from fusebench.config.compare import CompareConfig
from fusebench.errors import FusebenchError
from fusebench.profiles import results
from fusebench.profiles.advice.ranking import add_advice
from fusebench.profiles.analysis import export_device, summarize_captures
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.json_summary import comparison_summary
from fusebench.profiles.readers.discovery import find_captures
from fusebench.profiles.results import Analysis, DeviceProfile
from fusebench.profiles.summary import typical_step
from fusebench.profiles.tables import Profile
from fusebench.result import CompareResult


class ProfileSide(NamedTuple):
    role: str
    path: Path
    capture: str | None = None
    steps: Sequence[int] | None = ()
    ranks: Sequence[int] = ()
    advise: bool = False
    """Whether to give advice for the first device."""


def read_side(side: ProfileSide, out: Path | None) -> Analysis:
    folders: list[str] = []

    def finish(profile: Profile, device: DeviceProfile, folder: str) -> None:
        device.typical_step = typical_step(profile)
        if side.advise and next(iter(folders), folder) == folder:
            add_advice(profile, device, AdviceThresholds())
        folders.append(folder)
        if out:
            export_device(profile, device, out, f"{side.role}/{folder}")

    captures = find_captures(side.path, side.capture, f"{side.role}_capture")
    return summarize_captures(side.path, captures, side.steps, finish, side.ranks)


def sides_of(config: CompareConfig) -> tuple[ProfileSide, ProfileSide]:
    before = ProfileSide(
        "baseline", Path(config.baseline), config.baseline_capture, config.baseline_steps, config.ranks
    )
    after = ProfileSide(
        "variant", Path(config.variant), config.variant_capture, config.variant_steps, config.ranks
    )
    return before, after


def compare_configured(config: CompareConfig, run_dir: Path) -> None:
    """Compare, and store the result and every call in an existing run folder."""
    baseline, variant = sides_of(config)
    comparison = compare_analyses(*_read_both(baseline, variant._replace(advise=True), run_dir))
    results.save(comparison, run_dir / results.COMPARISON)
    runs.merge_result(run_dir, CompareResult, comparison_summary(comparison))


def _read_both(baseline: ProfileSide, variant: ProfileSide, out: Path) -> tuple[Analysis, Analysis]:
    # A fork copies the locks that other threads hold, and a flow has several. A spawned process would run
    # the caller's script again.
    if sys.platform != "linux" or threading.active_count() > 1:
        return read_side(baseline, out), read_side(variant, out)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _end_with_parent) as second_core:
        try:
            other = second_core.submit(read_side, variant, out)
            return read_side(baseline, out), other.result()
        except BrokenExecutor:
            raise FusebenchError("A helper process ended without a result. Is memory short?") from None


def _end_with_parent() -> None:
    """End this process when its parent is killed, or it would wait for work for ever."""

    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
