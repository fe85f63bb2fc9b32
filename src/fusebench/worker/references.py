"""Loading a user's function from `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import WorkloadError

_WORKSPACE: list[Path] = []


def load_function(reference: str) -> Callable[..., Any]:
    where, _, name = reference.rpartition(":")
    module = _load_file(Path(where)) if where.endswith(".py") else _load_module(where)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise WorkloadError(f"{where} has no function '{name}'")
    return function


def _load_module(name: str) -> ModuleType:
    """Import an installed module, or else one in the working directory."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    """Import a file under its own name if that is free, so that the user's other files share the module."""
    if str(path.parent) not in sys.path:
        # Behind a source's workspace, which must win; ahead of the installed packages, as for a script.
        sys.path.insert(1 if _WORKSPACE else 0, str(path.parent))
    root = next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)
    if root != path.parent and re.search(rb"(?m)^\s*from \.", path.read_bytes()):
        return _load_within_package(path, root)
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_within_package(path: Path, root: Path) -> ModuleType:
    """Import a file as part of its package, since relative imports work in no other way."""
    # A package's own folder would hide the package behind a file of the same name, as in model/model.py.
    sys.path.insert(1 if _WORKSPACE else 0, str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    found = Path(module.__file__ or "").resolve()
    # A package of the repository comes from the checkout, with every file in it.
    if found != path.resolve() and not any(found.is_relative_to(folder.resolve()) for folder in _WORKSPACE):
        raise WorkloadError(f"{path} cannot be imported as {name}, which is {module.__file__}")
    return module


def import_from(workspace: Path) -> None:
    """Put a source's workspace first on the import path."""
    _WORKSPACE.append(workspace)
    sys.path.insert(0, str(workspace))
