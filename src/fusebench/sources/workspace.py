"""A clean copy of the source for one side, with its patches applied."""

import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fusebench import processes
from fusebench.config.source import Patch, Source
from fusebench.errors import FusebenchError, InputError
from fusebench.sources.checkout import Snapshot, fetch_source, open_git, working_tree_of
from fusebench.sources.patches import PatchError, apply_patch, patch_name

if TYPE_CHECKING:
    from git import Git

log = logging.getLogger(__name__)

MAX_FOLDER_BYTES = 1 << 30
_BUILD_LINES = 12
_SUBMODULE_MODE = "160000"
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid sha256:([0-9a-f]{64})")
_MOST_POINTER_BYTES = 1024


class BuildError(PatchError):
    """As with a patch that does not apply, there is no side to run."""


@dataclass(frozen=True)
class Workspace:
    root: Path
    commit: str | None
    """None when the source is a folder without history."""
    diff: str
    """All that the patches changed, as a unified diff against the commit."""
    changed: tuple[str, ...] = ()
    """The files that the side's own patches changed, added or deleted."""
    tree: str = ""
    """Git's hash of all that it holds."""
    files: tuple[str, ...] = ()
    """All its files before the build, with those of its submodules."""


def prepare_workspace(
    source: Source, folder: Path, *, ref: str | None = None, patches: Sequence[Patch] = ()
) -> Workspace:
    """Write `ref` into `folder`, in place of all that it held. Patch it, the source first, and build."""
    snapshot = fetch_source(source, ref)
    root = folder.absolute()
    if snapshot.path.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{root} holds the source itself, so it cannot be a workspace.")
    if root.exists():
        shutil.rmtree(root)
    root.mkdir(parents=True)
    with tempfile.TemporaryDirectory(prefix="fusebench-git-") as git_dir:
        git = _scratch_repository(Path(git_dir), root)
        clean = _check_out(git, Path(git_dir), root, snapshot)
        shared = _patched(git, root, clean, source.patches)
        own = _patched(git, root, shared, patches)
        if patches and own == shared:
            raise PatchError(f"{patch_name(patches[-1])} undoes those before it, so nothing is changed.")
        diff = git.diff_tree(
            "-p", "--binary", clean, own, stdout_as_string=False, strip_newline_in_stdout=False
        )
        changed = git.diff_tree("-r", "-z", "--name-only", shared, own).split("\0")[:-1]
        entries = [entry.split("\t", 1) for entry in git.ls_files("-z", "--stage").split("\0")[:-1]]
    submodules = {
        name: details.split()[1] for details, name in entries if details.startswith(_SUBMODULE_MODE)
    }
    files = [name for _, name in entries if name not in submodules]
    if top := working_tree_of(source):
        _link_large_files(top, root, files)
        files += _check_out_submodules(top, root, submodules)
    _build(source, root)
    text = diff.decode(errors="backslashreplace")
    return Workspace(root, snapshot.commit, text, tuple(changed), own, tuple(files))


def _link_large_files(top: Path, root: Path, files: Sequence[str]) -> None:
    """Replace each Git LFS pointer by a link to its contents, if the user's repository has them."""
    if not (top / ".git").exists():
        return
    store = top / open_git(top).rev_parse("--git-common-dir") / "lfs" / "objects"
    for path in (root / name for name in files if store.is_dir()):
        is_small = path.is_file() and path.stat().st_size < _MOST_POINTER_BYTES
        if is_small and (pointer := _LFS_POINTER.match(path.read_bytes())):
            digest = pointer[1].decode()
            if (contents := store / digest[:2] / digest[2:4] / digest).is_file():
                path.unlink()
                path.symlink_to(contents)


def _check_out_submodules(top: Path, root: Path, commits: Mapping[str, str]) -> list[str]:
    """Check out each submodule that the user has initialised, at its own commit. Returns their files."""
    files: list[str] = []
    for name, commit in commits.items():
        if (top / name / ".git").exists():
            made = prepare_workspace(Source(url=str(top / name)), root / name, ref=commit)
            files += [f"{name}/{file}" for file in made.files]
    return files


