"""Puts a run's results into the vendor's layout in `output_path`, beside whatever is there already."""

import os
import shutil
from datetime import datetime, timedelta
from pathlib import Path

from fusebench import runs
from fusebench.autofuse.operators import SIDES
from fusebench.errors import InputError
from fusebench.files import atomic

_STEM = "autofuse_performance_comparison_result_"


def workbook_path(run_dir: Path) -> Path:
    return run_dir / f"{_STEM}{_started(run_dir):%Y%m%d%H%M%S}.xlsx"


def check_output(folder: Path) -> None:
    """Find out now, not after hours of replay, that nothing can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot make the output folder ({error.strerror}).") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: no permission to write here. Choose another output folder.")


def export_run(run_dir: Path, folder: Path) -> Path:
    """Returns the workbook's copy."""
    stamp = _claim_stamp(folder, _started(run_dir))
    workbook = folder / f"{_STEM}{stamp}.xlsx"
    for source, target in (
        (workbook_path(run_dir), workbook),
        (run_dir / runs.HTML, workbook.with_suffix(".html")),
    ):
        with atomic(target) as partial:
            shutil.copyfile(source, partial)
    for side in SIDES:
        (run_dir / side).mkdir(exist_ok=True)
        shutil.copytree(run_dir / side, folder / side / stamp, copy_function=_link, dirs_exist_ok=True)
    return workbook


def _started(run_dir: Path) -> datetime:
    return datetime.fromisoformat(runs.load_result(run_dir).started_at)


def _claim_stamp(folder: Path, moment: datetime) -> str:
    """Claim the first second that no other result has. Making its folder claims it, even in a race."""
    (folder / SIDES[0]).mkdir(parents=True, exist_ok=True)
    while True:
        stamp = f"{moment:%Y%m%d%H%M%S}"
        moment += timedelta(seconds=1)
        if not any(folder.glob(f"{_STEM}{stamp}.*")):
            try:
                (folder / SIDES[0] / stamp).mkdir()
            except FileExistsError:
                continue
            return stamp


def _link(source: str, target: str) -> None:
    """Link a file where the file system can, since profiles are large, and otherwise copy it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
