"""Keeping the index in step with the run folders, which hold all that it cannot do without."""

import logging
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from fusebench import runs
from fusebench.config.history import HistorySettings
from fusebench.errors import InputError, suggest
from fusebench.files import read_json, write_json
from fusebench.history.records import Operators, Run, read_run, utc_text
from fusebench.history.shifts import (
    Shift,
    forget_shifts,
    load_shifts,
    look_for_shifts,
    note_bisection,
    save_shift,
)
from fusebench.history.store import DamagedIndex, Filter, Store, open_store

logger = logging.getLogger(__name__)

ACCEPTED = "accepted.json"
_MAX_DEPTH = 4
_RUNS_PER_TRANSACTION = 50


@dataclass(frozen=True)
class RebuildResult:
    indexed: int
    removed: int
    skipped: list[str]
    """Why each unreadable folder was left out."""


def index_run(store: Store, run_dir: Path, settings: HistorySettings) -> Run:
    run, operators = read_run(run_dir)
    with store.writing():
        _add(store, run, operators, settings)
    return run


def _add(store: Store, run: Run, operators: Operators, settings: HistorySettings) -> None:
    store.put(run, operators)
    if run.comparisons and run.status != "running":
        look_for_shifts(store, run, settings.min_shift_pct)
    if run.flow == "bisect" and run.status == "finished":
        note_bisection(store, run)
    marker = Path(run.run_dir) / ACCEPTED
    if marker.exists():
        accepted = _read_accepted(marker)
        for shift in load_shifts(store, setup=run.setup):
            if shift.shift_id in accepted and not shift.accepted_at:
                save_shift(store, replace(shift, accepted_at=accepted[shift.shift_id]))


def catch_up(store: Store, settings: HistorySettings) -> None:
    """Index the runs that no flow has recorded: those of `analyze` and its like, and those under way."""
    runs.clear_leftovers()
    settled = {folder for _, folder, _, status in store.folders() if status != "running"}
    for why in _index(store, [path for path in runs.own_folders() if str(path) not in settled], settings)[1]:
        logger.warning("Left out of the history: %s", why)


def rebuild(settings: HistorySettings, more: Sequence[Path] = ()) -> RebuildResult:
    """Read every run folder again, and forget this machine's runs whose folders are gone. Tells nobody."""
    for folder in more:
        if not folder.is_dir():
            raise InputError(f"{folder}: not a folder.")
    try:
        return _rebuild(settings, more)
    except DamagedIndex as damage:
        kept = damage.path.replace(damage.path.with_name(damage.path.name + ".damaged"))
        logger.warning("The index was damaged, and is now %s.", kept)
        return _rebuild(settings, more)


def _rebuild(settings: HistorySettings, more: Sequence[Path]) -> RebuildResult:
    with open_store(settings) as store:
        found = [Path(folder) for _, folder, _, _ in store.folders()]
        found += [*runs.own_folders(), *(path for folder in more for path in _below(folder.absolute()))]
        indexed, skipped = _index(store, list(dict.fromkeys(found)), settings)
        here = socket.gethostname()
        gone = [
            run for run, folder, host, _ in store.folders() if host == here and not runs.is_run(Path(folder))
        ]
        with store.writing():
            for run_id in gone:
                store.remove(run_id)
            forget_shifts(store, set(gone))
    return RebuildResult(indexed, len(gone), skipped)


def _index(store: Store, folders: Sequence[Path], settings: HistorySettings) -> tuple[int, list[str]]:
    read, skipped = {}, []
    for folder in filter(runs.is_run, folders):
        try:
            run, operators = read_run(folder)
            read[run.run_id] = run, operators
        except InputError as error:
            skipped.append(str(error))
    ordered = sorted(read.values(), key=lambda entry: (entry[0].started_at, entry[0].run_id))
    for start in range(0, len(ordered), _RUNS_PER_TRANSACTION):
        with store.writing():
            for run, operators in ordered[start : start + _RUNS_PER_TRANSACTION]:
                _add(store, run, operators, settings)
    return len(ordered), skipped


def _below(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        if runs.RESULT in names and runs.CONFIG in names:
            yield Path(folder)
        if len(Path(folder).relative_to(root).parts) >= _MAX_DEPTH:
            children.clear()


def accept(store: Store, shift_id: str) -> Shift:
    """Make a regression the new normal. A note in the run's folder lets that outlive the index."""
    with store.writing():
        shifts = {shift.shift_id: shift for shift in load_shifts(store)}
        if shift_id not in shifts:
            still_open = [key for key, shift in shifts.items() if shift.status == "open"]
            hint = suggest(shift_id, still_open) if still_open else "No regression is open."
            raise InputError(f"--accept {shift_id}: there is no such shift. {hint}")
        shift = shifts[shift_id]
        if shift.status == "improvement":
            raise InputError(f"--accept {shift_id}: this is an improvement, and already the new normal.")
        shift = replace(shift, accepted_at=shift.accepted_at or utc_text(datetime.now(timezone.utc)))
        save_shift(store, shift)
    found = [Path(run.run_dir) for run in store.runs(Filter(run_id=shift.first.found_run_id))]
    if found and runs.is_run(found[0]) and os.access(found[0], os.W_OK):
        marker = found[0] / ACCEPTED
        accepted = {**_read_accepted(marker), shift_id: shift.accepted_at}
        write_json(marker, {"schema_version": 1, "accepted": accepted})
    else:
        logger.warning("The run's folder is out of reach, so only the index remembers this.")
    return shift


def _read_accepted(marker: Path) -> dict[str, str]:
    try:
        return {key: str(time) for key, time in read_json(marker)["accepted"].items()}
    except (InputError, KeyError, TypeError, AttributeError):
        return {}
