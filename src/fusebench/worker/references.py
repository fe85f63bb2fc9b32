"""Loading a user's function from `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import WorkloadError

_WORKSPACE: list[Path] = []


def load_function(reference: str) -> Callable[..., Any]:
    where, _, name = reference.rpartition(":")
    module = _load_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise WorkloadError(f"{where} has no function '{name}'")
    return function


def _load_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that the user's other files import this same module."""
    if str(path.parent) not in sys.path:
        # Behind a source's workspace, which must win; ahead of the installed packages, as for a script.
        sys.path.insert(1 if _WORKSPACE else 0, str(path.parent))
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


def import_from(workspace: Path) -> None:
    """Put a source's workspace first on the import path."""
    _WORKSPACE.append(workspace)
    sys.path.insert(0, str(workspace))
