"""Downloading one commit of a remote repository into the cache.

Each commit is a small repository of its own, filled under another name and renamed when whole. So an
interrupted download is never seen, and reading needs no lock.
"""

import logging
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_incrementing

from fusebench import processes
from fusebench.config.source import Source
from fusebench.errors import InputError, suggest
from fusebench.logs import log_tail
from fusebench.secrets import mask
from fusebench.sources.cache import FetchError, cache_folder, entry_folder, locked, recall, remember

REFRESH_S = 20
"""How long a remote may take to say where a branch is, when the cache could answer instead."""
RETRY_PAUSE_S = 2
PROGRESS_EVERY_S = 5

_FULL_HASH = re.compile(r"[0-9a-f]{40}")
_HASH = re.compile(r"[0-9a-f]{4,40}")
_ALL_REFS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
# A server that will not send a single commit; its whole history may still hold it.
_NO_SHALLOW = re.compile("unadvertised object|not our ref|does not support shallow|find remote ref")
_PROGRESS = re.compile(r"(remote: )?(Enumerating|Counting|Compressing|Receiving|Resolving|Total) ")

T = TypeVar("T")

log = logging.getLogger(__name__)


def fetch_commit(source: Source, ref: str) -> tuple[Path, str]:
    """Return the cached repository that holds `ref`, and its commit. A cached hash needs no network."""
    entry = entry_folder("git", source.url)
    commit = _cached(entry, ref)
    if not (commit and _is_hash_of(ref, commit)):
        with locked(entry, source.url):
            commit = _cached(entry, ref)
            if not (commit and _is_hash_of(ref, commit)):
                commit = _update(source, ref, entry, commit)
                remember(entry, ref, commit)
    return _store(commit), commit


def fetch_history(source: Source, scratch: Path, refs: Sequence[str]) -> Path:
    """Make a repository in `scratch` with every branch and tag, and with commits but no files."""

    def try_each_url() -> Path:
        faults = {}
        for url in (source.url, *source.mirrors):
            log.info("Fetching the list of commits of %s", url)
            try:
                return _Remote(url, scratch, source.timeout_s).history(refs)
            except FetchError as fault:
                faults[url] = fault
        raise FetchError(_listed(faults))

    return _retried(source, "the history", try_each_url)


