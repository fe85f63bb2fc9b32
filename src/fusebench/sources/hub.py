"""Downloading files of a model hub so that an interrupted download goes on where it stopped.

huggingface_hub lists a repository and knows the endpoint and the token, but it throws a partial file away
when its process ends, and a checkpoint is 8 GB.
"""

import hashlib
import logging
import os
import re
import shutil
import ssl
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx
from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_attempt,
    wait_fixed,
    wait_incrementing,
)

from fusebench.errors import InputError, suggest
from fusebench.files import read_json
from fusebench.sources.cache import FetchError, entry_folder, locked, recall, remember

RETRIES = 4
RETRY_PAUSE_S = 2
SILENCE_S = 120
PROGRESS_EVERY_S = 10

_WEIGHTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_SHARD = re.compile(r"(?!consolidated|training_args)(?!.*\.(fp16|bf16|fp32)[.-])[^/]+")
_REFUSALS = (401, 403, 404)
_SETTINGS = r"(?!.*\.index\.json$)[^/]+\.(json|txt|model|jinja|tiktoken|spm|codes)"
ADVICE = "Set HF_ENDPOINT to a mirror, or give a local path in place of the name."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _File:
    name: str
    size: int | None
    sha256: str | None


def fetch_file(repository: str, name: str, revision: str | None = None) -> Path:
    def choose(names: Collection[str]) -> list[str]:
        if name not in names:
            raise InputError(f"{repository} has no file {name}. {suggest(name, list(names)[:200])}")
        return [name]

    found = _in_hub_cache(repository, name, revision)
    return found or _fetch(repository, revision, name, choose) / name


def fetch_model(repository: str, revision: str | None = None) -> Path:
    """Return a folder with a model's settings, its tokenizer or preprocessor, and weights in one format."""

    def choose(names: Collection[str]) -> list[str]:
        weights = _weights(names)
        if not weights or "config.json" not in names:
            raise InputError(f"{repository} lacks config.json, or model.safetensors or pytorch_model.bin.")
        return [name for name in names if re.fullmatch(_SETTINGS, name)] + weights

    config = _in_hub_cache(repository, "config.json", revision)
    if config and _looks_whole(config.parent):
        return config.parent
    return _fetch(repository, revision, "", choose)


def _weights(names: Collection[str]) -> list[str]:
    """Choose the weights in one format. An index may name its shards in any way."""
    for whole in _WEIGHTS:
        if whole in names:
            return [whole]
        if f"{whole}.index.json" in names:
            suffix = PurePosixPath(whole).suffix
            shards = [name for name in names if name.endswith(suffix) and _SHARD.fullmatch(name)]
            return [f"{whole}.index.json", *shards]
    # config.json then names the file.
    return [name for name in names if name.endswith(".safetensors") and "/" not in name]


def _looks_whole(folder: Path) -> bool:
    """Tell whether a folder of the hub's own cache is complete. Other programs fetch just what they need."""
    names = {file.name for file in folder.iterdir() if file.exists()}
    inputs = ({"tokenizer_config.json", "tokenizer.json"}, {"preprocessor_config.json"})
    weights = _weights(names)
    if weights and weights[0].endswith(".index.json"):
        try:
            weights = list(read_json(folder / weights[0])["weight_map"].values())
        except (InputError, LookupError, TypeError):
            return False
    return bool(weights) and names >= set(weights) and any(needed <= names for needed in inputs)


def _in_hub_cache(repository: str, name: str, revision: str | None) -> Path | None:
    # Read once, when the library is imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, name, revision=revision)
    except ValueError:
        raise InputError(f"'{repository}' is neither a folder nor a model's name (owner/name).") from None
    return Path(found) if isinstance(found, str) else None


def _fetch(
    repository: str, revision: str | None, part: str, choose: Callable[[Collection[str]], list[str]]
) -> Path:
    entry = entry_folder("hub", repository)
    key = f"{revision or 'main'}:{part}"

    def cached() -> Path | None:
        commit = recall(entry).get(key)
        if commit is None:
            return None
        names = [file.name for file in (entry / commit).glob("*")]
        whole = (entry / commit / part).is_file() if part else "config.json" in names and _weights(names)
        return entry / commit if whole else None

    if folder := cached():
        return folder
    with locked(entry, repository):
        if folder := cached():
            return folder
        commit, files = _list(repository, revision)
        for name in choose(files):
            if not (entry / commit / name).is_file():
                _download(repository, commit, files[name], entry / commit / name)
        remember(entry, key, commit)
    return entry / commit


