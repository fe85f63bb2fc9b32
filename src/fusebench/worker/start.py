"""A worker's entry point, run as a script so that its interpreter needs no installed fusebench.

Usage: start.py FD, where FD is a socket that carries one JSON request, then one reply, a line.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

PACKAGE = "fusebench_worker"
OLDEST_PYTHON = (3, 10)


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("A worker needs Python 3.10 or newer; this is " + sys.version.split()[0] + ".")
    folder = Path(__file__).resolve().parent
    # Our modules must not hide the model's own.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    # The kinds lie beside this folder. Our own package is not run, so nothing else of it is imported.
    sys.modules[PACKAGE] = module_from_spec(ModuleSpec(PACKAGE, None, is_package=True))
    sys.modules[PACKAGE].__path__ = [str(folder.parent)]
    importlib.import_module(PACKAGE + ".worker.server").serve(int(sys.argv.pop(1)))


if __name__ == "__main__":
    main()
