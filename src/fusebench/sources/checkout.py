"""From a source and a ref to the commit that it names, and the repository that holds it."""

import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fusebench.config.source import Source, is_remote
from fusebench.errors import FusebenchError, InputError, suggest
from fusebench.sources.cache import entry_folder
from fusebench.sources.remote import fetch_commit

if TYPE_CHECKING:
    from git import Git

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    path: Path
    """A git object folder; without a commit, the files themselves."""
    commit: str | None
    """None for a folder that is not a repository."""


def open_git(folder: Path) -> "Git":
    # Importing GitPython fails with a page of text where git is missing.
    if not shutil.which("git"):
        raise FusebenchError("A config with a 'source' needs git, which is not on PATH. Install git.")
    from git import Git

    return Git(folder)


def fetch_source(source: Source, ref: str | None = None) -> Snapshot:
    """Resolve `ref` (by default the source's own), and download it unless it is local or cached."""
    open_git(Path.cwd())
    if is_remote(source.url):
        repository, commit = fetch_commit(source, ref or source.ref)
        return Snapshot(repository / "objects", commit)
    folder = Path(source.url)
    if not folder.is_dir():
        raise InputError(f"source.url: {folder} is not a folder. Give a repository, or unpack the archive.")
    for git_dir in (folder / ".git", folder):
        if git_dir.is_file() or _is_git_dir(git_dir):
            return _local_commit(folder, git_dir, ref or source.ref)
    if ref:
        raise InputError(f"{folder} is not the top folder of a git repository, so it has no ref '{ref}'.")
    if source.ref != "HEAD":
        log.warning("%s is not a git repository: its files are used, whatever source.ref says.", folder)
    return Snapshot(folder, None)


def working_tree_of(source: Source) -> Path | None:
    """Return the folder with the user's own files, which a remote or bare repository lacks."""
    if is_remote(source.url):
        return None
    folder = Path(source.url).resolve()
    return None if _is_git_dir(folder) else folder


def _is_git_dir(folder: Path) -> bool:
    return (folder / "HEAD").is_file() and (folder / "objects").is_dir()


def uncommitted_objects(folder: Path) -> Path:
    """Return the store of the commits made of this working tree. It refers to the repository for the rest."""
    return entry_folder("uncommitted", str(folder.resolve())) / "objects"


def is_uncommitted(folder: Path, ref: str) -> bool:
    """Tell whether `ref` is a commit that was made of this repository's working tree."""
    is_hash = re.fullmatch("[0-9a-f]{40,64}", ref)
    return bool(is_hash) and (uncommitted_objects(folder) / ref[:2] / ref[2:]).is_file()


def _local_commit(folder: Path, git_dir: Path, ref: str) -> Snapshot:
    git = open_git(folder)
    git.update_environment(GIT_DIR=str(git_dir), GIT_OPTIONAL_LOCKS="0")
    if is_uncommitted(folder, ref):
        return Snapshot(uncommitted_objects(folder), ref)
    # A clone has a local branch only for what has been checked out.
    for name in (ref, f"origin/{ref}"):
        commit = git.rev_parse(
            "--verify", "--quiet", "--end-of-options", name + "^{commit}", with_exceptions=False
        )
        if commit:
            break
    else:
        names = git.for_each_ref("--format=%(refname:short)", "--count=30", with_exceptions=False).split()
        hint = suggest(ref, ["HEAD", *names]) if names else "It has no commits, or is damaged."
        raise InputError(f"{folder} has no commit, tag or branch '{ref}'. {hint}")
    if ref == "HEAD" and git_dir != folder and git.status("--porcelain", "-uno", with_exceptions=False):
        log.warning(
            "%s has uncommitted changes. They are left out: commit them, or make them a patch.", folder
        )
    return Snapshot(folder / git.rev_parse("--git-path", "objects"), commit)
