"""A diffusers pipeline by its name. diffusers fetches it, since only it knows which files it will load."""

import logging
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from fusebench import processes
from fusebench.errors import InputError
from fusebench.logs import log_tail
from fusebench.sources.assets import local_model
from fusebench.sources.cache import FetchError, entry_folder, locked, recall, remember
from fusebench.sources.hub import ADVICE, PROGRESS_EVERY_S

_INDEX = "model_index.json"
_NOT_SERVED = (
    "RepositoryNotFound",
    "RevisionNotFound",
    ".EntryNotFound",
    "RemoteEntryNotFound",
    "GatedRepo",
    "HFValidation",
)
# In a process of its own, since diffusers imports torch. torch_npu would need CANN's environment.
_DOWNLOAD = """
import pathlib, sys
sys.modules["torch_npu"] = None
from diffusers import DiffusionPipeline
from huggingface_hub import constants, try_to_load_from_cache
name, revision, cache, answer = sys.argv[1:]
if isinstance(try_to_load_from_cache(name, "model_index.json", revision=revision), str):
    cache = constants.HF_HUB_CACHE
folder = DiffusionPipeline.download(name, revision=revision, cache_dir=cache)
pathlib.Path(answer).write_text(str(folder))
"""

log = logging.getLogger(__name__)


def fetch(params: dict[str, Any], model: str | None, python: str | None) -> tuple[dict[str, Any], str | None]:
    return params, local_model(model, params.get("revision"), partial(fetch_pipeline, python=python))


def fetch_pipeline(repository: str, revision: str | None = None, python: str | None = None) -> Path:
    """Return the pipeline's folder. Once it is there, no network is needed."""
    entry, key = entry_folder("hub", repository), f"{revision or 'main'}:{_INDEX}"
    with locked(entry, repository):
        known = recall(entry).get(key)
        if known and (entry / known / _INDEX).is_file():
            return entry / known
        folder = _download([python or sys.executable, "-c", _DOWNLOAD], repository, revision or "main", entry)
        remember(entry, key, str(folder.relative_to(entry) if folder.is_relative_to(entry) else folder))
    return folder


def _download(command: list[str], repository: str, revision: str, cache: Path) -> Path:
    log.info("Fetching %s", repository)
    with tempfile.TemporaryDirectory(prefix="fusebench-hub-") as name:
        answer, printed = Path(name, "folder"), Path(name, "log")
        arguments = [*command, repository, revision, str(cache), str(answer)]
        env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        with processes.spawn(arguments, log=printed, env=env, cwd=Path(name)) as program:
            while program.wait(PROGRESS_EVERY_S) is None:
                log.info("%s: %s", repository, log_tail(printed, 1).strip())
        if answer.is_file() and Path(answer.read_text(), _INDEX).is_file():
            return Path(answer.read_text())
        ending = log_tail(printed, 200, 1 << 16)
    cause = next((line for line in reversed(ending.splitlines()) if "Error: " in line), ending[-300:])
    if any(word + "Error" in ending for word in _NOT_SERVED):
        raise InputError(
            f"The hub serves no diffusers pipeline {repository} ({cause[:300]}). Check the name; a private "
            f"or gated one needs HF_TOKEN. {ADVICE}"
        )
    raise FetchError(
        f"{repository} is not cached, and diffusers could not fetch it ({cause[:300]}). {ADVICE}"
    )