def _retried(source: Source, what: str, attempt: Callable[[], T]) -> T:
    retrying = Retrying(
        stop=stop_after_attempt(source.retries + 1),
        wait=wait_incrementing(RETRY_PAUSE_S, RETRY_PAUSE_S),
        retry=retry_if_exception_type(FetchError),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except FetchError as reasons:
        raise FetchError(
            f"Could not fetch {what} in {source.retries + 1} attempt(s):{reasons}\n"
            "Add source.mirrors, raise source.timeout_s, or set source.url to a local clone."
        ) from None


def _listed(faults: Mapping[str, Exception]) -> str:
    return "".join(f"\n  {url}: {fault}" for url, fault in faults.items())


def _is_hash_of(ref: str, commit: str) -> bool:
    return bool(_HASH.fullmatch(ref.lower())) and commit.startswith(ref.lower())


def _store(commit: str) -> Path:
    return cache_folder("commits") / commit


def _cached(entry: Path, ref: str) -> str | None:
    names = recall(entry)
    commit = ref.lower() if _FULL_HASH.fullmatch(ref.lower()) else names.get(ref)
    if commit is None and len(ref) >= 7:
        matches = {known for known in names.values() if known.startswith(ref.lower())}
        commit = matches.pop() if len(matches) == 1 else None
    return commit if commit and _store(commit).is_dir() else None


def _update(source: Source, ref: str, entry: Path, cached: str | None) -> str:
    faults: dict[str, Exception] = {}
    moved = False

    def try_each_url() -> str:
        nonlocal moved
        for url in (source.url, *source.mirrors):
            if isinstance(faults.get(url), InputError):
                continue
            try:
                remote = _Remote(url, entry / "partial", source.timeout_s)
                commit = remote.resolve(ref, min(REFRESH_S, source.timeout_s) if cached else source.timeout_s)
                moved = moved or commit != cached
                remote.download(commit)
                if url != source.url and not _is_hash_of(ref, commit):
                    log.warning("'%s' is %s on the mirror %s, which may lag behind.", ref, commit[:12], url)
                return commit
            except (FetchError, InputError) as fault:
                faults[url] = fault
                log.info("%s: %s", url, fault)
            finally:
                shutil.rmtree(entry / "partial", ignore_errors=True)
        if all(isinstance(fault, InputError) for fault in faults.values()):
            raise InputError(f"The source has no ref '{ref}':{_listed(faults)}")
        if cached and not moved and not isinstance(faults[source.url], InputError):
            log.warning("The source is out of reach. Using '%s' as last fetched: %s", ref, cached[:12])
            return cached
        raise FetchError(_listed(faults))

    return _retried(source, f"'{ref}'", try_each_url)


class _Remote:
    """One attempt at one URL, in a scratch folder."""

    def __init__(self, url: str, scratch: Path, timeout_s: float) -> None:
        self.url = url
        self.scratch = scratch
        self.deadline = time.monotonic() + timeout_s
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()

    def resolve(self, ref: str, limit_s: float) -> str:
        if _FULL_HASH.fullmatch(ref.lower()):
            return ref.lower()
        listing = self._git("names", "ls-remote", self.url, limit_s=limit_s)
        refs: dict[str, str] = {
            name: commit for commit, name in re.findall(r"^([0-9a-f]{40})\t(\S+)$", listing, re.M)
        }
        for name in (ref, f"refs/{ref}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
            if name in refs:
                return refs.get(name + "^{}", refs[name])
        if not _HASH.fullmatch(ref.lower()):
            names = re.findall(r"\trefs/(?:heads|tags)/([^\s^]+)$", listing, re.M)
            hint = suggest(ref, names)
            raise InputError(f"no such branch or tag. {hint if len(hint) < 300 else ''}".strip())
        # A server takes only full hashes. The list of commits, without any file, completes a short one.
        log.info("Looking for commit %s in the history of %s", ref, self.url)
        self._fetch_branches()
        return self._find("history", ref.lower())

    def _fetch_branches(self) -> None:
        self._git("history", "remote", "add", "origin", self.url)
        self._git("history", "fetch", "--progress", "--filter=tree:0", "origin", *_ALL_REFS)

    def history(self, refs: Sequence[str]) -> Path:
        self._fetch_branches()
        # No branch need hold a hash, and refs/pull/1/head is no branch. What is missing is reported later.
        for ref in refs:
            if _FULL_HASH.fullmatch(ref) or ref.startswith("refs/"):
                with suppress(FetchError):
                    self._git("history", "fetch", "origin", f"+{ref}:{ref}" if "/" in ref else ref)
        with suppress(FetchError):
            self._git("history", "fetch", "origin", "HEAD")
            self._git("history", "update-ref", "--no-deref", "HEAD", "FETCH_HEAD")
        return self.scratch / "history"

    def download(self, commit: str) -> None:
        if _store(commit).is_dir():
            return
        log.info("Fetching commit %s of %s", commit[:12], self.url)
        shallow = ("fetch", "--progress", "--no-tags", "--no-recurse-submodules", "--depth=1")
        wanted = f"{commit}:refs/heads/fetched"
        try:
            self._git("commit", *shallow, self.url, wanted)
        except FetchError as error:
            if not _NO_SHALLOW.search(str(error)):
                raise
            log.info("The server does not send this commit alone. Fetching the whole history.")
            self._git("whole", "fetch", "--progress", self.url, *_ALL_REFS)
            self._git("whole", "update-ref", "refs/wanted", self._find("whole", commit))
            self._git("commit", *shallow, str(self.scratch / "whole"), "refs/wanted:refs/heads/fetched")
        _store(commit).parent.mkdir(parents=True, exist_ok=True)
        try:
            (self.scratch / "commit").rename(_store(commit))
        except OSError:
            # A run with another URL may have stored the same commit meanwhile.
            if not _store(commit).is_dir():
                raise

    def _find(self, repository: str, prefix: str) -> str:
        commits = [
            line for line in self._git(repository, "rev-list", "--all").split() if line.startswith(prefix)
        ]
        if len(commits) != 1:
            raise InputError("several commits start so. Give more digits." if commits else "no such commit.")
        return commits[0]

    def _git(self, repository: str, *arguments: str, limit_s: float = float("inf")) -> str:
        # GitPython's own time limit would leave git's helpers running, and so would our death.
        git_dir = self.scratch / repository
        if not git_dir.exists():
            git_dir.mkdir()
            self._git(repository, "init", "--quiet", "--bare", "--template=")
        env = {"GIT_DIR": str(git_dir), "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        command = ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", *arguments]
        deadline = min(self.deadline, time.monotonic() + limit_s)
        # Not a log, since hashes are read from it. It has no name, since a URL in it may hold a password.
        with tempfile.TemporaryFile() as file, processes.spawn(command, output=file, env=env) as git:
            output = Path(f"/dev/fd/{file.fileno()}")
            while git.poll() is None:
                left_s = deadline - time.monotonic()
                if left_s <= 0:
                    raise FetchError("timed out.")
                git.wait(min(left_s, PROGRESS_EVERY_S))
                if git.returncode is None and (last := log_tail(output, 1)):
                    log.info("%s", last.strip())
            if git.returncode:
                lines = mask(log_tail(output)).splitlines()
                raise FetchError(
                    " ".join(line for line in lines if line and not _PROGRESS.match(line))[-500:]
                )
            return output.read_text(errors="replace")