def _build(source: Source, root: Path) -> None:
    if not source.build:
        return
    log.info("Building %s", root.name)
    command = [word.replace("{python}", sys.executable) for word in source.build]
    with tempfile.TemporaryDirectory(prefix="fusebench-build-") as folder:
        try:
            done = processes.run(command, timeout_s=source.build_s, cwd=root, log=Path(folder, "build.log"))
        except processes.StartError as error:
            raise BuildError(f"source.build: {error}") from None
    if not done.ok:
        ending = "\n".join(done.output.strip().splitlines()[-_BUILD_LINES:])
        raise BuildError(f"source.build {done.ending}." + f" Its last lines:\n{ending}" * bool(ending))


def _patched(git: "Git", root: Path, tree: str, patches: Sequence[Patch]) -> str:
    for patch in patches:
        apply_patch(patch, root, git)
        before, tree = tree, _tree(git)
        if tree == before:
            raise PatchError(f"{patch_name(patch)} changes nothing in the source.")
    return tree


def _scratch_repository(git_dir: Path, root: Path) -> "Git":
    """Open git over `root`, without the user's settings or any repository that `root` lies in."""
    git = open_git(root)
    git.update_environment(
        GIT_DIR=str(git_dir),
        GIT_WORK_TREE=str(root),
        GIT_INDEX_FILE=str(git_dir / "index"),
        GIT_CONFIG_GLOBAL=os.devnull,
        GIT_CONFIG_NOSYSTEM="1",
    )
    git.init("--quiet", "--template=")
    git.config("core.quotePath", "false")
    (git_dir / "info").mkdir(exist_ok=True)
    # Files are written byte for byte as they were committed.
    (git_dir / "info" / "attributes").write_text("* -text -eol -filter -ident -working-tree-encoding\n")
    return git


def _check_out(git: "Git", git_dir: Path, root: Path, snapshot: Snapshot) -> str:
    from git import GitCommandError

    if snapshot.commit is None:
        _copy_folder(git, snapshot.path, root)
        return _tree(git)
    (git_dir / "objects" / "info" / "alternates").write_bytes(os.fsencode(snapshot.path) + b"\n")
    try:
        git.read_tree("--reset", "-u", snapshot.commit)
    except GitCommandError as error:
        raise FusebenchError(
            f"{snapshot.path.parent} lacks files of commit {snapshot.commit[:12]}. If it is in the cache, "
            f"delete it; if it is a partial clone, check that commit out there once.{error.stderr[:400]}"
        ) from None
    return _tree(git)


def own_files(folder: Path, names: Sequence[str]) -> list[Path]:
    """Keep the untracked files that are the user's own, and belong to no run or virtual environment."""
    paths = [folder / name for name in names if name and "__pycache__/" not in name]
    runs = {path.parent for path in paths if path.name == "result.json"}
    runs = {run for run in runs if run != folder and (run / "config.json").is_file()}
    left_out = runs | {path.parent for path in paths if path.name == "pyvenv.cfg"}
    paths = [path for path in paths if left_out.isdisjoint(path.parents)]
    if sum(path.lstat().st_size for path in paths) > MAX_FOLDER_BYTES:
        raise InputError(
            f"{folder} holds more than {MAX_FOLDER_BYTES >> 20} MB, too much to copy for each side. "
            "List weights and outputs in its .gitignore."
        )
    return paths


def _copy_folder(git: "Git", folder: Path, root: Path) -> None:
    listing = git.ls_files("-z", "--others", "--exclude-standard", env={"GIT_WORK_TREE": str(folder)})
    paths = own_files(folder, listing.split("\0"))
    for path in paths:
        copy = root / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            target = path.resolve()
            # A link within the folder must lead to this side's files, where the patches are.
            if target.is_relative_to(folder.resolve()) and _is_copied(target, folder, paths):
                target = Path(os.path.relpath(target, path.parent.resolve()))
            copy.symlink_to(target)
        elif path.is_dir():
            shutil.copytree(path, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        else:
            shutil.copy(path, copy)
            copy.chmod(copy.stat().st_mode | 0o200)


def _is_copied(target: Path, folder: Path, paths: Sequence[Path]) -> bool:
    # Ignored files, such as weights, stay where they are.
    named = folder / target.relative_to(folder.resolve())
    return any(path.is_relative_to(named) for path in paths)


def _tree(git: "Git") -> str:
    git.add("--all", "--force")
    return str(git.write_tree())
