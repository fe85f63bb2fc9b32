"""A user's working tree as a commit. It is written to our cache, and nothing to their repository."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fusebench.config.source import Source, is_remote
from fusebench.errors import InputError
from fusebench.runs import home
from fusebench.sources.checkout import fetch_source, open_git, uncommitted_objects
from fusebench.sources.workspace import own_files

if TYPE_CHECKING:
    from git import Git

# Fixed, so that the same files give the same hash.
_SIGNATURE = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "fusebench"), ("EMAIL", ""), ("DATE", "2000-01-01T00:00:00Z"))
}


@dataclass(frozen=True)
class ProposedChange:
    repository: Path
    base: str
    """The merge base."""
    commit: str
    """HEAD, or a child of it that holds what is uncommitted."""


def top_folder(*places: Path) -> Path | None:
    """Return the top folder of the first repository that one of these folders lies in."""
    tops = (open_git(place).rev_parse("--show-toplevel", with_exceptions=False) for place in places)
    return next((Path(top) for top in tops if top), None)


def commit_at(path: Path) -> dict[str, str | bool] | None:
    """Return the repository that tracks this file, or files in this folder, and the commit that it is at."""
    if not (shutil.which("git") and path.exists()):
        return None
    git = open_git(path if path.is_dir() else path.parent)
    git.update_environment(GIT_OPTIONAL_LOCKS="0", GIT_LITERAL_PATHSPECS="1")
    tracked = git.ls_files("--", "." if path.is_dir() else path.name, with_exceptions=False)
    commit = tracked and git.rev_parse("--verify", "--quiet", "HEAD", with_exceptions=False)
    if not commit:
        return None
    changed = git.status("--porcelain", "-uno", with_exceptions=False)
    record = {"url": git.rev_parse("--show-toplevel"), "commit": commit}
    return record | ({"uncommitted": True} if changed else {})


def proposed_change(url: str, target: str) -> ProposedChange:
    """Find what merging the working tree at `url` into `target` would bring."""
    folder = Path(url)
    if is_remote(url) or top_folder(folder) != folder.resolve():
        raise InputError(
            f"--against: {url} is not the top folder of a working tree. Name yours with --set source.url=."
        )
    git = open_git(folder)
    git.update_environment(GIT_OPTIONAL_LOCKS="0")
    shallow = git.rev_parse("--is-shallow-repository") == "true"
    deepen = " The clone is shallow: fetch all of it, with `git fetch --unshallow`." * shallow
    source = Source(url=url)
    try:
        tip = fetch_source(source, target).commit
    except InputError as error:
        raise InputError(f"--against: {error}{deepen}") from None
    head = git.rev_parse("--verify", "--quiet", "HEAD", with_exceptions=False)
    base = head and git.merge_base(tip, head, with_exceptions=False)
    if not base:
        raise InputError(f"--against: HEAD and '{target}' have no commit in common.{deepen}")
    return ProposedChange(folder, base, _commit_of_files(git, folder, head))


def new_files(git: "Git", folder: Path) -> list[Path]:
    """List the user's files that git neither tracks nor ignores."""
    names = git.ls_files("-z", "--others", "--exclude-standard").split("\0")
    # A name that ends in a slash is another repository.
    names = [name for name in names if not (name.endswith("/") or (folder / name).is_relative_to(home()))]
    return own_files(folder, names)


def _commit_of_files(git: "Git", folder: Path, head: str) -> str:
    """Commit the tracked files as they are now, with those that are new and not ignored."""
    objects = uncommitted_objects(folder)
    (objects / "info").mkdir(parents=True, exist_ok=True)
    theirs, index = (folder / git.rev_parse("--git-path", name) for name in ("objects", "index"))
    (objects / "info" / "alternates").write_bytes(os.fsencode(theirs) + b"\n")
    new = [os.fsencode(path.relative_to(folder)) for path in new_files(git, folder)]
    with tempfile.TemporaryDirectory(prefix="fusebench-git-") as scratch, tempfile.TemporaryFile() as listing:
        # With its time, by which git tells which entries it must read again.
        copy = shutil.copy2(index, scratch) if index.is_file() else Path(scratch, "index")
        git.update_environment(GIT_INDEX_FILE=str(copy), GIT_OBJECT_DIRECTORY=str(objects), **_SIGNATURE)
        git.set_persistent_git_options(c="core.splitIndex=false")
        git.add("--update")
        listing.write(b"".join(name + b"\0" for name in new))
        listing.seek(0)
        git.update_index("--add", "-z", "--stdin", istream=listing)
        tree = git.write_tree()
    if tree == git.rev_parse(head + "^{tree}"):
        return head
    return str(git.commit_tree("--no-gpg-sign", "-p", head, "-m", "Uncommitted changes", tree))
