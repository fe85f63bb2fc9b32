"""Call a recipe's own `apply`, of this release or of an earlier one."""

import runpy
import sys
from pathlib import Path
from typing import Any

from ..runtime.handle import Call, Handle


def apply(module: Any, function: Call | str, folder: Path | str) -> Handle:
    """Within another recipe, `function` is still text, and `folder` is the copy that it carries."""
    if isinstance(function, str):
        file, _, name = function.rpartition(":")
        sys.path.append(str(folder))
        return apply(module, runpy.run_path(str(Path(folder, Path(file).name)))[name], folder)
    handle = Handle()
    if module is None:
        handle.wrap(None, function)
    else:
        function(module)
    return handle