def _list(repository: str, revision: str | None) -> tuple[str, dict[str, _File]]:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import OfflineModeIsEnabled

    api = HfApi()
    retrying = Retrying(
        stop=stop_after_attempt(1 + RETRIES // 2),
        wait=wait_incrementing(RETRY_PAUSE_S, RETRY_PAUSE_S),
        retry=retry_if_exception(
            lambda error: (
                isinstance(error, Exception)
                and not (_status_of(error) in _REFUSALS or isinstance(error, OfflineModeIsEnabled))
            )
        ),
        reraise=True,
    )
    try:
        info = retrying(api.model_info, repository, revision=revision, files_metadata=True, timeout=30)
    # The library's errors are those of whichever HTTP client its release uses.
    except Exception as error:
        if (status := _status_of(error)) in _REFUSALS:
            raise _refused(f"{repository}{f' at {revision}' if revision else ''}", status) from None
        raise FetchError(
            f"{repository} is not cached, and {api.endpoint} did not answer ({error}). {ADVICE}"
        ) from None
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
        raise FetchError(f"{api.endpoint} named no commit for {repository}. {ADVICE}")
    files = {
        file.rfilename: _File(file.rfilename, file.size, file.lfs.sha256 if file.lfs else None)
        for file in info.siblings or ()
        if not file.rfilename.startswith("/") and ".." not in PurePosixPath(file.rfilename).parts
    }
    return str(info.sha), files


def _status_of(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _refused(what: str, status: int) -> InputError:
    return InputError(
        f"The hub does not serve {what} (HTTP {status}). Check the name; a private or gated model needs "
        f"HF_TOKEN. {ADVICE}"
    )


def _download(repository: str, commit: str, file: _File, path: Path) -> None:
    from huggingface_hub import hf_hub_url

    partial = path.with_name(f"{path.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    missing = (file.size or 0) - partial.stat().st_size
    if missing > shutil.disk_usage(partial).free:
        raise FetchError(f"{path.parent} has no room for {missing / 1e9:.1f} GB. Move FUSEBENCH_HOME.")
    sizes = [partial.stat().st_size]
    log.info(
        "Fetching %s/%s%s", repository, file.name, f", from {sizes[0] / 1e6:,.0f} MB on" * bool(sizes[0])
    )
    retrying = Retrying(
        retry=retry_if_exception_type((OSError, httpx.HTTPError)),
        after=lambda _: sizes.append(max(*sizes, partial.stat().st_size)),
        # A slow line may break any number of times, as long as it gets further.
        stop=lambda _: sizes.count(sizes[-1]) > RETRIES + 1,
        wait=wait_fixed(RETRY_PAUSE_S),
        before_sleep=lambda _: log.info("%s: the download broke off. Trying again.", file.name),
        reraise=True,
    )
    url, what = hf_hub_url(repository, file.name, revision=commit), f"{repository}/{file.name}"
    try:
        retrying(_append_rest, url, what, file, partial)
    except (OSError, httpx.HTTPError) as error:
        raise FetchError(f"{what}: the download failed ({error}). Run again to resume. {ADVICE}") from None
    if file.size not in (None, partial.stat().st_size) or (file.sha256 and file.sha256 != _sha256(partial)):
        partial.unlink()
        raise FetchError(f"{repository}/{file.name} arrived damaged and was deleted. Run again. {ADVICE}")
    partial.replace(path)


def _append_rest(url: str, what: str, file: _File, partial: Path) -> None:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    have = partial.stat().st_size if file.size else 0
    if file.size and have >= file.size:
        return
    # httpx keeps the token from the storage that the hub redirects to. Ranges count uncompressed bytes.
    headers = (
        build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    )
    trusted = ssl.create_default_context()
    with httpx.stream(
        "GET", url, headers=headers, timeout=SILENCE_S, follow_redirects=True, verify=trusted
    ) as response:
        if not response.is_success:
            status = response.status_code
            raise _refused(what, status) if status in _REFUSALS else ConnectionError(f"HTTP {status}")
        with partial.open("ab" if response.status_code == 206 else "wb") as output:
            reported = time.monotonic()
            for chunk in response.iter_bytes():
                output.write(chunk)
                if file.size and output.tell() > file.size:
                    return
                if time.monotonic() - reported > PROGRESS_EVERY_S:
                    reported = time.monotonic()
                    total = f" of {file.size / 1e6:,.0f}" if file.size else ""
                    log.info("%s: %s%s MB", file.name, f"{output.tell() / 1e6:,.0f}", total)
        if partial.stat().st_size < (file.size or 0):
            raise ConnectionError("the connection closed early")


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()
