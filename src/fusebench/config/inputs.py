"""The patch files that a run keeps a copy of, and a stored config pointed back at what it used."""

import copy
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fusebench.config import migrations
from fusebench.config.presets import presets_folder, with_folder_replaced
from fusebench.files import read_json, write_json
from fusebench.secrets import mask

# A suite's cells share their patches.
_warn_once = cache(logging.getLogger(__name__).warning)

MAX_COPY_BYTES = 64 << 20
_INPUTS = "inputs"
_INSTALLED = Path(_INPUTS, "installed.json")


def keep_inputs(configs: Sequence[dict[str, Any]], run_dir: Path, earlier: Path | None = None) -> None:
    """Copy the configs' patches into the run, from the run `earlier` where that has a copy."""
    shutil.rmtree(run_dir / _INPUTS, ignore_errors=True)
    folders = {str(presets_folder()), *(_earlier_folders(earlier, configs) if earlier else ())}
    write_json(run_dir / _INSTALLED, {"schema_version": 1, "presets": sorted(folders)})
    for path in {path for config in configs for _, _, path in _patch_files(config)}:
        used = _copy_of(path, earlier) if earlier and _copy_of(path, earlier).exists() else path
        contents = _contents(used)
        texts = [data.decode(errors="replace") for data in contents.values()]
        if all(mask(text) == text for text in texts):
            for name in contents:
                (_copy_of(path, run_dir) / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(used / name, _copy_of(path, run_dir) / name)


def as_stored(config: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    """Point a config at this installation's presets, and at the run's copy of each changed patch."""
    data = copy.deepcopy(config)
    for patch, key, path in _patch_files(data):
        kept = _copy_of(path, run_dir)
        if not kept.exists():
            _warn_once("%s has no copy of %s, so it is read as it is now.", run_dir.name, path)
        elif _contents(kept) != _contents(path):
            _warn_once("%s has changed. Using the copy in %s.", path, run_dir.name)
            patch[key] = patch[key].replace(str(path), str(kept), 1)
    for folder in _earlier_folders(run_dir, data):
        data = with_folder_replaced(data, folder, str(presets_folder()))
    return data


def _earlier_folders(run_dir: Path, configs: object) -> list[str]:
    """Return the folders in which the presets were when the run was made."""
    stored = run_dir / _INSTALLED
    return list((read_json(stored) if stored.is_file() else migrations.installed_record(configs))["presets"])


def _patch_files(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Path]]:
    for owner in (config.get("source") or {}, *config.get("variants", ())):
        for patch in owner.get("patches", ()):
            for key in ("diff", "overlay", "function"):
                if patch.get(key):
                    yield patch, key, Path(re.sub(r"(?<=\.py):\w+$", "", patch[key]))


def _copy_of(path: Path, run_dir: Path) -> Path:
    return run_dir / _INPUTS / hashlib.sha256(os.fsencode(path)).hexdigest()[:12] / path.name


def _contents(path: Path) -> dict[Path, bytes]:
    """Read a file, or the files in a folder. Nothing is read if it is missing or too large to keep."""
    names = [file.relative_to(path) for file in (path, *path.rglob("*")) if file.is_file()]
    names = [name for name in names if not {".git", "__pycache__"} & set(name.parts)]
    if sum((path / name).stat().st_size for name in names) > MAX_COPY_BYTES:
        return {}
    return {name: (path / name).read_bytes() for name in names}
