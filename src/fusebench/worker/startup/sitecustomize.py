"""Installs the hooks that the environment asks for, when a Python starts."""

import importlib
import os
import sys

_PACKAGE = "fusebench_hooks"
_OLDEST_PYTHON = (3, 10)


def _hook_program(settings: str) -> None:
    """Start `worker/program`. As in a worker, our own package is not run, so it need not be installed."""
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
    importlib.import_module(_PACKAGE + ".worker.program").start(settings)


def _install() -> None:
    reads, checkouts = map(importlib.import_module, ("fusebench_reads", "fusebench_checkout"))
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if reads.VARIABLE in os.environ:
        reads.start()
        # The script, which Python opens in C and has forgotten by the time that it exits.
        for script in filter(os.path.isfile, getattr(sys, "argv", [])[:1]):
            reads.note(script, reads.OPENED)
    checkout = checkouts.load(os.environ.get(checkouts.VARIABLE))
    if checkout:
        checkout.install(reads.note)
    if "FUSEBENCH_PROGRAM" in os.environ and sys.version_info >= _OLDEST_PYTHON:
        _hook_program(os.environ["FUSEBENCH_PROGRAM"])
    # This file hides the installation's own sitecustomize, if there is one.
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _install()
