"""How a checkout relates to the user's working tree, stored beside it for the hooks of `worker.startup`."""

import filecmp
import marshal
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from fusebench.config.source import Source
from fusebench.runs import home
from fusebench.sources.checkout import open_git, working_tree_of
from fusebench.sources.working_tree import new_files
from fusebench.sources.workspace import Workspace
from fusebench.worker.startup.fusebench_checkout import LAYOUT_SUFFIX, project_key

_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")
_PROJECT_NAME = re.compile(rb"""\bname\s*=\s*["']?([\w.-]+)""", re.IGNORECASE)
_BUILD_INPUT = re.compile(
    r"\.(c|cc|cpp|cxx|cu|cuh|h|hpp|asc|pyx|pxd|rs|go|cmake)$|(^|/)(CMakeLists\.txt|Makefile|setup\.py)$"
)
_BUILD_FOLDERS = ("build", "target")
# Every Python reads this version of marshal's format.
_MARSHAL_VERSION = 2


def arrange(
    source: Source, workspace: Workspace, named: Sequence[Path], *, links: bool, with_new_files: bool
) -> None:
    """Store the checkout's layout. With `links`, the user's untracked files are also linked into it.

    `named` are the paths that the config gives. With `with_new_files`, the files that git neither tracks nor
    ignores belong to a revision that is being compared.
    """
    root, top = workspace.root.resolve(), working_tree_of(source)
    modules: dict[str, list[str]] = {}
    for file in map(PurePosixPath, workspace.files):
        if file.suffix == ".py":
            modules.setdefault(file.parent.name if file.stem == "__init__" else file.stem, []).append(
                str(file)
            )
    foreign, products = set(), []
    if top:
        absent = {*_tracked(top, with_new_files), *workspace.changed} - set(workspace.files)
        absent = {name for name in absent if not (root / name).exists()}
        absent -= _benchmark_files(top, root, absent, named, modules)
        foreign = absent | {name for name in workspace.files if _differs(top / name, root / name)}
    unbuilt = min(filter(_BUILD_INPUT.search, foreign), default=None)
    if top:
        folders = {str(folder) for name in foreign for folder in PurePosixPath(name).parents}
        for path in list(_untracked(top, root, foreign, folders)):
            if unbuilt and (built := _compiled_files(path)):
                products += [str(file.relative_to(top)) for file in built]
            elif links:
                link = root / path.relative_to(top)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
    layout = {
        "working_tree": top and str(top),
        "foreign": sorted(foreign),
        "modules": modules,
        "projects": _projects(root, workspace.files),
        "unbuilt": unbuilt,
        "products": products,
    }
    Path(f"{workspace.root}{LAYOUT_SUFFIX}").write_bytes(marshal.dumps(layout, _MARSHAL_VERSION))


def _tracked(top: Path, with_new_files: bool) -> list[str]:
    if not (top / ".git").exists():
        return []
    git = open_git(top)
    names = git.ls_files("-z", "--recurse-submodules").split("\0")
    if with_new_files:
        names += [str(path.relative_to(top)) for path in new_files(git, top)]
    return [name for name in names if (top / name).is_file()]


def _benchmark_files(
    top: Path, root: Path, absent: Collection[str], named: Sequence[Path], modules: Collection[str]
) -> set[str]:
    """Find the files of a benchmark that is newer than the revision, which are then taken as they are now.

    They are those that the config names, and the new files and packages beside such a script.
    """

    def is_new(path: Path) -> bool:
        return path.is_relative_to(top) and not (root / path.relative_to(top)).exists()

    new = set(filter(is_new, map(Path.resolve, named)))
    for script in [path for path in new if path.suffix in (".py", ".sh") and path.is_file()]:
        beside = (
            path for path in script.parent.iterdir() if path.is_file() or (path / "__init__.py").is_file()
        )
        # A module that has only moved is no part of the benchmark.
        new |= {path for path in beside if is_new(path) and path.stem not in modules}
    return {name for name in absent if not new.isdisjoint([top / name, *(top / name).parents])}


def _differs(theirs: Path, own: Path) -> bool:
    return theirs.is_file() and own.is_file() and not filecmp.cmp(theirs, own, shallow=False)


def _untracked(top: Path, root: Path, foreign: Collection[str], mixed: Collection[str]) -> Iterator[Path]:
    """Yield the files and whole folders that belong to no revision. Those in `mixed` hold both kinds."""
    pending, ours = [top], (root, home().resolve())
    while pending:
        for path in pending.pop().iterdir():
            name = path.relative_to(top).as_posix()
            own = root / name
            # Hidden files may hold secrets, and a run's folder is often passed on.
            if path.name.startswith(".") or path.name == "__pycache__" or name in foreign or path in ours:
                continue
            holds_ours = any(folder.is_relative_to(path) for folder in ours)
            if not os.path.lexists(own) and name not in mixed:
                yield from [path] * (not holds_ours)
            elif path.is_dir() and not (path.is_symlink() or own.is_symlink() or own.is_file()):
                pending.append(path)


def _compiled_files(path: Path) -> list[Path]:
    files = path.rglob("*") if path.name.startswith(_BUILD_FOLDERS) and path.is_dir() else [path]
    return [file for file in files if file.is_file() and _is_elf(file)]


def _is_elf(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _projects(root: Path, files: Sequence[str]) -> list[str]:
    paths = [root / name for name in files if PurePosixPath(name).name in _PACKAGING]
    names = {name for path in paths if path.is_file() for name in _PROJECT_NAME.findall(path.read_bytes())}
    return sorted(project_key(name.decode()) for name in names)
