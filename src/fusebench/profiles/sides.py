"""Reading the two sides of a comparison, and storing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusebench import runs
from fusebench.profiles import results
from fusebench.profiles.analysis import choose_ranks, export_device, summarize_captures
from fusebench.profiles.discovery import find_captures
from fusebench.profiles.results import Analysis, Comparison, Device
from fusebench.profiles.summary import typical_step
from fusebench.profiles.tables import Profile


class Side(NamedTuple):
    role: str
    path: Path
    capture: str | None = None
    steps: Sequence[int] | None = ()
    ranks: Sequence[int] = ()


def read_side(side: Side, out: Path | None) -> Analysis:
    def finish(profile: Profile, device: Device, folder: str) -> None:
        device.typical_step = typical_step(profile)
        if out:
            export_device(profile, device, out, f"{side.role}/{folder}")

    captures = find_captures(side.path, side.capture, f"--{side.role}-capture")
    return summarize_captures(side.path, choose_ranks(captures, side.ranks, side.path), side.steps, finish)


def store(comparison: Comparison, run_dir: Path) -> None:
    results.save(comparison, run_dir / results.COMPARISON)
    runs.update_result(run_dir, results.comparison_summary(comparison))
