"""Reading the two sides of a comparison, and storing it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusebench import runs
from fusebench.profiles import results
from fusebench.profiles.analysis import choose_ranks, export_device, summarize_captures
from fusebench.profiles.comparison import compare_analyses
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


def sides_of(config: Mapping[str, Any]) -> list[Side]:
    """`config` has the keys of a CompareConfig."""
    return [
        Side(role, Path(config[role]), config[f"{role}_capture"], config[f"{role}_steps"], config["ranks"])
        for role in ("baseline", "variant")
    ]


def compare_into(config: Mapping[str, Any], run_dir: Path) -> Comparison:
    comparison = compare_analyses(*(read_side(side, run_dir) for side in sides_of(config)))
    store(comparison, run_dir)
    return comparison


def store(comparison: Comparison, run_dir: Path) -> None:
    results.save(comparison, run_dir / results.COMPARISON)
    runs.update_result(run_dir, results.comparison_summary(comparison))
