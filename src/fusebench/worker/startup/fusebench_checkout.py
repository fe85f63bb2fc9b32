"""Leads a process to its side's checkout, wherever its imports and paths would otherwise have led it."""

from __future__ import annotations

import builtins
import importlib.util
import io
import marshal
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

VARIABLE = "FUSEBENCH_CHECKOUT"
LAYOUT_SUFFIX = ".layout"
LIBRARY_FOLDERS = ("site-packages", "dist-packages")
SOURCE_FOLDERS = ("src", "python")


def load(root: os.PathLike[str] | str | None) -> Checkout | None:
    """Read the layout that `sources.layout` has stored beside the checkout at `root`."""
    if not (root and os.path.isfile(f"{root}{LAYOUT_SUFFIX}")):
        return None
    with io.FileIO(f"{root}{LAYOUT_SUFFIX}") as file:
        return Checkout(os.path.realpath(root), **marshal.loads(file.read()))


def project_key(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _below(path: str, folder: str | None) -> str | None:
    """Return `path` from `folder` on, or None if it lies elsewhere."""
    return path[len(folder) + 1 :] if folder and (path + "/").startswith(folder + "/") else None


class Checkout:
    def __init__(
        self,
        root: str,
        working_tree: str | None,
        foreign: list[str],
        modules: dict[str, list[str]],
        projects: list[str],
        unbuilt: str | None,
        products: list[str],
    ) -> None:
        self.root = root
        self.working_tree = working_tree
        """The user's own files, if the source is local."""
        self.foreign = set(foreign)
        """The working tree's files that this revision lacks, or has with other contents."""
        self.modules = modules
        """The revision's Python files, by the last part of a module's name."""
        self.projects = projects
        """The names under which the revision can be installed."""
        self.unbuilt = unbuilt
        """A source of compiled code that is foreign. What the user has built is then not this revision's."""
        self.products = products
        """What the user has built in the working tree, if there is such a source."""

    def name_of(self, path: str) -> str | None:
        """Return the name that a path has in the working tree."""
        real = os.path.realpath(path)
        return None if _below(real, self.root) is not None else _below(real, self.working_tree)

    def counterpart(self, path: str) -> str | None:
        """Return the revision's own version of a file or folder of the working tree."""
        name = self.name_of(path)
        if name is None:
            return None
        own = os.path.realpath(os.path.join(self.root, name))
        return own if os.path.exists(own) and _below(own, self.root) is not None else None

    def redirected(self, text: str) -> str:
        """Return a setting or an argument with its absolute paths into the working tree led here."""
        for separator in ("=", os.pathsep):
            if separator in text and not os.path.exists(text):
                return separator.join(map(self.redirected, text.split(separator)))
        own = self.counterpart(text) if text.startswith("/") and os.path.exists(text) else None
        if own and os.path.isdir(own):
            # A folder that is the same in both may hold outputs, or weights that git ignores.
            prefix = os.path.join(self.name_of(text) or "", "")
            own = own if any(name.startswith(prefix) for name in self.foreign) else None
        return own + "/" * text.endswith("/") if own else text

    def redirected_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        values = {name: self.redirected(value) for name, value in env.items()}
        return {name: value for name, value in values.items() if value != env[name] and name != "HOME"}

    def install(self, note_namesake: Callable[[str], None]) -> None:
        """Redirect this process's imports, and the files that it reads with `open`."""
        sys.path[:] = [entry and (self.counterpart(entry) or entry) for entry in sys.path]
        # Last, for a package that is not installed at all: src/datasets must not hide the library.
        sys.path += [os.path.join(self.root, name) for name in SOURCE_FOLDERS]
        sys.meta_path.insert(0, _Finder(self, note_namesake))
        if self.working_tree:
            vars(builtins)["open"] = vars(io)["open"] = _RedirectingOpen(self, builtins.open)


class _RedirectingOpen:
    """An object, since a function would become a method where a class keeps `open` as an attribute."""

    def __init__(self, checkout: Checkout, wrapped: Any) -> None:
        self.__wrapped__, self.__name__ = wrapped, "open"
        self._checkout = checkout
        self._file_names = set(map(os.path.basename, checkout.foreign))

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        checkout = self._checkout
        if "r" not in mode or "+" in mode or not isinstance(file, (str, bytes, os.PathLike)):
            return self.__wrapped__(file, mode, *args, **kwargs)
        path = os.fsdecode(file)
        name = checkout.name_of(path) if os.path.basename(path) in self._file_names else None
        if name and name in checkout.foreign:
            return self.__wrapped__(os.path.join(checkout.root, name), mode, *args, **kwargs)
        try:
            return self.__wrapped__(file, mode, *args, **kwargs)
        except FileNotFoundError:
            untracked = self._untracked(path)
            if not untracked:
                raise
        return self.__wrapped__(untracked, mode, *args, **kwargs)

    def _untracked(self, path: str) -> str | None:
        """Find the user's file that a path such as `.env` or `../weights` would name in the working tree."""
        checkout = self._checkout
        name = _below(os.path.join(os.getcwd(), path), checkout.root)
        found = os.path.normpath(os.path.join(checkout.working_tree or "", name)) if name else ""
        return found if os.path.isfile(found) and checkout.name_of(found) not in checkout.foreign else None


class _Finder:
    """It lets the other finders search, and replaces a module that is a copy of one of the revision's."""

    def __init__(self, checkout: Checkout, note_namesake: Callable[[str], None]) -> None:
        self._checkout = checkout
        self._note_namesake = note_namesake
        self._searching: set[str] = set()
        self._replaced: dict[str, list[str]] = {}
        self._installed: dict[str, set[str]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is None:
            return self._built_elsewhere(name)
        own = self._own_file(name, spec.origin) if spec.has_location and spec.origin else None
        if own is None:
            return spec
        self._replaced[name] = list(spec.submodule_search_locations or ())
        return importlib.util.spec_from_file_location(name, own)

    def _own_file(self, name: str, origin: str) -> str | None:
        checkout = self._checkout
        stem = "/" + name.replace(".", "/")
        ends = (stem + ".py", stem + "/__init__.py")
        # Each with the folder that it would be imported from, which cannot be a package itself.
        namesakes = [
            (file, folder)
            for file in checkout.modules.get(name.rpartition(".")[2], ())
            for end in ends
            for folder in [("/" + file)[: -len(end)]]
            if ("/" + file).endswith(end) and not os.path.exists(checkout.root + folder + "/__init__.py")
        ]
        is_library = any(f"/{folder}/" in origin for folder in LIBRARY_FOLDERS)
        if is_library and not namesakes:
            return None
        if _below(os.path.realpath(origin), checkout.root) is not None:
            return None
        own = checkout.counterpart(origin)
        if own:
            return own
        is_foreign = checkout.name_of(origin) in checkout.foreign
        # A package may have moved since this revision. A stub or an example of it lies deeper.
        for file, folder in sorted(
            namesakes, key=lambda found: (not _is_source_folder(found[1]), len(found[1]))
        ):
            if is_foreign or self._is_copy(name, origin, file, folder):
                return os.path.join(checkout.root, file)
        if is_foreign:
            raise ModuleNotFoundError(f"No module named '{name}' in this side's revision", name=name)
        if namesakes:
            self._note_namesake(origin)
        return None

    def _is_copy(self, name: str, origin: str, file: str, folder: str) -> bool:
        """Tell whether the module at `origin` is the revision's `file`, and not just a namesake of it."""
        depth = name.count(".") + 1 + origin.endswith("/__init__.py")
        site, *parts = origin.rsplit("/", depth)
        if site not in self._installed:
            self._installed[site] = self._installed_files(site)
        if "/".join(parts) in self._installed[site]:
            return True
        if os.path.basename(site) in LIBRARY_FOLDERS or site == os.path.dirname(os.__file__):
            return False
        # Another clone, or a package that was copied by hand.
        return bool(folder) and (origin.endswith("/" + file) or (depth > 1 and _is_source_folder(folder)))

    def _installed_files(self, site: str) -> set[str]:
        """List what pip has installed into `site` from this repository."""
        checkout, files = self._checkout, set()
        for entry in os.listdir(site) if os.path.isdir(site) else ():
            if entry.endswith(".dist-info"):
                source = _text(os.path.join(site, entry, "direct_url.json"))
                from_here = any(f'"file://{checkout.working_tree}{end}' in source for end in ('"', "/dist/"))
                if from_here or project_key(entry.partition("-")[0]) in checkout.projects:
                    rows = _text(os.path.join(site, entry, "RECORD")).splitlines()
                    files |= {row.rsplit(",", 2)[0] for row in rows}
        return files

    def _built_elsewhere(self, name: str) -> ModuleSpec | None:
        """Find what a build adds to a package, in the copy that was replaced: extensions and a version."""
        checkout = self._checkout
        package, _, last = name.rpartition(".")
        spec = PathFinder.find_spec(name, self._replaced.get(package, []))
        if not (spec and spec.origin):
            return None
        in_tree = checkout.name_of(spec.origin)
        if spec.origin.endswith(tuple(EXTENSION_SUFFIXES)):
            if checkout.unbuilt or not checkout.working_tree:
                # No ImportError, which a package would answer with its slow path.
                raise RuntimeError(
                    f"{spec.origin} was not built from this side's {checkout.unbuilt or 'revision'}. "
                    "Set source.build, so that each checkout builds its own"
                )
            return spec
        is_ignored = in_tree is not None and in_tree not in checkout.foreign
        return spec if is_ignored or last.strip("_") == "version" else None


def _is_source_folder(folder: str) -> bool:
    return os.path.basename(folder) in SOURCE_FOLDERS


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with io.FileIO(path) as file:
        return os.fsdecode(file.read())
