"""Run folders: where they are made, and the one reader and writer of their result.json."""

import fcntl
import json
import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError
from typing_extensions import TypeVar, Unpack

from fusebench import __version__, secrets
from fusebench.errors import InputError
from fusebench.files import FULL_DISK, atomic, plain, read_json, safe_name, write_json
from fusebench.result import Result, RunStatus, SharedFields

SCHEMA_VERSION = 1
RESULT = "result.json"
CONFIG = "config.json"
HTML = "report.html"
XLSX = "report.xlsx"
WORK = "work"
CAPTURE = "capture"
"""The folder of a program's inputs and output, which may be private. It is never served or uploaded."""
KILLED = "The run's process was killed, or its machine went down."

_ELSEWHERE = "elsewhere.txt"
_R = TypeVar("_R", bound=Result, default=Result)
_STARTED: ContextVar[list[Path]] = ContextVar("started")
_CLAIMS: dict[Path, IO[bytes]] = {}
"""The locked file of each folder that this process is using."""


@contextmanager
def started_runs() -> Iterator[list[Path]]:
    """Collect the folders made inside the block, oldest first. A flow that raises cannot return its own."""
    outer, token = _STARTED.get([]), _STARTED.set([])
    try:
        yield _STARTED.get()
    finally:
        outer += _STARTED.get()
        _STARTED.reset(token)


def home() -> Path:
    """Return the folder of all stored state."""
    return Path(os.environ.get("FUSEBENCH_HOME") or "~/.fusebench").expanduser().absolute()


def start_run(flow: str, name: str, config: object, out: str | Path | None = None) -> Path:
    """Make a new folder below `out` (by default the home's `runs`) with the config and an empty result."""
    clear_leftovers()
    now = datetime.now(timezone.utc)
    parent = Path(out).expanduser().absolute() if out else home() / "runs"
    run_dir = parent / f"{now:%Y%m%d-%H%M%S}-{safe_name(name)}-{os.urandom(3).hex()}"
    try:
        run_dir.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{parent}: cannot make a run folder here ({error.strerror}).") from None
    envelope = {
        "schema_version": SCHEMA_VERSION,
        "fusebench_version": __version__,
        "run_id": run_dir.name,
        "flow": flow,
        "name": name,
        "host": socket.gethostname(),
        "status": "running",
        "error": None,
        "started_at": now.isoformat(),
        "finished_at": None,
    }
    try:
        write_json(run_dir / CONFIG, secrets.storable_config(config))
        write_json(run_dir / RESULT, envelope)
    except OSError:
        shutil.rmtree(run_dir, ignore_errors=True)
        raise
    claim(run_dir)
    if out:
        _remember_elsewhere(run_dir)
    _STARTED.get([]).append(run_dir)
    return run_dir


def _claim_file(folder: Path) -> Path:
    return home() / "active" / f"{folder.name}.claim"


def claim(folder: Path) -> None:
    """Mark a folder as in use until `release`. The kernel drops the mark however this process ends."""
    marker = _claim_file(folder)
    with suppress(OSError), atomic(marker) as draft:
        file = _CLAIMS[marker] = draft.open("wb", buffering=0)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(os.fsencode(folder))


def release(folder: Path) -> None:
    if file := _CLAIMS.pop(_claim_file(folder), None):
        _claim_file(folder).unlink(missing_ok=True)
        file.close()


def is_claimed(folder: Path) -> bool:
    return _claim_file(folder).exists()


def unpacking_folder() -> Path:
    """Make a claimed folder for an archive's files."""
    clear_leftovers()
    folder = home() / "unpacked" / os.urandom(8).hex()
    claim(folder)
    folder.mkdir(mode=0o700, parents=True)
    return folder


def clear_leftovers() -> None:
    """Mark the runs of dead processes as crashed, and delete their working files and unpacked archives."""
    for marker in home().glob("active/*.claim"):
        with suppress(OSError), marker.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(InputError):
                end_dead_run(Path(os.fsdecode(file.read())))
            marker.unlink()
    for folder in home().glob("unpacked/*"):
        if not is_claimed(folder):
            shutil.rmtree(folder, ignore_errors=True)


