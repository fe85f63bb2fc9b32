"""The stages that a trial has finished: stored as it goes, and taken over by `rerun --resume`."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fusebench import runs, secrets
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import Checked
from fusebench.benchmark.explanation import Explained
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.profiling import recordings_folder
from fusebench.benchmark.timing import Timed, samples_file
from fusebench.benchmark.watching import requests_file
from fusebench.errors import InputError
from fusebench.files import plain, read_json, safe_name, write_json
from fusebench.measure.side import Side
from fusebench.sources import freshness

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """An inspection is kept only with its check, since the outputs between the two are not."""

    seen: Inspection | None = None
    """The variant's inspection. The fields' names are the keys in stages/."""
    checked: Checked | None = None
    timed: Timed | None = None
    explained: Explained | None = None


def _file(run_dir: Path, side: Side) -> Path:
    return run_dir / "stages" / f"{safe_name(side.name)}.json"


def keep(bench: Bench, reference: Inspection, side: Side, progress: Progress) -> None:
    stages = TypeAdapter(Progress).dump_python(progress, mode="json", exclude={"seen": {"side"}})
    stored = {
        "conditions": conditions_of(bench, reference, side),
        "software": reference.software,
        "stages": stages,
    }
    write_json(
        _file(bench.run_dir, side), {"schema_version": runs.SCHEMA_VERSION, **secrets.mask_data(stored)}
    )


def recall(bench: Bench, reference: Inspection, side: Side) -> Progress:
    """Take over what the earlier run finished of this trial, unless anything has changed since."""
    earlier = Path(bench.config.earlier_run or "")
    if not (bench.config.resume and _file(earlier, side).is_file()):
        return Progress()
    try:
        stored = read_json(_file(earlier, side))
        now = secrets.mask_data(conditions_of(bench, reference, side))
        changed = freshness.changes(
            stored["conditions"], now, stored["software"] | stored["stages"]["seen"]["software"]
        )
        changed += _read_anew(stored["software"], reference.software)
        stages = stored["stages"] | {"seen": stored["stages"]["seen"] | {"side": side}}
        progress = Progress() if changed else TypeAdapter(Progress).validate_python(stages)
    except (InputError, ValidationError, LookupError, TypeError):
        changed = ["its stored stages cannot be read"]
    if changed:
        note = f"{side.name} is measured again, since {'; '.join(changed[:3])}."
        logger.warning("%s", note)
    else:
        _copy_files(earlier, bench.run_dir, side, reference.side, progress)
        progress = _with_device_warnings(progress, earlier)
        keep(bench, reference, side, progress)
        kept = "timing" if progress.timed else "accuracy check"
        note = f"{side.name}: its {kept} is from the run {earlier.name}."
        logger.info("%s", note)
    runs.update_result(bench.run_dir, notes=[*runs.load_result(bench.run_dir).notes, note])
    return Progress() if changed else progress


def conditions_of(bench: Bench, reference: Inspection, side: Side) -> dict[str, Any]:
    """Return all that must be the same in two runs whose stages are joined, by its name in a message."""
    config = bench.config
    conditions: dict[str, Any] = plain(
        {
            **freshness.conditions_of(config),
            "the device": [bench.device.lock_id, bench.device.fingerprint],
            **runs.load_result(bench.run_dir).fingerprint,
            "the workload": [
                config.workload,
                config.python,
                reference.side.params,
                reference.side.settings["model"],
            ],
            # A ref is told by its tree, since a rerun replaces a branch's name by its commit.
            "the variant": [
                own.variant.model_dump(exclude={"ref", "patches"}) for own in (reference.side, side)
            ],
            "the source": [reference.side.tree, side.tree],
            "a setting": [config.measure, config.accuracy, config.profile],
        }
    )
    return conditions


def _read_anew(then: Mapping[str, str | None], now: Mapping[str, str | None]) -> list[str]:
    """Name the files that only this run's reference has read, such as a new one in a folder of examples."""
    return [f"{path} is new" for path, found in now.items() if found and path not in then]


def _with_device_warnings(progress: Progress, earlier: Path) -> Progress:
    # A timing from a shared or hot device is no better for being taken over on a quiet one.
    if not progress.timed:
        return progress
    doubts = (runs.load_result(earlier).health or {}).get("warnings", [])
    return replace(progress, timed=replace(progress.timed, warnings=[*progress.timed.warnings, *doubts]))


def _copy_files(earlier: Path, run_dir: Path, side: Side, reference: Side, progress: Progress) -> None:
    name, other = safe_name(side.name), safe_name(reference.name)
    folders = [f"{kind}/{own}" for kind in ("profiles", "outputs") for own in (name, other)]
    # The profiles of a timing that was cut short would be read as further ranks of the new ones.
    folders += [str(recordings_folder(side.name))] * bool(progress.timed)
    for path in (*folders, f"media/{name}", f"operators/{name}"):
        if (earlier / path).is_dir() and not (run_dir / path).exists():
            shutil.copytree(earlier / path, run_dir / path)
    for path in (samples_file(side.name), requests_file(side.name), f"logs/{name}.log"):
        if (earlier / path).is_file():
            (run_dir / path).parent.mkdir(exist_ok=True)
            shutil.copy(earlier / path, run_dir / path)
