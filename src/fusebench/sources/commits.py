"""How a source's commits descend from each other. Nothing is checked out, and no file is downloaded."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fusebench.config.source import Source, is_remote
from fusebench.errors import InputError
from fusebench.sources.checkout import fetch_source, open_git
from fusebench.sources.remote import fetch_history

_MOST_FILES = 200
_MOST_MESSAGE_CHARS = 4000


@dataclass(frozen=True)
class ChangedFile:
    path: str
    added: int | None
    deleted: int | None
    """Lines. None for a binary file."""


@dataclass(frozen=True)
class CommitInfo:
    author: str
    date: str
    message: str
    files: list[ChangedFile]
    """The most changed first."""
    file_count: int


class Commits:
    def __init__(self, source: Source, folder: Path) -> None:
        """Open `folder`, which is the source itself or a copy of its history."""
        self._source, self._folder = source, folder
        self._git = open_git(folder)
        # A copy without files would otherwise fetch whatever it is asked for, with no time limit.
        self._git.update_environment(GIT_OPTIONAL_LOCKS="0", GIT_ALLOW_PROTOCOL="")

    def ends(self, good: str, bad: str) -> tuple[str, str]:
        """Return the two commits, if there is a history between them to search."""
        old, new = self._resolve("good", good), self._resolve("bad", bad)
        if old == new:
            raise InputError(f"good ({good}) and bad ({bad}) are the same commit, {old[:12]}.")
        base = self.merge_base(old, new)
        if base == new:
            raise InputError(
                f"The ends are in the wrong order: bad ({bad}) is an ancestor of good ({good}). "
                "good is the older commit, from before the regression. Swap them."
            )
        if base is None:
            cause = self._shallow() or " Their histories are unrelated."
            raise InputError(f"good ({good}) and bad ({bad}) have no commit in common.{cause}")
        return old, new

    def _resolve(self, end: str, ref: str) -> str:
        try:
            return str(fetch_source(Source(url=str(self._folder)), ref).commit)
        except InputError as error:
            message = str(error).replace(str(self._folder), self._source.url)
            raise InputError(f"{end}: {message}{self._shallow()}") from None

    def _shallow(self) -> str:
        shallow = self._git.rev_parse("--is-shallow-repository", with_exceptions=False) == "true"
        return " The clone is shallow: fetch the rest of it with `git fetch --unshallow`." if shallow else ""

    def merge_base(self, first: str, other: str) -> str | None:
        return self._git.merge_base(first, other, with_exceptions=False) or None

    def parents(self, commit: str) -> list[str]:
        listed: str = self._git.rev_list("--parents", "--max-count=1", commit, "--")
        return listed.split()[1:]

    def line(self, old: str, new: str) -> list[str]:
        """List the commits from `old` to its descendant `new`, by first parents where they can."""
        listed = self._git.rev_list("--parents", "--ancestry-path", f"{old}..{new}", "--").splitlines()
        parents = {commit: own for commit, *own in map(str.split, listed)}
        line = [new]
        while line[-1] != old:
            line.append(next(parent for parent in parents[line[-1]] if parent in parents or parent == old))
        return line[::-1]

    def describe(self, commit: str, parent: str) -> CommitInfo:
        """Describe a commit against its parent. Both must have been checked out."""
        shown = self._git.rev_list(
            "--max-count=1", "--encoding=UTF-8", "--format=%an%x00%aI%x00%B", commit, "--"
        )
        author, date, message = shown.partition("\n")[2].split("\0", 2)
        stores = [os.fsencode(fetch_source(self._source, ref).path) for ref in (parent, commit)]
        with tempfile.TemporaryDirectory(prefix="fusebench-git-") as folder:
            git = open_git(Path(folder))
            git.update_environment(GIT_DIR=folder)
            git.init("--quiet", "--bare", "--template=")
            Path(folder, "objects", "info", "alternates").write_bytes(b"\n".join(stores) + b"\n")
            listed = git.diff_tree("-r", "-z", "--numstat", parent, commit).split("\0")[:-1]
        files = [
            ChangedFile(path, *(int(count) if count.isdecimal() else None for count in (added, deleted)))
            for added, deleted, path in (row.split("\t", 2) for row in listed)
        ]
        files.sort(key=lambda file: -(file.added or 0) - (file.deleted or 0))
        return CommitInfo(
            author, date, message.strip()[:_MOST_MESSAGE_CHARS], files[:_MOST_FILES], len(files)
        )


@contextmanager
def open_commits(source: Source, *refs: str) -> Iterator[Commits]:
    """Open a source's history. A remote is also asked for the hashes in `refs`, which no branch may hold."""
    if not is_remote(source.url):
        if not Path(source.url).is_dir():
            raise InputError(f"source.url: {source.url} is not a folder.")
        yield Commits(source, Path(source.url))
        return
    with tempfile.TemporaryDirectory(prefix="fusebench-history-") as folder:
        yield Commits(source, fetch_history(source, Path(folder, "scratch"), refs))