def end_dead_run(run_dir: Path, status: RunStatus = "crashed") -> None:
    """Give a run whose process is gone its last status, unless it recorded one itself."""
    if read_result(run_dir).get("status") == "running":
        # First, since it may be what filled the disk.
        shutil.rmtree(run_dir / WORK, ignore_errors=True)
        finish_run(run_dir, status, KILLED)


def _remember_elsewhere(run_dir: Path) -> None:
    """Note a run outside the home, so that the history can be rebuilt with it."""
    with suppress(OSError):
        home().mkdir(parents=True, exist_ok=True)
        with (home() / _ELSEWHERE).open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write(f"{run_dir}\n")


def own_folders() -> list[Path]:
    """List the folders of the runs made with this home, also those outside it. Some may be gone."""
    folders = sorted(home().glob("runs/*"))
    with suppress(OSError):
        folders += [
            Path(os.fsdecode(line)) for line in (home() / _ELSEWHERE).read_bytes().splitlines() if line
        ]
    return folders


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / RESULT)  # noqa: PTH113 (false, not an error, without permission)


def read_result(run_dir: Path) -> dict[str, Any]:
    """Read result.json unchecked, for the history, which indexes what it can of a damaged one."""
    path = run_dir / RESULT
    result = read_json(path)
    if not isinstance(result, dict) or not isinstance(result.get("schema_version"), int):
        raise InputError(f"{path}: not a fusebench result (it has no schema_version).")
    if result["schema_version"] > SCHEMA_VERSION:
        raise InputError(f"{path}: written by a newer fusebench. Upgrade to read it.")
    return result


def load_result(run_dir: Path, model: type[_R] = Result) -> _R:  # type: ignore[assignment]
    """Read result.json as the result of a job. `Result` reads the part that all jobs share."""
    try:
        return model.model_validate(read_result(run_dir))
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise InputError(
            f"{run_dir / RESULT}: damaged, or written by a newer fusebench ({key}: {fault['msg']})."
        ) from None


@contextmanager
def edit_result(run_dir: Path, model: type[_R]) -> Iterator[_R]:
    """Yield a job's result, and store the fields that the block sets or changes."""
    stored = load_result(run_dir, model)
    result = stored.model_copy(deep=True)
    result.model_fields_set.clear()
    yield result
    changed = result.model_fields_set | {key for key, value in result if value != getattr(stored, key)}
    merge_result(run_dir, model, {key: getattr(result, key) for key in changed})


def update_result(run_dir: Path, **fields: Unpack[SharedFields]) -> None:
    """Set fields that all jobs share."""
    merge_result(run_dir, Result, fields)


def merge_result(run_dir: Path, model: type[Result], fields: Mapping[str, object]) -> None:
    """Check fields against `model`, and store them. Stages store as they go, so a crash loses little."""
    data = read_result(run_dir) | secrets.mask_data(plain(fields))
    write_json(run_dir / RESULT, model.model_validate(data).model_dump(exclude_unset=True))


def finish_run(run_dir: Path, status: RunStatus = "finished", error: str | None = None) -> None:
    ending = {"status": status, "error": error, "finished_at": datetime.now(timezone.utc).isoformat()}
    try:
        merge_result(run_dir, Result, ending)
    except OSError as fault:
        if fault.errno not in FULL_DISK:
            raise
        _finish_in_place(run_dir, secrets.mask_data(ending))
    release(run_dir)


def _finish_in_place(run_dir: Path, ending: dict[str, Any]) -> None:
    """Overwrite result.json on a full disk. Without its indents, the new result fits in the old file."""
    result, path = read_result(run_dir), run_dir / RESULT
    size, status = path.stat().st_size, {"status": ending["status"]}
    for fields in (ending, status | {"error": "The disk is full."}, status):
        data = json.dumps(result | fields, ensure_ascii=False, separators=(",", ":")).encode(
            errors="backslashreplace"
        )
        if len(data) <= size:
            with path.open("r+b") as file:
                file.write(data.ljust(size))
            return
